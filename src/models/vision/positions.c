#include "models/vision/positions.h"

#include "base/memory.h"

#include <math.h>

enum { MAX_TAPS = 4, LANES = 4 };

/* The places along one axis of the table that make up a patch's embedding. */
typedef struct taps {
    int32_t count;
    int32_t places[MAX_TAPS];
    float shares[MAX_TAPS];
} taps;

static float cubic(float distance) {
    const float a = -0.75f;
    return distance <= 1 ? ((a + 2) * distance - (a + 3)) * distance * distance + 1
                         : ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a;
}

static taps find_taps(const position_table *self, int32_t index, int32_t size) {
    int32_t side = self->side;
    if (self->kind == POSITIONS_NEAREST)
        return (taps){1, {(int32_t)((int64_t)index * side / size)}, {1}};
    bool is_cubic = self->kind == POSITIONS_BICUBIC;
    float at = is_cubic ? ((float)index + 0.5f) * (float)side / (float)size - 0.5f
                        : (float)index * (float)(side - 1) / (float)MAX(size - 1, 1);
    taps found = {is_cubic ? 4 : 2};
    for (int32_t i = 0; i < found.count; i++) {
        int32_t place = (int32_t)floorf(at) + i - is_cubic;
        float distance = fabsf(at - (float)place);
        found.places[i] = MIN(MAX(place, 0), side - 1);
        found.shares[i] = is_cubic ? cubic(distance) : 1 - distance;
    }
    return found;
}

/* Fixed counts let the compiler use vectors. */
static inline __attribute__((always_inline)) void mix(const float *const *item, const float *share,
                                                      int32_t tap_count, size_t count,
                                                      float *restrict result) {
    size_t at = 0;
    for (; at + LANES <= count; at += LANES) {
        float sum[LANES] = {0};
        for (int32_t tap = 0; tap < tap_count; tap++)
            for (size_t i = 0; i < LANES; i++)
                sum[i] += share[tap] * item[tap][at + i];
        memcpy(result + at, sum, sizeof sum);
    }
    for (; at < count; at++) {
        result[at] = 0;
        for (int32_t tap = 0; tap < tap_count; tap++)
            result[at] += share[tap] * item[tap][at];
    }
}

/* `items` is [place % period][count]. */
static void blend(taps from, const float *items, int32_t period, size_t count, float *result) {
    const float *item[MAX_TAPS];
    for (int32_t i = 0; i < MAX_TAPS; i++)
        item[i] = items + (size_t)(from.places[i] % period) * count;
    if (from.count == 1)
        memcpy(result, item[0], count * sizeof *result);
    else if (from.count == 2)
        mix(item, from.shares, 2, count, result);
    else
        mix(item, from.shares, MAX_TAPS, count, result);
}

/* Down the table first, whose last few lines are kept as floats, and then across. */
static bool stretch(const position_table *self, extent grid, const int32_t *order, void *scratch,
                    float *rows) {
    size_t width = (size_t)self->table->columns, line_floats = (size_t)self->side * width;
    float *lines = mem_array((MAX_TAPS + 1) * line_floats, sizeof *lines);
    if (!lines)
        return false;
    float *line = lines + MAX_TAPS * line_floats;
    int32_t held[MAX_TAPS] = {-1, -1, -1, -1};
    for (int32_t y = 0; y < grid.height; y++) {
        taps down = find_taps(self, y, grid.height);
        for (int32_t i = 0; i < down.count; i++) {
            int32_t place = down.places[i], slot = place % MAX_TAPS;
            for (int32_t x = 0; held[slot] != place && x < self->side; x++)
                weight_read_floats(self->table, place * self->side + x, scratch,
                                   lines + (size_t)slot * line_floats + (size_t)x * width);
            held[slot] = place;
        }
        blend(down, lines, MAX_TAPS, line_floats, line);
        for (int32_t x = 0; x < grid.width; x++)
            blend(find_taps(self, x, grid.width), line, self->side, width,
                  rows + (size_t)*order++ * width);
    }
    free(lines);
    return true;
}

static bool add_axes(const position_table *self, extent grid, const int32_t *order, void *scratch,
                     float *rows) {
    size_t width = (size_t)self->table->columns;
    float *across = mem_array(((size_t)grid.width + 1) * width, sizeof *across);
    if (!across)
        return false;
    float *down = across + (size_t)grid.width * width;
    bool by_axis = self->kind == POSITIONS_BY_AXIS;
    for (int32_t x = 0; x < grid.width; x++)
        weight_read_floats(self->table, by_axis ? x : 2 * x, scratch, across + (size_t)x * width);
    for (int32_t y = 0; y < grid.height; y++) {
        weight_read_floats(self->table, by_axis ? self->side + y : 2 * y + 1, scratch, down);
        for (size_t x = 0; x < (size_t)grid.width; x++) {
            float *row = rows + (size_t)*order++ * width;
            for (size_t i = 0; i < width; i++)
                row[i] = across[x * width + i] + down[i];
        }
    }
    free(across);
    return true;
}

bool positions_write(const position_table *self, extent grid, const int32_t *order, float *rows) {
    void *scratch = mem_array(weight_scratch_bytes(self->table), 1);
    bool ok = scratch && (self->kind >= POSITIONS_BY_AXIS ? add_axes : stretch)(self, grid, order,
                                                                                scratch, rows);
    if (ok && self->class_row) {
        size_t width = (size_t)self->table->columns;
        float *row = rows + (size_t)grid.width * (size_t)grid.height * width;
        weight_read_floats(self->table, self->table->rows - 1, scratch, row);
        for (size_t i = 0; i < width; i++)
            row[i] += self->class_row[i];
    }
    free(scratch);
    return ok;
}
