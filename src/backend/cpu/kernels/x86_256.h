/* The primitives that AVX2 and AVX-VNNI share: all but the dot product. */
#pragma once

#define LANES 8
#define QUERY_VECTORS 2
#define QUERY_ROWS 6
#define DOT_HAS_SHORTS 1
#include "backend/cpu/kernels/vector.h"

#include <immintrin.h>

INLINE vf vf_fma(vf a, vf b, vf c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE vf vf_max(vf a, vf b) {
    return _mm256_max_ps(a, b);
}

INLINE float vf_sum(vf values) {
    __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE float vf_top(vf values) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
}

INLINE bool vi_any(vi mask) {
    return _mm256_movemask_ps((vf)mask) != 0;
}

INLINE vf vf_load_f16(const void *source) {
    return _mm256_cvtph_ps(_mm_loadu_si128(source));
}

INLINE vf vf_load_bf16(const void *source) {
    return (vf)((vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(source)) << 16);
}

INLINE vf vf_load_int8(const void *source) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(source)));
}

INLINE void vf_store_f16(void *target, vf values) {
    _mm_storeu_si128(target, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void vi_store_int8(int8_t *target, vi values) {
    __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                                     _mm256_extracti128_si256((__m256i)values, 1));
    _mm_storel_epi64((void *)target, _mm_packs_epi16(halves, halves));
}

INLINE vi vi_look_up(const int8_t *table, vi indices) {
    __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (vi)_mm256_shuffle_epi8(entries, (__m256i)indices);
}
