/* Attention with an online softmax, over an instruction set's primitives. Scores and weighted
 * values are the same small product: some rows of floats times 16-by-16 tiles of the cache. */
#pragma once

#include "backend/cpu/kernels/exp.h"

enum {
    TILE_ITEMS = CHUNK_SLOTS * 16,
    ROUND_VECTORS = ROUND_KEYS / LANES,
    /* One or two rows need more sums than that to hide the latency of a multiply-add. */
    WIDE_VECTORS = MIN(2 * QUERY_VECTORS, ROUND_VECTORS),
};

/* Below any score, yet finite, so that a row that has seen no key needs no special case. */
#define NO_SCORE (-1e30f)

INLINE size_t item_bytes(bool int8) {
    return int8 ? 1 : 2;
}

/* Where the scales of an int8 chunk's keys lie; those of its values follow. */
INLINE size_t scales_offset(const cpu_chunk_shape *shape) {
    return shape->bytes - sizeof(float) * 2 * CHUNK_SLOTS;
}

/* ---- Storing --------------------------------------------------------------------------------- */

static float int8_scale(const float *values, int32_t count) {
    vf peaks = vf_splat(1e-20f);
    for (int32_t i = 0; i < count; i += LANES)
        peaks = vf_max(peaks, vf_abs(vf_load(values + i)));
    return vf_top(peaks) / 127;
}

INLINE void narrow_16(const float *values, float inverse_scale, uint8_t *items, const bool int8) {
    UNROLLED
    for (size_t i = 0; i < 16; i += LANES) {
        vf next = vf_load(values + i);
        if (int8) {
            vf rounded = vf_fma(next, vf_splat(inverse_scale), vf_splat(ROUNDER));
            vi_store_int8((int8_t *)items + i, (vi)((vu)rounded - ROUNDER_BITS));
        } else {
            next = vf_select(next > 65504.0f, vf_splat(65504), next);
            vf_store_f16(items + 2 * i, vf_select(next < -65504.0f, vf_splat(-65504), next));
        }
    }
}

INLINE void store_as(const cpu_chunk_shape *shape, uint8_t *chunk, size_t slot, const float *key,
                     const float *value, const bool int8) {
    const size_t item = item_bytes(int8);
    float key_scale = 1, value_scale = 1;
    if (int8) {
        float *scales = (float *)(chunk + scales_offset(shape));
        scales[slot] = key_scale = int8_scale(key, shape->key_size);
        value_scale = shape->values_in_keys ? key_scale : int8_scale(value, shape->value_size);
        scales[CHUNK_SLOTS + slot] = value_scale;
    }
    for (int32_t i = 0; i < shape->key_size; i += 16, chunk += TILE_ITEMS * item) {
        uint8_t items[16 * 2];
        narrow_16(key + i, 1 / key_scale, items, int8);
        UNROLLED
        for (size_t j = 0; j < 16; j++)
            memcpy(chunk + (j * CHUNK_SLOTS + slot) * item, items + j * item, item);
    }
    if (shape->values_in_keys)
        return;
    for (int32_t i = 0; i < shape->value_size; i += 16, chunk += TILE_ITEMS * item)
        narrow_16(value + i, 1 / value_scale, chunk + slot * 16 * item, int8);
}

static void store(const cpu_chunk_shape *shape, uint8_t *chunk, int32_t slot, const float *key,
                  const float *value) {
    if (shape->int8)
        store_as(shape, chunk, slot, key, value, true);
    else
        store_as(shape, chunk, slot, key, value, false);
}

/* ---- One round of keys ----------------------------------------------------------------------- */

typedef struct key_round {
    const cpu_attention *job;
    const uint8_t *const *chunks;
    const uint8_t *values[ROUND_CHUNKS];
    int32_t position; /* of its first key */
    float *weights;   /* [chunk][row][16]: scores, and then their exponentials */
    float *sums;      /* [row][16]: of the exponentials so far, by lane */
    float *shrinks;   /* [row]: what this round's new top does to all earlier sums */
    /* The next round is fetched a little at each tile, so that memory and arithmetic overlap. */
    size_t fetched_bytes; /* of each of its chunks */
    size_t fetch_bytes;
} key_round;

/* sums[r][v] += left[r] * columns[v] at `offset`, where the rows of `left` are 16 apart. */
INLINE void add_item(vf sums[][WIDE_VECTORS], const float *left, const uint8_t *const *columns,
                     size_t offset, const int rows, const int vectors, const bool int8) {
    vf right[WIDE_VECTORS];
    UNROLLED
    for (int v = 0; v < vectors; v++)
        right[v] = int8 ? vf_load_int8(columns[v] + offset) : vf_load_f16(columns[v] + offset);
    UNROLLED
    for (int r = 0; r < rows; r++) {
        vf factor = vf_splat(left[(size_t)r * 16]);
        UNROLLED
        for (int v = 0; v < vectors; v++)
            sums[r][v] = vf_fma(factor, right[v], sums[r][v]);
    }
}

