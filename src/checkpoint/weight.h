/* A matrix of weights, read a row at a time in the form that MLX stores, whether the rows lie in a
 * file, are rounded from floats on the way, or are made up. Any number of threads may read. */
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
    int32_t group;   /* columns that share a scale and a bias: 32, 64 or 128. Divides a row */
    weight_mode mode;
} weight_format;

/* No pointer need be aligned. */
typedef struct weight_row {
    const uint8_t *values; /* floats, or one little-endian stream of codes */
    const uint8_t *scales; /* [columns / group], when quantized */
    const uint8_t *biases;
} weight_row;

typedef enum weight_source {
    WEIGHT_STORED,  /* `data` is in `format` */
    WEIGHT_ROUNDED, /* `data` is floats of format.type, quantized as they are read */
    WEIGHT_RANDOM,  /* a function of `seed` and the row */
} weight_source;

typedef struct weight {
    const char *name;
    int32_t rows;    /* outputs */
    int32_t columns; /* inputs */
    weight_format format;
    weight_source source;
    weight_row data; /* the first row; the others follow it */
    bool mapped;     /* `data` is part of a file map */
    uint64_t seed;
} weight;

/* The size in `format`. */
uint64_t weight_bytes(const weight *matrix);
/* Room that reading a row may need. */
size_t weight_scratch_bytes(const weight *matrix);

/* Points into the weight's own data or into `scratch`, which is aligned for floats. */
weight_row weight_read_row(const weight *matrix, int32_t row, void *scratch);
/* Writes the row's `columns` values. */
void weight_read_floats(const weight *matrix, int32_t row, void *scratch, float *values);
/* Gives back the memory behind rows that have been copied elsewhere. They can still be read. */
void weight_forget_rows(const weight *matrix, int32_t first, int32_t count);

/* Spreads the first `count` codes of a stream, a multiple of 8, to one byte each. */
void weight_unpack_codes(const uint8_t *stream, int32_t bits, int32_t count, uint8_t *codes);
