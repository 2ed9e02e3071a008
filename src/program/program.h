/* A model as a flat list of coarse ops over buffers of float rows. It is built once, at load, and
 * any back end can run it. */
#pragma once

#include "base/arena.h"
#include "base/error.h"
#include "checkpoint/weight.h"

/* How many rows a buffer has in a step. */
typedef enum row_kind {
    ROWS_TOKENS,  /* step.token_count */
    ROWS_OUTPUTS, /* step.output_count */
    ROWS_LOGITS,  /* step.logits_count: the first of the outputs */
} row_kind;

typedef struct program_buffer {
    row_kind rows;
    int32_t width;
} program_buffer;

/* Some columns of a buffer. */
typedef struct view {
    int32_t buffer;
    int32_t column;
    int32_t width;
} view;

/* What one attention layer keeps for each token. */
typedef struct program_cache {
    int32_t heads;
    int32_t key_size;
    int32_t value_size;
} program_cache;

typedef enum op_kind {
    OP_EMBED,    /* output = the table's row for each token */
    OP_NORM,     /* output = input / rms(input) * gain, in each slice. May work in place */
    OP_MATMUL,   /* output = input times each part's transpose, side by side */
    OP_ROPE,     /* rotates each head by the token's position, in place: output is input */
    OP_KV_WRITE, /* stores input, which is every head's key and then every head's value */
    OP_ATTEND,   /* output = causal attention of the queries in input over a cache */
    OP_GATHER,   /* output = the rows of input that the step's outputs name */
    OP_EXPORT,   /* copies input to each step_output.hidden */
    OP_SAMPLE,   /* turns the logits in input, which it may overwrite, into the step's results */
    OP_KIND_COUNT,
} op_kind;

typedef struct op_norm {
    const float *gain; /* [slice] */
    int32_t slice;     /* a whole row, or a head */
    float epsilon;
} op_norm;

enum { MATMUL_MAX_PARTS = 3 };

typedef struct matmul_part {
    const weight *matrix;
    const float *bias; /* [matrix->rows], or NULL */
} matmul_part;

typedef enum matmul_epilogue {
    MATMUL_STORE,
    MATMUL_ADD,    /* to what output already holds */
    MATMUL_SWIGLU, /* two parts of one shape: output = silu(first) * second */
} matmul_epilogue;

/* Works on as many rows as output has. Parts may differ in format. */
typedef struct op_matmul {
    matmul_part parts[MATMUL_MAX_PARTS];
    int32_t part_count;
    matmul_epilogue epilogue;
} op_matmul;

/* Columns i and i + pairs of a head turn by the float32 product position * frequencies[i]. */
typedef struct op_rope {
    const float *frequencies; /* [pairs]; layers that rotate alike share the pointer */
    int32_t pairs;            /* at most head_size / 2; any further columns stay as they are */
    int32_t head_size;
    float scale; /* of the sines and cosines */
} op_rope;

/* Consecutive query heads share a head of the cache. */
typedef struct op_attend {
    int32_t cache;
    int32_t window; /* a token sees this many positions, its own among them; 0: all */
    float scale;    /* of the scores */
} op_attend;

/* A view that an op lacks has width 0. */
typedef struct op {
    op_kind kind;
    view input;
    view output;
    union {
        const weight *table; /* OP_EMBED */
        op_norm norm;
        op_matmul matmul;
        op_rope rope;
        int32_t cache; /* OP_KV_WRITE */
        op_attend attend;
    };
} op;

/* A zeroed program is empty. */
typedef struct program {
    op *ops;
    size_t op_count, op_capacity;
    program_buffer *buffers;
    size_t buffer_count, buffer_capacity;
    program_cache *caches;
    size_t cache_count, cache_capacity;
    arena constants; /* for whatever the ops point to */
    bool failed;     /* memory ran out while building; program_check reports it */
} program;

/* A view of the whole of a new buffer. */
view program_add_buffer(program *code, row_kind rows, int32_t width);
int32_t program_add_cache(program *code, program_cache cache);
void program_add(program *code, op step);
/* Checks that every op's shapes agree. */
bool program_check(const program *code, ingle_error *error);
void program_free(program *code);

static inline view view_slice(view whole, int32_t column, int32_t width) {
    return (view){whole.buffer, whole.column + column, width};
}

static inline bool view_equals(view first, view second) {
    return first.buffer == second.buffer && first.column == second.column &&
           first.width == second.width;
}

const char *op_name(op_kind kind);

/* Where a buffer lies in a back end's scratch memory, counted in floats. */
typedef struct buffer_place {
    size_t offset; /* a multiple of 16 */
    size_t stride; /* an odd multiple of 16, so that rows do not crowd into a few cache sets */
} buffer_place;

/* Fills places[buffer_count], letting buffers whose lives do not overlap share memory. A buffer
 * lives from the first op that names it to the last. `max_rows` is indexed by row_kind. */
bool program_plan(const program *code, const int32_t max_rows[3], buffer_place *places,
                  size_t *total_floats, ingle_error *error);