/* Adds the first `count` of a tile's 16 items, and fetches a share of the next round. A few rows
 * wait on memory, and would stall behind a burst of fetches, so theirs go between the items. */
INLINE void add_tile(key_round *round, vf sums[][WIDE_VECTORS], const float *left,
                     const uint8_t *const *columns, size_t offset, size_t count, const int rows,
                     const int vectors, const bool int8) {
    const uint8_t *const *ahead = round->chunks + ROUND_CHUNKS;
    const size_t begin = round->fetched_bytes, stride = 16 * item_bytes(int8);
    const size_t end = MIN(begin + round->fetch_bytes, round->job->shape->bytes);
    round->fetched_bytes = end;
    if (rows > 4 || count < 16) {
        for (size_t at = begin; at < end; at += 64) {
            UNROLLED
            for (int chunk = 0; chunk < ROUND_CHUNKS; chunk++)
                __builtin_prefetch(ahead[chunk] + at, 0, PREFETCH_LEVEL);
        }
        for (size_t i = 0; i < count; i++, offset += stride)
            add_item(sums, left + i, columns, offset, rows, vectors, int8);
        return;
    }
    const size_t items = 16 / ROUND_CHUNKS;
    const size_t lines = DIV_UP((size_t)vectors * LANES * item_bytes(int8), 64);
    const size_t step = (end - begin) / (items * lines);
    for (int chunk = 0; chunk < ROUND_CHUNKS; chunk++) {
        const uint8_t *line = ahead[chunk] + begin;
        UNROLLED
        for (size_t i = 0; i < items; i++, left++, offset += stride) {
            line = prefetch_lines(line, step, (int32_t)lines);
            add_item(sums, left, columns, offset, rows, vectors, int8);
        }
    }
}

INLINE float *weights_at(const key_round *round, size_t row, size_t key) {
    return round->weights + (key / 16 * round->job->rows + row) * 16 + key % 16;
}

INLINE void score(key_round *round, size_t row, const int rows, const bool int8) {
    const int vectors = rows <= 2 ? WIDE_VECTORS : QUERY_VECTORS;
    const cpu_attention *job = round->job;
    const size_t keys = (size_t)MIN(job->ends[row + rows - 1] - round->position, ROUND_KEYS);
    for (size_t first = 0; first < keys; first += (size_t)vectors * LANES) {
        const uint8_t *columns[WIDE_VECTORS];
        vf sums[QUERY_ROWS][WIDE_VECTORS];
        UNROLLED
        for (int v = 0; v < vectors; v++) {
            size_t key = first + (size_t)v * LANES;
            columns[v] = round->chunks[key / 16] + key % 16 * item_bytes(int8);
            UNROLLED
            for (int r = 0; r < rows; r++)
                sums[r][v] = vf_splat(0);
        }
        for (size_t tile = 0; tile < (size_t)job->shape->key_size / 16; tile++) {
            add_tile(round, sums, job->queries + (tile * job->rows + row) * 16, columns,
                     tile * TILE_ITEMS * item_bytes(int8), 16, rows, vectors, int8);
        }
        UNROLLED
        for (int v = 0; v < vectors; v++) {
            float *scores = weights_at(round, row, first + (size_t)v * LANES);
            UNROLLED
            for (int r = 0; r < rows; r++)
                vf_store(scores + (size_t)r * 16, sums[r][v]);
        }
    }
}

/* The scales of a vector of keys (side 0) or values (side 1). */
INLINE vf load_scales(const key_round *round, size_t key, size_t side) {
    const uint8_t *scales = round->chunks[key / 16] + scales_offset(round->job->shape);
    return vf_load(scales + (side * CHUNK_SLOTS + key % 16) * sizeof(float));
}

/* In base 2, for each key of the round. */
static void find_biases(const key_round *round, int32_t row, float *biases) {
    const cpu_attention *job = round->job;
    const int32_t far = job->farthest, first = round->position - job->position - row / job->group;
    const float *center = job->distance_bias + (size_t)(row % job->group) * (2 * far + 1) + far;
    for (int32_t key = 0; key < ROUND_KEYS; key++)
        biases[key] = center[MAX(-far, MIN(first + key, far))] * 1.44269504f;
}

