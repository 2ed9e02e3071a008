/* Matmuls with weights in mxfp4, nvfp4, mxfp8 and fp8, which are widened only in registers.
 *
 * Twice an E2M1 number is an integer from -12 to 12, so a table turns its code into one of 5 bits
 * for the int8 dot product. An E4M3 number, moved into an f16, is 2^-8 of itself. Both factors are
 * put right at the end. */
#pragma once

#include "backend/cpu/kernels/matmul.h"

enum { E2M1_BITS = 5, E2M1_ZERO = DOT_TAKES_SIGNED ? 0 : 16 };
#define MODE_FP8 MODE_NONE /* whose header is one float, and whose run is one group */

INLINE bool has_e4m3_codes(const weight_mode mode) {
    return mode == MODE_MXFP8 || mode == MODE_FP8;
}

/* Byte `index` of each lane, as a scale. The least E8M0, 2^-127, counts as 0. */
INLINE vf load_small_scales(const uint8_t *header, int32_t index, const weight_mode mode) {
    if (mode == MODE_FP8)
        return vf_load(header);
    vu codes = vu_load(header) >> 8 * index;
    if (mode != MODE_NVFP4)
        return (vf)((codes & 0xFF) << 23);
    /* Read as a normal number, a subnormal one comes halfway to 2^-6. These two are negated. */
    vf normal = (vf)(((codes & 0x7F) << 20) + float_to_bits(-0x1p-7f));
    vf either = vf_max(normal, vf_fma(normal, vf_splat(2), vf_splat(0x1p-6f)));
    return (vf)((vu)either ^ (~codes & 0x80) << 24);
}

/* The sums of one group: `units` units of a block, from `first` on. */
INLINE void sum_e2m1(vi sums[][PANEL_VECTORS], const uint8_t *block, const cpu_span *spans,
                     const uint8_t *input, const int first, const int units, const int tokens) {
    enum { Z = E2M1_ZERO };
    static const int8_t doubled[16] = {Z, Z + 1, Z + 2, Z + 3, Z + 4, Z + 6, Z + 8, Z + 12,
                                       Z, Z - 1, Z - 2, Z - 3, Z - 4, Z - 6, Z - 8, Z - 12};
    const int vectors = strip_vectors(tokens), step = MIN(DOT_TOKENS, tokens);
    UNROLLED
    for (int t = 0; t < tokens; t++) {
        UNROLLED
        for (int v = 0; v < vectors; v++)
            sums[t][v] = dot_start(E2M1_BITS, spans[t]);
    }
    UNROLLED
    for (int unit = first; unit < first + units; unit += step) {
        vi codes[DOT_TOKENS][PANEL_VECTORS];
        UNROLLED
        for (int i = 0; i < step * vectors; i++)
            codes[i / vectors][i % vectors] = vi_look_up(
                doubled, unit_codes(block + i % vectors * sizeof(vi), 4, unit + i / vectors));
        add_unit(sums, codes, input, E2M1_BITS, unit, tokens);
    }
}

INLINE void add_e2m1(vf *totals, vi sums[][PANEL_VECTORS], const cpu_span *spans,
                     const uint8_t *header, int32_t index, const weight_mode mode,
                     const int tokens) {
    const int vectors = strip_vectors(tokens), excess = dot_center(E2M1_BITS) - E2M1_ZERO;
    vf scales[PANEL_VECTORS];
    if (tokens > 1)
        __asm__ volatile("" ::: "memory"); /* as in add_span */
    UNROLLED
    for (int v = 0; v < vectors; v++)
        scales[v] = load_small_scales(header + v * sizeof(vu), index, mode);
    UNROLLED
    for (int t = 0; t < tokens; t++, totals += PANEL_VECTORS) {
#if DOT_TOKENS == 2
        if (tokens > 1 && t % 2 == 0)
            dot_part_pair(sums + t, vectors);
#endif
        UNROLLED
        for (int v = 0; v < vectors; v++) {
            vf total = totals[v];
            if (excess)
                total = vf_fma(scales[v], vf_splat(spans[t].sum * (float)excess), total);
            totals[v] = dot_finish(E2M1_BITS, sums[t][v], spans[t], scales[v], total);
        }
    }
}

/* Each of the two below adds a block to a strip. Its first scale is byte `index` of the header. */
INLINE void add_fp4_block(vf *totals, const uint8_t *block, const uint8_t *input,
                          const uint8_t *header, int32_t index, const weight_mode mode,
                          const int tokens) {
    const int groups = mode == MODE_NVFP4 ? 2 : 1, units = BLOCK_UNITS / groups;
    const cpu_span *spans = (const cpu_span *)input;
    input += (size_t)groups * tokens * sizeof(cpu_span);
    UNROLLED
    for (int group = 0; group < groups; group++, spans += tokens) {
        vi sums[TILE_TOKENS][PANEL_VECTORS];
        sum_e2m1(sums, block, spans, input, group * units, units, tokens);
        add_e2m1(totals, sums, spans, header, index + group, mode, tokens);
    }
}

/* One of the two codes in each of LANES pairs. */
INLINE vf load_e4m3(const uint8_t *pairs, const int which) {
    typedef int16_t signed_halves __attribute__((vector_size(LANES * 2)));
    typedef uint16_t halves __attribute__((vector_size(LANES * 2)));
    halves codes;
    memcpy(&codes, pairs, sizeof codes);
    codes = (halves)((signed_halves)(which ? codes : codes << 8) >> 1) & 0xBF80;
    return vf_load_f16(&codes);
}

