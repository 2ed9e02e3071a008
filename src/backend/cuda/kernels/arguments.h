/* What the host, in C, hands to the kernels, and the layouts that both rely on. Each kernel takes
 * one of these structs by value. Pointers are the device's. */
#pragma once

#include "backend/cuda/kernels/tile_formats.h"
#include "backend/gpu/forms.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* ---- Activations --------------------------------------------------------------------------------
 *
 * They are floats, but for the input of a matmul, which is packed: f16 [column / 64][pitch][64],
 * where the eight 16-byte pieces of row r lie at piece ^ r % 8, as tensor cores want them in shared
 * memory. Packed values are divided by PACKED_HEADROOM, which lets them reach a million. */
enum { PACKED_HEADROOM = 16, PACKED_ROW_BYTES = 128 };

typedef struct cuda_rows {
    void *data;
    int32_t pitch; /* floats from row to row; when packed, rows from one 64 columns to the next */
    int32_t width;
    bool packed;
} cuda_rows;

typedef struct cuda_norm {
    const float *gain; /* padded to whole tiles; NULL: no norm */
    float epsilon;
} cuda_norm;

/* ---- A step ---------------------------------------------------------------------------------- */

typedef struct cuda_token {
    int32_t token;
    int32_t position;
    int32_t slots[2]; /* in the first pool of the KV cache, and in the SWA pool */
    int32_t sequence;
    int32_t save; /* as in step.saves */
} cuda_token;

typedef struct cuda_sequence {
    int32_t first_row, row_count;
    int32_t state; /* negative: zeros */
} cuda_sequence;

/* Some queries of one sequence against some of its keys, for each head of the KV cache. Queries are
 * numbered token * group + head in the group. */
typedef struct cuda_attention_task {
    int32_t first_row; /* of the sequence's first token in the step */
    int32_t position;  /* of that token */
    int32_t first_query;
    int32_t query_count;
    int32_t first_chunk;
    int32_t end_chunk;
    int32_t keys;   /* the position after the last that the last query sees */
    int32_t blocks; /* offset of the sequence's int32 [chunk]: where in the KV cache each lies */
    int32_t split;  /* tasks that share their queries are consecutive, and come before all others */
    int32_t splits;
    int32_t reaches; /* offset of the step's gpu_reach [row]; 0 if attention is causal */
} cuda_attention_task;

/* An array behind the step's header. */
typedef struct cuda_list {
    int32_t offset; /* in bytes */
    int32_t count;
} cuda_list;

enum { MAX_ATTENTION_KINDS = 8 };

/* Grids are sized for at least these counts. Matmuls also compute the rows beyond them, which
 * hold anything and which nothing reads. */
typedef struct cuda_step {
    int32_t bytes;
    cuda_list tokens;    /* cuda_token */
    cuda_list sequences; /* cuda_sequence */
    cuda_list lookups;   /* the tokens' rows of a table that stays on the host, as in cuda_repack */
    cuda_list outputs;   /* int32 rows */
    cuda_list loras;     /* as step_list_loras has them, if the program has a LORA */
    cuda_list rotary;    /* [row] step_row.rotary; none if all are the rows' positions */
    cuda_list supplied;  /* int32 rows */
    cuda_list short_tasks[MAX_ATTENTION_KINDS];
    cuda_list long_tasks[MAX_ATTENTION_KINDS];
} cuda_step;

/* ---- Ops on rows ----------------------------------------------------------------------------- */

enum { ROW_THREADS = 256, TURN_THREADS = 64, TURN_AXES = 3 };

typedef struct cuda_rope {
    const float *frequencies;
    float *turns; /* [row][pair][cosine, sine]; NULL: no rotation */
    int32_t pairs;
    float scale;
} cuda_rope;

/* A block of threads works on each row. Each kernel reads the fields that its op has. */
typedef struct cuda_row_job {
    const cuda_step *step;
    cuda_rows input;
    cuda_rows output;
    cuda_matrix table;
    cuda_norm norm;
    cuda_rope rope;
    const uint8_t *axes; /* as in op_rope, for finding the turns */
    int32_t slice;       /* of a norm, or a rotated head */
    bool adds;           /* a norm's result to its output */
    float scale;         /* of that sum, or of a table's rows; or a soft cap */
    gpu_gate gate;
} cuda_row_job;

