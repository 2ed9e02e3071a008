/* Learned position embeddings, fitted to a grid of patches on the host. */
#pragma once

#include "checkpoint/weight.h"
#include "models/vision/processor.h"

typedef enum position_kind {
    POSITIONS_NONE,
    POSITIONS_NEAREST,  /* the table is [side][side], and is stretched over the grid */
    POSITIONS_BILINEAR, /* likewise, with its corners on the grid's */
    POSITIONS_BICUBIC,  /* likewise, with its edges on the grid's */
    POSITIONS_BY_AXIS,  /* [x, y][side]: a patch takes the sum of two rows */
    POSITIONS_BY_PLACE, /* [side][x, y]: likewise */
} position_kind;

typedef struct position_table {
    position_kind kind;
    const weight *table;
    int32_t side;
    const float *class_row; /* NULL, or is added to a further row of the table for a further row */
} position_table;

/* Writes each patch's embedding to the row that `order` has for it. Fails only for lack of memory.
 */
bool positions_write(const position_table *self, extent grid, const int32_t *order, float *rows);
