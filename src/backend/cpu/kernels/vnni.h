/* The dot products around VNNI's instructions, at either width. Sums of bytes start as the bits of
 * ROUNDER, so that they end as the float ROUNDER + sum and need no conversion. */
#pragma once

INLINE int dot_center(const int bits) {
    return 0;
}

INLINE uint32_t dot_offset(const int8_t *inputs, int32_t count, float scale) {
    return float_to_bits(-ROUNDER * scale);
}

INLINE vi dot_start(const int bits, cpu_span span) {
    return (vi)vf_splat(ROUNDER);
}

INLINE void dot_add(const int bits, vi *sums, const vi *codes, const int vectors,
                    const uint8_t *inputs, const int unit) {
    vi four = vi_broadcast(inputs + (size_t)unit * 4);
    UNROLLED
    for (int v = 0; v < vectors; v++)
        sums[v] = multiply_fours(sums[v], codes[v], four);
}

INLINE void dot_add_shorts(vi *sums, const vi *codes, vi two) {
    sums[0] = multiply_twos(sums[0], codes[0], two);
    sums[1] = multiply_twos(sums[1], codes[1], two);
}

INLINE vf dot_finish(const int bits, vi sums, cpu_span span, vf scales, vf totals) {
    vf scaled = vf_fma((vf)sums, vf_splat(span.scale), (vf)vi_broadcast(&span.offset));
    return vf_fma(scaled, scales, totals);
}
