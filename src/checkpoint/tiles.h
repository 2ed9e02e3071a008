/* Reading a transposed weight. One row alone would cost a cache miss for each value, so each thread
 * transposes a tile of neighbouring rows and keeps it for the next reads. */
#pragma once

#include "checkpoint/weight.h"

typedef struct tile_pool tile_pool;

/* A tile begins at a multiple of this within its matrix, and ends with the matrix at the latest. */
enum { TILE_ROWS = 32 };

/* Makes the pool if it is NULL, and gives it room for such rows. No thread may be reading. Fails
 * only for lack of memory. */
bool tiles_reserve(tile_pool **pool, size_t row_bytes);
void tiles_free(tile_pool *pool);

typedef struct tiling {
    /* It may not read through the same pool. */
    void (*fill)(const weight *matrix, int32_t first_row, void *scratch, uint8_t *tile);
    int32_t rows; /* of each matrix in the stack */
    size_t row_bytes;
} tiling;

/* Copies a row out of its tile in matrix->tiles. */
void tiles_read(const weight *matrix, tiling how, int32_t row, void *scratch, uint8_t *values);

/* The same two, for WEIGHT_TRANSPOSED. `scratch` is for reading matrix->from. */
bool tiles_make_room(tile_pool **pool, const weight *matrix);
void tiles_read_row(const weight *matrix, int32_t row, void *scratch, uint8_t *values);