/* ---- Matmuls --------------------------------------------------------------------------------- */

enum {
    PORTABLE_THREADS = 128,
    PORTABLE_STAGES = 3,
    HOPPER_MAX_STAGES = 16,
    SWIZZLE_BYTES = 1024, /* the alignment of what Hopper's tensor cores read */
};

/* Hopper's kernel: the blocks that fit in one multiprocessor's registers, and their size. The
 * widest has two idle warps, since only whole groups of four can give up registers. */
#define HOPPER_BLOCKS(tokens) ((tokens) <= 64 ? 2 : 1)
#define HOPPER_THREADS(tokens) ((tokens) == 256 ? 384 : 320)

typedef enum cuda_epilogue { EPILOGUE_STORE, EPILOGUE_ADD, EPILOGUE_SWIGLU } cuda_epilogue;

/* Some rows of a matmul's input that all meet one member of its matrix. */
typedef struct cuda_run {
    int32_t member;
    int32_t first; /* a multiple of 8 */
    int32_t end;
} cuda_run;

/* Where such a row's results go. */
typedef struct cuda_target {
    uint32_t offset; /* in floats */
    float weight;
} cuda_target;

typedef struct cuda_matmul {
    cuda_rows input; /* packed, though the streaming kernel also takes floats and a norm */
    cuda_norm norm;
    cuda_rows output; /* floats, or packed after SwiGLU */
    cuda_epilogue epilogue;
    gpu_gate gate;
    int32_t tokens;
    /* Tiled */
    int32_t splits; /* of the depth; whichever ends last adds them up */
    float *partials;
    uint32_t *arrivals; /* zero between launches */
    int32_t stages;
    int32_t stage_depth;
    int32_t most_tile_bytes;
    /* Tiled, for a matrix of several members */
    const int32_t *run_count;
    const cuda_run *runs;
    const cuda_target *targets; /* NULL: results go to the row of the same number */
    cuda_matrix matrix; /* for SwiGLU, one section with gates and values in alternate rows */
} cuda_matmul;

/* SwiGLU after its matmul, for gates and values that differ in format. */
typedef struct cuda_gating {
    cuda_rows gates;
    const float *values; /* laid out like the gates */
    cuda_rows output;    /* floats, or packed and perhaps wider, which gives zeros */
    int32_t row_step;    /* in the output */
    gpu_gate gate;
} cuda_gating;

/* ---- Experts and heads --------------------------------------------------------------------------
 *
 * A token takes several members of a matrix: the experts that it picks, or else every head. Each
 * such meeting is a pair. */

/* As op_router. With a count of 0, pick i is member i. */
typedef struct cuda_router {
    cuda_rows scores;
    const float *bias, *scales;
    /* NULL, or [expert], any shared one too: the member of the matrices that holds it, which may be
     * past their count of members. If that is negative the host has it, and its pairs are left out.
     * The kernel just before may write it. */
    const int32_t *slots;
    int32_t count, chosen, groups, kept_groups;
    bool sigmoid, normalizes, shared_is_gated, weighs_input;
} cuda_router;

typedef struct cuda_pick {
    int32_t member;
    float weight;
    int32_t rank; /* among the pairs of that member */
} cuda_pick;

/* Many pairs, whose inputs are sorted by member and packed for a tiled matmul. */
typedef struct cuda_sorting {
    const cuda_step *step;
    bool of_outputs; /* the rows are the step's outputs, not its tokens */
    cuda_router router;
    int32_t tokens, picks, members;
    int32_t run_tokens;      /* the most in a run */
    cuda_rows input, output; /* of the first pick */
    cuda_norm norm;
    int32_t input_step, output_step, kept; /* in floats, from pick to pick; as in cuda_stream */
    cuda_rows sorted;
    cuda_pick *choices; /* [token][pick] */
    uint32_t *counts;   /* [member], and one for arrivals; zero between launches */
    int32_t *starts;    /* [member] */
    int32_t *run_count;
    cuda_run *runs;
    cuda_target *targets;
} cuda_sorting;

enum { ROUTE_WARPS = 8, SPREAD_THREADS = 128 };

