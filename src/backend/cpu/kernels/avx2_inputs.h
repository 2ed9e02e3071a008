/* AVX2's inputs for panels in runs, rounded so that codes of any width can be summed in halves.
 *
 * A half of a lane meets two columns of every four. Each half of a span has its own scale, as a
 * whole number by which widening multiplies it for nothing. That scale also keeps the half's sum
 * within 16 bits, whatever the codes. A span with one large value loses nothing by that, and an
 * even one is kept short enough to lose little. */
#pragma once

INLINE vf swap_neighbours(vf values) {
    return _mm256_permute_ps(values, 0xB1);
}

INLINE vf swap_fours(vf values) {
    return _mm256_permute2f128_ps(values, values, 1);
}

/* The least scale for each lane's half. Besides each input's 127, a half's inputs may add up to
 * 32767 / center in size, and a pair, which meets codes that are not yet centered, to 128. Rounding
 * adds up to a half to each. */
INLINE vf least_scales(const float *values, const int32_t span, int32_t center, float size_weight) {
    vf peaks = vf_splat(1e-20f), sizes = {0};
    UNROLLED
    for (int32_t i = 0; i < span; i += LANES) {
        const vf next = vf_load(values + i);
        sizes += vf_abs(next);
        peaks = vf_max(vf_abs(next), peaks);
        if (center > 64)
            peaks = vf_max(vf_abs(next + swap_neighbours(next)), peaks);
    }
    sizes += swap_neighbours(sizes);
    peaks = vf_max(peaks, swap_neighbours(peaks));
    return vf_max((sizes + swap_fours(sizes)) * size_weight, vf_max(peaks, swap_fours(peaks))) /
           127;
}

/* Rounds a span, whose record holds the least scales of its halves until then. Returns the sums of
 * the codes by lane, which carry a NaN on. */
INLINE vf round_halves(const float *values, const int32_t span, int32_t center, float unit,
                       cpu_span *record, __m256i *codes) {
    const vf least = _mm256_blend_ps(vf_splat(record->scale), vf_splat(record->sum), 0xCC);
    const vf units = _mm256_ceil_ps(vf_max(least * (1 / unit), vf_splat(1)));
    const vf inverse = 1 / (units * unit);
    vf sums = {0};
    UNROLLED
    for (int32_t i = 0; i < span / LANES; i++) {
        const vf raised = vf_fma(vf_load(values + (size_t)i * LANES), inverse, vf_splat(ROUNDER));
        sums += raised - ROUNDER;
        codes[i] = (__m256i)((vu)raised - ROUNDER_BITS);
    }
    const __m128i wholes = _mm_cvtps_epi32(_mm256_castps256_ps128(units));
    const __m128i four = _mm_cvtps_epi32(_mm256_castps256_ps128(sums + swap_fours(sums)));
    const __m128i starts =
        _mm_madd_epi16(_mm_packs_epi32(four, four), _mm_set1_epi16((short)(center ? -center : -8)));
    record->units =
        (uint32_t)_mm_cvtsi128_si32(_mm_shufflelo_epi16(_mm_packs_epi32(wholes, wholes), 8));
    record->offset = (uint32_t)_mm_cvtsi128_si32(_mm_shufflelo_epi16(starts, 8));
    if (center)
        record->start = record->offset;
    else
        record->sum = vf_sum(sums * units);
    return sums;
}

/* The largest scale is 2^14 to 2^15 units, and each is rounded up. Even values that are a
 * thousandth of the row's largest then lose a tenth of a bit at most. */
INLINE void pack_whole_spans(const float *row, int32_t columns, const int32_t span, int32_t center,
                             uint8_t *tile, size_t token, size_t tokens) {
    const int32_t parts = BLOCK_COLUMNS / span, most = INT16_MAX / MAX(center, 1) - span / 4;
    const size_t block_bytes = tokens * ((size_t)parts * sizeof(cpu_span) + BLOCK_COLUMNS);
    uint8_t *const end = tile + (size_t)columns / BLOCK_COLUMNS * block_bytes;
    const float size_weight = 127 / (float)most, *values = row;
    vf largest = {0}, poison = {0};
    for (uint8_t *block = tile; block < end; block += block_bytes) {
        UNROLLED
        for (int32_t part = 0; part < parts; part++, values += span) {
            cpu_span *record = (cpu_span *)block + part * tokens + token;
            const vf least = least_scales(values, span, center, size_weight);
            record->scale = least[0];
            record->sum = least[2];
            largest = vf_max(least, largest);
        }
    }
    const float unit =
        float_from_bits(float_to_bits(vf_top(largest) * 1.001f) & 0x7F800000) * 0x1p-14f;
    for (uint8_t *block = tile; block < end; block += block_bytes) {
        cpu_span *records = (cpu_span *)block;
        __m256i codes[BLOCK_COLUMNS / LANES];
        UNROLLED
        for (int32_t part = 0; part < parts; part++, row += span)
            poison += round_halves(row, span, center, unit, records + part * tokens + token,
                                   codes + part * span / LANES);
        __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]),
                                           _mm256_packs_epi32(codes[2], codes[3]));
        bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        memcpy((uint8_t *)(records + parts * tokens) + token * BLOCK_COLUMNS, &bytes, sizeof bytes);
    }
    ((float *)end)[token] = unit + 0 * vf_sum(poison);
}

static void pack_whole_scales(const float *row, int32_t columns, input_form form, uint8_t *tile,
                              size_t token, size_t tokens) {
    if (form.span == 32)
        pack_whole_spans(row, columns, 32, form.center, tile, token, tokens);
    else if (form.span == 16)
        pack_whole_spans(row, columns, 16, form.center, tile, token, tokens);
    else
        pack_whole_spans(row, columns, 8, form.center, tile, token, tokens);
}

INLINE vf dot_finish_whole(vi sums, cpu_span span, vf scales, vf totals) {
    vi whole = (vi)_mm256_madd_epi16((__m256i)sums, (__m256i)vi_broadcast(&span.units));
    return vf_fma(__builtin_convertvector(whole, vf), scales, totals);
}
