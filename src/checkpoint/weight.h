/* A matrix of weights, read a row at a time in the form that MLX stores, whether the rows lie in a
 * file, are rearranged or rounded on the way, or are made up. Any number of threads may read. */
#pragma once

#include "base/floats.h"

#include <stdbool.h>

/* In the float modes a value is its code, read as a small float, times a scale of one byte, and
 * there are no biases. E2M1 has its sign in bit 3. */
typedef enum weight_mode {
    MODE_AFFINE, /* or not quantized at all */
    MODE_MXFP4,  /* E2M1 in groups of 32; a scale e means 2^(e - 127) */
    MODE_MXFP8,  /* E4M3, with the same scales */
    MODE_NVFP4,  /* E2M1 in groups of 16; scales are E4M3 */
} weight_mode;

typedef struct weight_format {
    float_type type; /* of the values; when quantized, of the scales and biases */
    int32_t bits;    /* 0 for floats; else 2, 3, 4, 5, 6 or 8, and a value is scale * code + bias */
    int32_t group;   /* columns that share a scale and a bias: 16 to 128. Divides a row */
    weight_mode mode;
} weight_format;

/* No pointer need be aligned. */
typedef struct weight_row {
    const uint8_t *values; /* floats, or one little-endian stream of codes */
    const uint8_t *scales; /* [columns / group], when quantized */
    const uint8_t *biases;
} weight_row;

typedef enum weight_source {
    WEIGHT_STORED,     /* `data` is in `format` */
    WEIGHT_ROUNDED,    /* `from`, or else `data`, is floats of format.type, quantized when read */
    WEIGHT_RANDOM,     /* a function of `seed` and the row */
    WEIGHT_VIEW,       /* the rows of each of `pieces` in turn, all in `format` */
    WEIGHT_TRANSPOSED, /* floats: each run of `columns` rows of `from`, transposed */
} weight_source;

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
} weight;

static inline bool weight_formats_equal(weight_format a, weight_format b) {
    return a.type == b.type && a.bits == b.bits && a.group == b.group && a.mode == b.mode;
}

/* The size in `format`: of the whole, of one row's values, and of one row's scales. */
uint64_t weight_bytes(const weight *matrix);
size_t weight_value_bytes(const weight *matrix);
size_t weight_scale_bytes(const weight *matrix);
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
/* Writes `count` values of a row. When quantized, they start at a multiple of 32, and end at one or
 * with the row. */
void weight_decode(weight_format format, weight_row row, size_t first, size_t count, float *values);
/* Gives back the memory behind rows that have been copied elsewhere. They can still be read. */
void weight_forget_rows(const weight *matrix, int32_t first, int32_t count);

/* Spreads the first `count` codes of a stream, a multiple of 8, to one byte each. */
void weight_unpack_codes(const uint8_t *stream, int32_t bits, int32_t count, uint8_t *codes);