/* ---- DeltaNet -----------------------------------------------------------------------------------
 *
 * A slot of a layer's state is [value head][value_size][DELTA_KEY_SIZE], and then the convolution's
 * inputs, [tap][channel]. A row of `mixed` is [key head][query, key][DELTA_KEY_SIZE], then the
 * values, and then [value head][decay, strength]. */
enum { DELTA_KEY_SIZE = 128, DELTA_MAX_TAPS = 8, DELTA_BLOCK_VALUES = 32, DELTA_THREADS = 256 };

typedef struct cuda_delta_net {
    const cuda_step *step;
    cuda_rows input, mixed, output;
    const float *filters, *rates, *rate_biases;
    cuda_norm norm;
    float *states;
    size_t slot_floats;
    int32_t key_heads, value_heads, key_size, value_size, taps;
} cuda_delta_net;

/* ---- Attention ----------------------------------------------------------------------------------
 *
 * A layer's cache is [block][head] chunks. A chunk is keys[16][size] and then values[16][size], in
 * f16, or in int8 with float scales[2][16] behind. Heads are padded with zeros to one of these
 * sizes. The widest is for values that are the end of their keys, and its chunks have only keys. */
#define FOR_EACH_HEAD_SIZE(X) X(64) X(128) X(256)
#define FOR_EACH_WIDE_SIZE(X) X(512) X(576)

enum {
    CHUNK_KEYS = 16,
    MAX_NARROW_SIZE = 256,
    WIDE_SIZE = 512,
    LATENT_SIZE = 576,
    SHORT_QUERIES = 16,
    SHORT_WARPS = 4,
    SHORT_MAX_STAGES = 3,
    INT8_QUERIES = 8, /* in a short task over an 8-bit cache */
    INT8_STAGES = 2,
    PARTIAL_EXTRA = 4, /* floats behind a query's partial result: its top score and its sum */
};

#define INT8_WARPS(size) ((size) <= 128 ? 8 : SHORT_WARPS)
#define CHUNK_KINDS(size) ((size) == LATENT_SIZE ? 1 : 2)

/* Wide heads go through the long kernel however few their tokens, and four warps share each. */
#define LONG_KEYS(size) ((size) <= 128 ? 64 : (size) == WIDE_SIZE ? 16 : 32)
#define LONG_STAGES(size) ((size) <= MAX_NARROW_SIZE ? 3 : 2)
#define LONG_PARTS(size) ((size) <= MAX_NARROW_SIZE ? 1 : 4)
#define LONG_WARPS(size, hopper) (((hopper) && (size) <= 128) || (size) > MAX_NARROW_SIZE ? 12 : 8)
#define LONG_QUERIES(size, hopper) (16 * LONG_WARPS(size, hopper) / LONG_PARTS(size))
#define LONG_STAGE_BYTES(size) (CHUNK_KINDS(size) * LONG_KEYS(size) * (size)*2)

enum { BIASED_SIZE = 64 };

typedef struct cuda_attention {
    const cuda_step *step;
    int32_t kind; /* which of the step's lists of tasks */
    uint8_t *cache;
    int32_t chunk_bytes;
    bool int8;
    int32_t heads;
    int32_t group;
    int32_t key_size;
    int32_t value_size;
    int32_t value_start; /* of a latent head: the column of the key at which its value starts */
    int32_t sliding_window;
    bool chunked;
    int32_t pool;
    const float *sinks;
    const float *distance_bias; /* NULL, or as in op_attend: for 16-bit heads of BIASED_SIZE */
    int32_t farthest;

    /* Heads on their way in. Either of the first two may be absent. */
    cuda_rows queries;
    cuda_rows entries; /* every head's key, then every head's value */
    cuda_norm query_norm;
    cuda_norm key_norm;
    cuda_rope rope;
    float scale; /* of queries, to give scores in base 2 */
    float growth;
    int32_t period, lead;
    void *prepared;  /* f16 [row][query head][size] */
    bool unprepared; /* every sequence has one token, and attention prepares its own heads */

    cuda_rows output;
    int32_t stages;
    int32_t long_queries; /* in a task */
    int32_t size;
    float *partials; /* [task][head][query][size + PARTIAL_EXTRA] */
    uint32_t *arrivals;
    int32_t first_block; /* of a long kernel for narrow heads, whose grid may come in pieces */
} cuda_attention;
