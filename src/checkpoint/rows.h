/* The rows of a weight that are made in scratch memory. For weight.c alone. */
#pragma once

#include "checkpoint/weight.h"

/* Inner loops run over a fixed count of items in a local array, which compilers vectorize at -O2.
 * Words are little-endian, as in the files. */
enum { BLOCK = 32, MAX_GROUP = 128, WORD_BYTES = sizeof(uint64_t) };

/* Values are written a word at a time, and the last word may reach past them. */
typedef struct row_draft {
    uint8_t *scales, *biases, *values;
} row_draft;

/* Quantizes floats of the type format.type, as MLX does. */
void rows_round(const weight *matrix, const uint8_t *floats, row_draft draft);
void rows_invent(const weight *matrix, int32_t row, row_draft draft);
