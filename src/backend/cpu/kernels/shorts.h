/* Matmuls of 16-bit whole numbers, for an instruction set that has dot_add_shorts. */
#pragma once

#if DOT_HAS_SHORTS
typedef int32_t two_vi __attribute__((vector_size(LANES * 8)));
typedef int16_t vs __attribute__((vector_size(LANES * 4)));

/* A dot product is at most the product of two lengths, so with none above this, no sum overflows.
 * That leaves a typical value 12 bits. */
#define LONGEST_SPAN 46000.0f

enum { BLOCK_VECTORS = BLOCK_COLUMNS / LANES };

/* A sum for each vector of a block, so that none waits for another. */
INLINE float short_scale(const float *values, const int32_t count) {
    vf peaks[BLOCK_VECTORS] = {vf_splat(1e-15f)}, squares[BLOCK_VECTORS] = {0};
    for (int32_t block = 0; block < count; block += BLOCK_COLUMNS) {
        UNROLLED
        for (int32_t v = 0; v < BLOCK_VECTORS; v++) {
            int32_t at = MIN(block + v * LANES, count);
            vf next = vf_load_some(values + at, count - at, 0);
            peaks[v] = vf_max(peaks[v], vf_abs(next));
            squares[v] = vf_fma(next, next, squares[v]);
        }
    }
    UNROLLED
    for (int32_t v = 1; v < BLOCK_VECTORS; v++) {
        peaks[0] = vf_max(peaks[0], peaks[v]);
        squares[0] += squares[v];
    }
    float by_peak = vf_top(*peaks) / INT16_MAX, by_length = sqrtf(vf_sum(*squares)) / LONGEST_SPAN;
    return by_peak > by_length ? by_peak : by_length; /* which carries a NaN on to the result */
}

/* Returns where the tile's next span begins. */
INLINE uint8_t *pack_short_span(const float *values, const int32_t count, uint8_t *tile,
                                size_t token, size_t tokens) {
    const float scale = ((float *)tile)[token] = short_scale(values, count);
    const vf inverse = vf_splat(1 / scale);
    tile += tokens * sizeof(float);
    for (int32_t block = 0; block < count;
         block += BLOCK_COLUMNS, tile += tokens * BLOCK_COLUMNS * sizeof(int16_t)) {
        UNROLLED
        for (int32_t i = 0; i < BLOCK_COLUMNS; i += 2 * LANES) {
            union {
                vf halves[2];
                two_vi whole;
            } rounded;
            UNROLLED
            for (int32_t half = 0; half < 2; half++) {
                int32_t at = MIN(block + i + half * LANES, count);
                rounded.halves[half] =
                    vf_fma(vf_load_some(values + at, count - at, 0), inverse, vf_splat(ROUNDER));
            }
            vs codes = __builtin_convertvector(rounded.whole, vs);
            memcpy(tile + (token * BLOCK_COLUMNS + (size_t)i) * sizeof(int16_t), &codes,
                   sizeof codes);
        }
    }
    return tile;
}

static void pack_shorts(const float *row, int32_t columns, uint8_t *tile, size_t token,
                        size_t tokens) {
    for (; columns >= SHORT_SPAN; columns -= SHORT_SPAN, row += SHORT_SPAN)
        tile = pack_short_span(row, SHORT_SPAN, tile, token, tokens);
    if (columns)
        pack_short_span(row, columns, tile, token, tokens);
}

INLINE place add_short_block(vi sums[][PANEL_VECTORS], place at, size_t ahead_step,
                             const int tokens) {
    UNROLLED
    for (size_t pair = 0; pair < BLOCK_COLUMNS / 2; pair++, at.panel += WORD_ROW_BYTES) {
        at.ahead = prefetch_lines(at.ahead, ahead_step, WORD_ROW_BYTES / 64);
        const vi codes[PANEL_VECTORS] = {(vi)vu_load(at.panel), (vi)vu_load(at.panel + sizeof(vi))};
        UNROLLED
        for (size_t t = 0; t < (size_t)tokens; t++)
            dot_add_shorts(
                sums[t], codes,
                vi_broadcast(at.input + (t * BLOCK_COLUMNS + 2 * pair) * sizeof(int16_t)));
    }
    at.input += (size_t)tokens * BLOCK_COLUMNS * sizeof(int16_t);
    return at;
}

INLINE void multiply_short_panel(const cpu_matmul *job, ptrdiff_t offset, vf *totals,
                                 const int tokens) {
    place at = {job->panel + offset, job->input, job->ahead + offset};
    const size_t ahead_step = job->ahead_step;
    for (int32_t start = 0; start < job->columns; start += SHORT_SPAN) {
        const uint8_t *weight_scales = at.panel;
        const float *input_scales = (const float *)at.input;
        at.panel += WORD_ROW_BYTES;
        at.input += (size_t)tokens * sizeof(float);
        vi sums[TILE_TOKENS][PANEL_VECTORS];
        UNROLLED
        for (int i = 0; i < tokens * PANEL_VECTORS; i++)
            sums[i / PANEL_VECTORS][i % PANEL_VECTORS] = (vi){0};
        for (int32_t left = MIN(job->columns - start, SHORT_SPAN); left > 0; left -= BLOCK_COLUMNS)
            at = add_short_block(sums, at, ahead_step, tokens);
        UNROLLED
        for (int i = 0; i < tokens * PANEL_VECTORS; i++) {
            const int t = i / PANEL_VECTORS, v = i % PANEL_VECTORS;
            vf scale = vf_load(weight_scales + v * sizeof(vf)) * input_scales[t];
            totals[i] = vf_fma(__builtin_convertvector(sums[t][v], vf), scale,
                               start ? totals[i] : vf_splat(0));
        }
    }
}

INLINE void multiply_short_tile(const cpu_matmul *job, vf *results, const int vectors,
                                const int tokens) {
    for (ptrdiff_t i = 0; i < (job->twin ? 2 : 1); i++)
        multiply_short_panel(job, i * job->twin, results + i * tokens * vectors, tokens);
}

/* NOLINTNEXTLINE(bugprone-branch-clone) */
DEFINE_TILES(multiply_shorts, cpu_matmul, multiply_short_tile, PANEL_VECTORS)
#else
#define pack_shorts(...) (void)0
#define multiply_shorts(...) (void)0
#endif
