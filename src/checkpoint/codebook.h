/* ggml's codebook types, in which an index stands for four or eight levels. A row's `values` are
 * blocks of SUPER_COLUMNS columns, as GGUF stores them; codebook.c has each one's layout. */
#pragma once

#include "checkpoint/format.h"

/* Column c is unit * steps[c / 16] * levels[c]. */
typedef struct codebook_block {
    float unit;                       /* the block's f16, times a power of two of the format's */
    int8_t steps[SUPER_COLUMNS / 16]; /* odd, from 1 to 31; equal within a group */
    int8_t levels[SUPER_COLUMNS];     /* from -62 to 62 */
} codebook_block;

void codebook_expand(format_id id, const uint8_t *block, codebook_block *expanded);

/* A block's numbers as they are stored, for a back end that looks entries up itself. */
typedef struct codebook_fields {
    uint16_t half;                       /* the f16 */
    uint16_t indices[SUPER_COLUMNS / 4]; /* only the first half, if entries have eight levels */
    uint8_t signs[SUPER_COLUMNS / 8];    /* a set bit negates its column; in IQ1, 1 subtracts */
    uint8_t steps[SUPER_COLUMNS / 16];   /* half of each, rounded down */
} codebook_fields;

void codebook_split(format_id id, const uint8_t *block, codebook_fields *fields);
/* The unit of a block whose f16 is 1. */
float codebook_factor(format_id id);

/* Sets the block's f16. */
void codebook_set_unit(format_id id, uint8_t *block, float value);

/* [entry][4] for the IQ3 types, and otherwise [entry][8], aligned to that. They are magnitudes,
 * except that IQ1's are -8, 0 or 8, to which a block adds or subtracts 1. */
const int8_t *codebook_entries(format_id id);
