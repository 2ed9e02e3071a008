/* Reading a transposed weight. One row alone would cost a cache miss for each value, so each thread
 * transposes a tile of neighbouring rows and keeps it for the next reads. */
#pragma once

#include "checkpoint/weight.h"

typedef struct tile_pool tile_pool;

/* Makes the pool if it is NULL, and gives it room for the weight's tiles. No thread may be reading.
 * Fails only for lack of memory. */
bool tiles_make_room(tile_pool **pool, const weight *matrix);
void tiles_free(tile_pool *pool);

/* `scratch` is for reading matrix->from. */
void tiles_read_row(const weight *matrix, int32_t row, void *scratch, uint8_t *values);