INLINE void add_fp8_block(vf *totals, const uint8_t *block, const float *input,
                          const uint8_t *header, int32_t index, const weight_mode mode,
                          const int tokens) {
    const int vectors = strip_vectors(tokens);
    vf sums[TILE_TOKENS][PANEL_VECTORS];
    UNROLLED
    for (int t = 0; t < tokens; t++) {
        UNROLLED
        for (int v = 0; v < vectors; v++)
            sums[t][v] = vf_splat(0);
    }
    for (int32_t pair = 0; pair < BLOCK_COLUMNS / 2; pair++, block += (size_t)2 * PANEL_ROWS) {
        UNROLLED
        for (int i = 0; i < 2; i++, input++) {
            vf weights[PANEL_VECTORS];
            UNROLLED
            for (int v = 0; v < vectors; v++)
                weights[v] = load_e4m3(block + (size_t)v * 2 * LANES, i);
            add_column(sums, weights, input, tokens);
        }
    }
    UNROLLED
    for (int v = 0; v < vectors; v++) {
        vf scales = load_small_scales(header + v * sizeof(vu), index, mode);
        UNROLLED
        for (int t = 0; t < tokens; t++)
            totals[t * PANEL_VECTORS + v] =
                vf_fma(sums[t][v], scales, totals[t * PANEL_VECTORS + v]);
    }
}

/* Adds the columns under one header to the strip that begins at vector `first`. */
INLINE place add_small_run(const cpu_matmul *job, place at, vf *totals, size_t first,
                           int32_t columns, const weight_mode mode, const int tokens) {
    const int bits = has_e4m3_codes(mode) ? 8 : 4, groups = mode == MODE_NVFP4 ? 2 : 1;
    const uint8_t *header = at.panel + first * sizeof(vu);
    at.ahead = prefetch_lines(at.ahead, job->ahead_step, WORD_ROW_BYTES / 64);
    at.panel += WORD_ROW_BYTES;
    for (int32_t index = 0; columns > 0; columns -= BLOCK_COLUMNS, index += groups) {
        at.ahead = prefetch_lines(at.ahead, job->ahead_step, bits * WORD_ROW_BYTES / 64);
        if (bits == 8)
            add_fp8_block(totals, at.panel + first * 2 * LANES, (const float *)at.input, header,
                          index, mode, tokens);
        else
            add_fp4_block(totals, at.panel + first * sizeof(vi), at.input, header, index, mode,
                          tokens);
        at.panel += (size_t)bits * WORD_ROW_BYTES;
        at.input += tokens * (bits == 8 ? BLOCK_COLUMNS * sizeof(float)
                                        : BLOCK_COLUMNS + groups * sizeof(cpu_span));
    }
    return at;
}

INLINE void multiply_small(const cpu_matmul *matmul, vf *results, const weight_mode mode,
                           const int tokens) {
    const cpu_matmul job = *matmul;
    const int32_t run = (mode == MODE_FP8 ? 1 : SCALES_A_WORD) * job.format.group;
    const size_t panels = job.twin ? 2 : 1, panel_results = (size_t)tokens * PANEL_VECTORS;
    for (size_t v = 0; v < panels * panel_results; v++)
        results[v] = vf_splat(0);
    for (size_t first = 0; first < PANEL_VECTORS; first += strip_vectors(tokens)) {
        place at = {job.panel, job.input, job.ahead};
        for (int32_t left = job.columns; left > 0; left -= run) {
            const place start = at;
            for (size_t i = panels; i--;) {
                ptrdiff_t offset = i ? job.twin : 0;
                at = add_small_run(
                    &job, (place){start.panel + offset, start.input, start.ahead + offset},
                    results + i * panel_results + first, first, MIN(left, run), mode, tokens);
            }
        }
    }
    for (size_t v = 0; v < panels * panel_results; v++)
        results[v] *= has_e4m3_codes(mode) ? 0x1p8f : 0.5f;
}

/* NOLINTBEGIN(bugprone-branch-clone): some sizes coincide, for some instruction sets */
DEFINE_TILES(multiply_mxfp4, cpu_matmul, multiply_small, MODE_MXFP4)
DEFINE_TILES(multiply_mxfp8, cpu_matmul, multiply_small, MODE_MXFP8)
DEFINE_TILES(multiply_nvfp4, cpu_matmul, multiply_small, MODE_NVFP4)
DEFINE_TILES(multiply_fp8, cpu_matmul, multiply_small, MODE_FP8)
/* NOLINTEND(bugprone-branch-clone) */

static void multiply_scaled_nvfp4(const cpu_matmul *job, vf *results) {
    cpu_matmul rest = *job;
    rest.panel += WORD_ROW_BYTES;
    multiply_nvfp4(&rest, results);
    for (ptrdiff_t panel = 0; panel < (job->twin ? 2 : 1); panel++)
        for (size_t i = 0; i < (size_t)job->tokens * PANEL_VECTORS; i++)
            *results++ *= load_floats(FLOAT_F32, job->panel + panel * job->twin, i % PANEL_VECTORS);
}
