/* Packs a matmul's inputs into tiles, over an instruction set's primitives. */
#pragma once

#if !DOT_SUMS_HALVES
#define pack_whole_scales(...) (void)0
#define dot_finish_whole(sums, span, scales, totals) (totals)
#endif

INLINE cpu_span round_span(const float *values, const int32_t span, input_form form,
                           int8_t *codes) {
    vf peaks = vf_abs(vf_load(values));
    UNROLLED
    for (int32_t i = LANES; i < span; i += LANES)
        peaks = vf_max(peaks, vf_abs(vf_load(values + i)));
    /* Two spare bits keep scale * ROUNDER exact. */
    float scale = float_from_bits(float_to_bits(MAX(vf_top(peaks), 1e-20f) / 127) & ~3u);
    vf inverse = vf_splat(1 / scale), sums = {0};
    UNROLLED
    for (int32_t i = 0; i < span; i += LANES) {
        vf rounded = vf_fma(vf_load(values + i), inverse, vf_splat(ROUNDER));
        sums += rounded - ROUNDER; /* carries a NaN on to the result */
        vi_store_int8(codes + i, (vi)((vu)rounded - ROUNDER_BITS));
    }
    const float sum = vf_sum(sums);
    /* Not every kernel reads the sum, so the scale takes its NaN. */
    cpu_span record = {{scale + 0 * sum}, {scale * sum}, dot_offset(codes, span, scale)};
    if (!DOT_SUMS_HALVES && form.has_start) {
        const uint32_t whole_sum = float_to_bits(sum + ROUNDER) - ROUNDER_BITS;
        record.start =
            (uint32_t)dot_start(4, record)[0] - DOT_ONE * (uint32_t)form.center * whole_sum;
    }
    return record;
}

INLINE void place_block(uint8_t *block, const int8_t *codes, size_t token, size_t tokens) {
    if (DOT_TOKENS == 1 || tokens == 1) {
        memcpy(block + token * BLOCK_COLUMNS, codes, BLOCK_COLUMNS);
        return;
    }
    block += token / 2 * 2 * BLOCK_COLUMNS + token % 2 * 8;
    for (size_t column = 0; column < BLOCK_COLUMNS; column += 8)
        memcpy(block + 2 * column, codes + column, 8);
}

INLINE void pack_codes(const float *row, int32_t columns, const int32_t span, input_form form,
                       uint8_t *tile, size_t token, size_t tokens) {
    for (int32_t column = 0; column < columns; column += span) {
        int8_t codes[64];
        ((cpu_span *)tile)[token] = round_span(row + column, span, form, codes);
        tile += tokens * sizeof(cpu_span);
        for (int32_t i = 0; i < span; i += BLOCK_COLUMNS, tile += tokens * BLOCK_COLUMNS)
            place_block(tile, codes + i, token, tokens);
    }
}

/* A row may end with half a block. */
INLINE void pack_halves(const float *row, int32_t columns, input_form form, uint8_t *tile,
                        size_t token, size_t tokens) {
    enum { HALF = BLOCK_COLUMNS / 2 };
    for (int32_t column = 0; column < columns; column += BLOCK_COLUMNS) {
        int8_t codes[BLOCK_COLUMNS] = {0};
        for (int32_t i = 0; i < BLOCK_COLUMNS; i += HALF, tile += tokens * sizeof(cpu_span))
            ((cpu_span *)tile)[token] = column + i < columns
                                            ? round_span(row + column + i, HALF, form, codes + i)
                                            : (cpu_span){{0}};
        place_block(tile, codes, token, tokens);
        tile += tokens * BLOCK_COLUMNS;
    }
}

static void pack_floats_or_bytes(const float *row, int32_t columns, input_form form, uint8_t *tile,
                                 int32_t token, int32_t tokens) {
    if (DOT_SUMS_HALVES && form.whole_scales) {
        pack_whole_scales(row, columns, form, tile, token, tokens);
    } else if (form.span == 64) {
        pack_codes(row, columns, 64, form, tile, token, tokens);
    } else if (form.span == 32) {
        pack_codes(row, columns, 32, form, tile, token, tokens);
    } else if (form.span == 16) {
        pack_halves(row, columns, form, tile, token, tokens);
    } else {
        float *block = (float *)tile + (size_t)token * BLOCK_COLUMNS;
        for (int32_t column = 0; column < columns; column += BLOCK_COLUMNS) {
            for (int32_t i = 0; i < BLOCK_COLUMNS; i += LANES)
                vf_store(block + i, vf_load_some(row + column + i, columns - column - i, 0));
            block += (size_t)tokens * BLOCK_COLUMNS;
        }
    }
}
