#include "checkpoint/tiles.h"

#include "base/memory.h"
#include "base/ranges.h"

#include <pthread.h>
#include <stdatomic.h>

/* A thread has two tiles, as it may read an expert's gate and up rows in turn. Threads beyond
 * SEATS share. WebAssembly pays for all that is reserved. */
enum { SEATS = RANGES_ARE_COPIED ? 16 : 256, WAYS = 2 };

typedef struct seat {
    pthread_mutex_t lock;
    struct {
        const weight *matrix;
        int32_t first_row;
    } tiles[WAYS];
    int latest;
} seat;

struct tile_pool {
    seat seats[SEATS];
    uint8_t *memory; /* [seat][way][tile_bytes] */
    size_t tile_bytes;
};

bool tiles_reserve(tile_pool **pool, size_t row_bytes) {
    if (!*pool) {
        if (!(*pool = mem_array(1, sizeof **pool)))
            return false;
        for (int i = 0; i < SEATS; i++)
            pthread_mutex_init(&(*pool)->seats[i].lock, NULL);
    }
    tile_pool *self = *pool;
    size_t needed = TILE_ROWS * row_bytes;
    if (needed > self->tile_bytes) {
        mem_release(self->memory, self->tile_bytes * SEATS * WAYS);
        self->memory = mem_reserve(needed * SEATS * WAYS, false);
        self->tile_bytes = needed;
    }
    return self->memory != NULL;
}

void tiles_free(tile_pool *pool) {
    if (!pool)
        return;
    for (int i = 0; i < SEATS; i++)
        pthread_mutex_destroy(&pool->seats[i].lock);
    mem_release(pool->memory, pool->tile_bytes * SEATS * WAYS);
    free(pool);
}

typedef struct square {
    uint8_t lines[TILE_ROWS][TILE_ROWS * sizeof(float)];
} square;

/* Part of a row of `from`, as floats of its type. */
static void read_line(const weight *from, int32_t row, size_t first, size_t count, void *scratch,
                      uint8_t *line) {
    weight_row found = weight_read_row(from, row, scratch);
    size_t each = float_bytes(from->format.type);
    if (!format_is_quantized(from->format)) {
        memcpy(line, found.values + first * each, count * each);
        return;
    }
    float values[TILE_ROWS];
    format_decode(from->format, found, first, count, values);
    for (size_t i = 0; i < count; i++)
        float_store(from->format.type, line, i, values[i]);
}

static inline void copy_column(const square *block, size_t column, size_t count, size_t each,
                               uint8_t *target) {
    for (size_t i = 0; i < count; i++)
        memcpy(target + i * each, block->lines[i] + column * each, each);
}

static void fill_tile(const weight *matrix, int32_t first_row, void *scratch, uint8_t *tile) {
    const weight *from = matrix->from;
    size_t first = (size_t)(first_row % from->columns), each = float_bytes(from->format.type);
    size_t rows = MIN(TILE_ROWS, (size_t)from->columns - first), columns = (size_t)matrix->columns;
    int32_t source_row = first_row / from->columns * matrix->columns;
    square block;
    for (size_t column = 0; column < columns; column += TILE_ROWS) {
        size_t count = MIN(TILE_ROWS, columns - column);
        for (size_t i = 0; i < count; i++)
            read_line(from, source_row++, first, rows, scratch, block.lines[i]);
        for (size_t row = 0; row < rows; row++) {
            uint8_t *target = tile + (row * columns + column) * each;
            if (each == 2) /* a constant size makes each copy one instruction */
                copy_column(&block, row, count, 2, target);
            else
                copy_column(&block, row, count, 4, target);
        }
    }
}

static size_t own_seat(void) {
    static atomic_uint threads_seen;
    static _Thread_local unsigned number;
    if (!number)
        number = atomic_fetch_add(&threads_seen, 1) + 1;
    return number % SEATS;
}

void tiles_read(const weight *matrix, tiling how, int32_t row, void *scratch, uint8_t *values) {
    tile_pool *pool = matrix->tiles;
    size_t index = own_seat(), bytes = how.row_bytes;
    seat *own = &pool->seats[index];
    int32_t first_row = row - row % how.rows % TILE_ROWS;
    pthread_mutex_lock(&own->lock);
    int way = own->latest;
    if (own->tiles[way].matrix != matrix || own->tiles[way].first_row != first_row)
        way = own->latest = (way + 1) % WAYS;
    uint8_t *tile = pool->memory + (index * WAYS + (size_t)way) * pool->tile_bytes;
    if (own->tiles[way].matrix != matrix || own->tiles[way].first_row != first_row) {
        how.fill(matrix, first_row, scratch, tile);
        own->tiles[way].matrix = matrix;
        own->tiles[way].first_row = first_row;
    }
    memcpy(values, tile + (size_t)(row - first_row) * bytes, bytes);
    pthread_mutex_unlock(&own->lock);
}

bool tiles_make_room(tile_pool **pool, const weight *matrix) {
    return tiles_reserve(pool, weight_row_sizes(matrix).values);
}

void tiles_read_row(const weight *matrix, int32_t row, void *scratch, uint8_t *values) {
    tiling how = {fill_tile, matrix->from->columns, weight_row_sizes(matrix).values};
    tiles_read(matrix, how, row, scratch, values);
}