INLINE void exponentiate(key_round *round, size_t row, const bool int8) {
    const cpu_attention *job = round->job;
    cpu_partial *partial = partial_at(job->partials, job->shape, row);
    int32_t begin = job->begins[row] - round->position, end = job->ends[row] - round->position;
    vf scores[ROUND_VECTORS], tops = vf_splat(partial->top);
    float biases[ROUND_KEYS];
    const bool has_biases = job->distance_bias;
    if (has_biases)
        find_biases(round, (int32_t)row, biases);
    UNROLLED
    for (int v = 0; v < ROUND_VECTORS; v++) {
        scores[v] = vf_load(weights_at(round, row, (size_t)v * LANES));
        if (int8)
            scores[v] *= load_scales(round, (size_t)v * LANES, 0);
        if (has_biases)
            scores[v] += vf_load(biases + (size_t)v * LANES);
        if (begin > 0 || end < ROUND_KEYS) {
            vi keys = vi_lane_numbers() + v * LANES;
            scores[v] = vf_select((keys >= begin) & (keys < end), scores[v], vf_splat(-INFINITY));
        }
        tops = vf_max(tops, scores[v]);
    }
    float top = vf_top(tops);
    vf shrink = vf_exp2(vf_splat(partial->top - top));
    vf sums = vf_load(round->sums + row * 16) * shrink;
    UNROLLED
    for (int v = 0; v < ROUND_VECTORS; v++) {
        vf weights = vf_exp2(scores[v] - top);
        sums += weights;
        if (int8)
            weights *= load_scales(round, (size_t)v * LANES, 1);
        vf_store(weights_at(round, row, (size_t)v * LANES), weights);
    }
    vf_store(round->sums + row * 16, sums);
    round->shrinks[row] = shrink[0];
    partial->top = top;
}

/* Transposes a tile, in squares whose rows are 16 bytes. Zipping each row of a square's upper half
 * with one of its lower half moves one bit of an item's row number to its column number. */
INLINE void transpose_tile(const uint8_t *source, uint8_t *target, const bool int8) {
    const size_t item = item_bytes(int8), side = 16 / item, stride = 16 * item;
    for (size_t square = 0; square < item * item; square++) {
        size_t down = square / item, across = square % item;
        bytes_16 rows[16], zipped[16];
        UNROLLED
        for (size_t i = 0; i < side; i++)
            memcpy(&rows[i], source + (down * side + i) * stride + across * 16, 16);
        UNROLLED
        for (size_t pass = 0; pass < 5 - item; pass++) { /* log2(side) */
            UNROLLED
            for (size_t i = 0; i < side; i++)
                zipped[i] = bytes_zip(rows[i / 2], rows[(side + i) / 2], item, i % 2);
            UNROLLED
            for (size_t i = 0; i < side; i++)
                rows[i] = zipped[i];
        }
        UNROLLED
        for (size_t i = 0; i < side; i++)
            memcpy(target + (across * side + i) * stride + down * 16, &rows[i], 16);
    }
}

INLINE void find_values(key_round *round, const bool int8) {
    const cpu_attention *job = round->job;
    const size_t column_bytes = CHUNK_SLOTS * item_bytes(int8);
    const size_t bytes = (size_t)job->shape->value_size * column_bytes;
    const int32_t keys = MIN(job->keys - round->position, ROUND_KEYS);
    for (int32_t chunk = 0; chunk * CHUNK_SLOTS < keys; chunk++) {
        const uint8_t *end = round->chunks[chunk] + (size_t)job->shape->key_size * column_bytes;
        round->values[chunk] = end;
        if (!job->shape->values_in_keys)
            continue;
        uint8_t *room = job->values + (size_t)chunk * bytes;
        for (size_t at = 0; at < bytes; at += 16 * column_bytes)
            transpose_tile(end - bytes + at, room + at, int8);
        round->values[chunk] = room;
    }
}

INLINE void weigh(key_round *round, size_t row, const int rows, const bool int8) {
    const int vectors = rows <= 2 ? WIDE_VECTORS : QUERY_VECTORS;
    const cpu_attention *job = round->job;
    const size_t keys = (size_t)MIN(job->ends[row + rows - 1] - round->position, ROUND_KEYS);
    const size_t size = (size_t)job->shape->value_size, item = item_bytes(int8);
    const size_t stride = partial_bytes(job->shape) / sizeof(float);
    float *values = partial_at(job->partials, job->shape, row)->values;
    for (size_t first = 0; first < size; first += (size_t)vectors * LANES) {
        vf sums[QUERY_ROWS][WIDE_VECTORS];
        size_t offsets[WIDE_VECTORS];
        UNROLLED
        for (int v = 0; v < vectors; v++) {
            size_t column = first + (size_t)v * LANES;
            UNROLLED
            for (int r = 0; r < rows; r++)
                sums[r][v] = vf_load(values + r * stride + column) * round->shrinks[row + r];
            column = MIN(column, size - LANES); /* a partial's padding repeats its last lanes */
            offsets[v] = (column / 16 * TILE_ITEMS + column % 16) * item;
        }
        for (size_t key = 0; key < keys; key += CHUNK_SLOTS) {
            const uint8_t *columns[WIDE_VECTORS];
            UNROLLED
            for (int v = 0; v < vectors; v++)
                columns[v] = round->values[key / 16] + offsets[v];
            add_tile(round, sums, weights_at(round, row, key), columns, 0,
                     MIN(keys - key, CHUNK_SLOTS), rows, vectors, int8);
        }
        UNROLLED
        for (int v = 0; v < vectors; v++) {
            UNROLLED
            for (int r = 0; r < rows; r++)
                vf_store(values + r * stride + first + (size_t)v * LANES, sums[r][v]);
        }
    }
}

