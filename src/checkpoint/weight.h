/* A matrix of weights, read a row at a time in its format, whether the rows lie in a
 * file, are rearranged or rounded on the way, or are made up. Any number of threads may read. */
#pragma once

#include "checkpoint/format.h"

typedef enum weight_source {
    WEIGHT_STORED,     /* `data` is in `format` */
    WEIGHT_ROUNDED,    /* `from` is floats of format.type, quantized when read */
    WEIGHT_RANDOM,     /* a function of `seed` and the row */
    WEIGHT_VIEW,       /* the rows of each of `pieces` in turn, all in `format` */
    WEIGHT_TRANSPOSED, /* floats: each run of `columns` rows of `from`, transposed */
    WEIGHT_REPACKED,   /* `packing` brings it from its maker's layout to `format`, without loss */
} weight_source;

struct weight;

/* Another layout than a format's own. Its functions find their data through the weight. */
typedef struct weight_packing {
    size_t (*scratch_bytes)(const struct weight *matrix);
    void (*read)(const struct weight *matrix, int32_t row, void *scratch, row_draft draft);
    void (*forget)(const struct weight *matrix, int32_t first, int32_t count);
} weight_packing;

/* Picks `run` rows out of every `period`: those from `first` on, or those that `order` lists. */
typedef struct row_pattern {
    int32_t run, period, first;
    const int32_t *order; /* [run], or NULL */
} row_pattern;

#define EVERY_ROW ((row_pattern){1, 1})

static inline int32_t pattern_row(row_pattern pattern, int32_t row) {
    int32_t at = row % pattern.run;
    return row / pattern.run * pattern.period +
           (pattern.order ? pattern.order[at] : pattern.first + at);
}

typedef struct weight_piece {
    const struct weight *from;
    row_pattern pattern;
    int32_t first_row; /* in the view */
} weight_piece;

/* Following `from` and `pieces` leads to weights that are named as the checkpoint's modules. */
typedef struct weight {
    const char *name;
    int32_t rows;    /* outputs */
    int32_t columns; /* inputs */
    weight_format format;
    weight_source source;
    weight_row data; /* the first row; the others follow it */
    bool mapped;     /* `data` holds places in a file, for ranges_read */
    uint64_t seed;
    float spread; /* the usual size of a random value; 0 means 1 / sqrt(columns) */
    const struct weight *from;
    const weight_piece *pieces;
    int32_t piece_count;
    size_t piece_scratch_bytes; /* the most that any of them needs */
    struct tile_pool *tiles;    /* for transposing */
    const weight_packing *packing;
    const void *packed;    /* whatever that needs */
    const char *stored_as; /* NULL, or what its maker calls the format, such as "Q4_0" */
    /* NULL, or [columns]: column i meets column input_order[i] of the model's input. Only the
     * weights that are named as modules have it, and stacks of experts; back ends ignore it: the
     * program reorders the input. */
    const int32_t *input_order;
} weight;

static inline row_sizes weight_row_sizes(const weight *matrix) {
    return format_row_sizes(matrix->format, (size_t)matrix->columns);
}

/* Of the whole, in `format`. */
uint64_t weight_bytes(const weight *matrix);
/* Room that reading a row may need. If it is 0, rows are pointers that stay valid. */
size_t weight_scratch_bytes(const weight *matrix);

/* The weight that a view takes a row from. `row` becomes its number there. */
const weight *weight_follow(const weight *matrix, int32_t *row);
/* `floats`, rounded by MLX's rule as they are read. */
weight weight_rounded(const weight *floats, weight_format format);

/* Points into the weight's own data or into `scratch`, which is aligned for floats. */
weight_row weight_read_row(const weight *matrix, int32_t row, void *scratch);
/* Writes the row's `columns` values. */
void weight_read_floats(const weight *matrix, int32_t row, void *scratch, float *values);
/* Gives back the memory behind rows that have been copied elsewhere. They can still be read. */
void weight_forget_rows(const weight *matrix, int32_t first, int32_t count);