INLINE void multiply_rows(key_round *round, size_t row, const int rows, const bool weighing,
                          const bool int8) {
    if (weighing)
        weigh(round, row, rows, int8);
    else
        score(round, row, rows, int8);
}

/* Runs one of the two products over the rows from `row` on, in the largest tiles that fit. */
INLINE void multiply_tiles(key_round *round, int32_t row, const bool weighing, const bool int8) {
    for (int32_t rows, left; (left = round->job->rows - row); row += rows) {
        rows = left >= QUERY_ROWS && left != 8 ? QUERY_ROWS : MIN(left, 4);
        if (QUERY_ROWS > 4 && rows == QUERY_ROWS)
            multiply_rows(round, row, QUERY_ROWS, weighing, int8); /* NOLINT(*-branch-clone) */
        else if (rows == 1)
            multiply_rows(round, row, 1, weighing, int8);
        else if (rows == 2)
            multiply_rows(round, row, 2, weighing, int8);
        else if (rows == 3)
            multiply_rows(round, row, 3, weighing, int8);
        else
            multiply_rows(round, row, 4, weighing, int8);
    }
}

INLINE void attend_as(const cpu_attention *job, const bool int8) {
    const size_t rows = (size_t)job->rows;
    const int vectors = rows <= 2 ? WIDE_VECTORS : QUERY_VECTORS;
    size_t tiles = DIV_UP(rows, QUERY_ROWS) * (ROUND_VECTORS / vectors) *
                   ((size_t)(job->shape->key_size + job->shape->value_size) / 16);
    key_round round = {
        .job = job,
        .weights = job->scratch,
        .sums = job->scratch + rows * ROUND_KEYS,
        .shrinks = job->scratch + rows * (ROUND_KEYS + 16),
        .fetch_bytes = ROUND_UP(DIV_UP(job->shape->bytes, tiles), 64),
    };
    memset(round.sums, 0, rows * 16 * sizeof(float));
    memset(job->partials, 0, rows * partial_bytes(job->shape));
    for (size_t row = 0; row < rows; row++)
        partial_at(job->partials, job->shape, row)->top = NO_SCORE;

    for (int32_t first_row = 0; round.position < job->keys; round.position += ROUND_KEYS) {
        round.chunks = job->chunks + round.position / CHUNK_SLOTS;
        round.fetched_bytes = 0;
        while (job->ends[first_row] <= round.position)
            first_row++;
        multiply_tiles(&round, first_row, false, int8);
        for (size_t row = (size_t)first_row; row < rows; row++)
            exponentiate(&round, row, int8);
        find_values(&round, int8);
        multiply_tiles(&round, first_row, true, int8);
    }
    for (size_t row = 0; row < rows; row++)
        partial_at(job->partials, job->shape, row)->sum = vf_sum(vf_load(round.sums + row * 16));
}

static void attend(const cpu_attention *job) {
    if (job->shape->int8)
        attend_as(job, true);
    else
        attend_as(job, false);
}

static void merge(const cpu_chunk_shape *shape, cpu_partial *total, const cpu_partial *next) {
    float top = MAX(total->top, next->top);
    vf old_share = vf_exp2(vf_splat(total->top - top));
    vf new_share = vf_exp2(vf_splat(next->top - top));
    total->top = top;
    total->sum = total->sum * old_share[0] + next->sum * new_share[0];
    for (int32_t i = 0; i < shape->value_size; i += LANES) {
        vf old = vf_load(total->values + i) * old_share;
        vf_store(total->values + i, vf_fma(vf_load(next->values + i), new_share, old));
    }
}

static void finish(const cpu_partial *total, int32_t count, float *output) {
    float share = 1 / total->sum;
    for (int32_t i = 0; i < count; i += LANES)
        vf_store_some(output + i, vf_load(total->values + i) * share, count - i);
}
