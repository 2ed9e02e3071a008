/* With INGLE_SIMDE, this comes before each of the VNNI kernels, so that they run on AVX2. */
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <math.h>
#include <string.h>

/* What SIMDe 0.7 lacks. */
#define VECTOR_OF_16(type) type __attribute__((vector_size(16 * sizeof(type))))
#define CONVERT(values, from, to) \
    __builtin_convertvector((VECTOR_OF_16(from))(values), VECTOR_OF_16(to))

static inline __m512 widen_halves(__m256i halves) {
    __m256 parts[2] = {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                       _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
    return _mm512_loadu_ps(parts);
}

static inline __m256i round_to_halves(__m512 values) {
    __m256 parts[2];
    memcpy(parts, &values, sizeof parts);
    return _mm256_setr_m128i(_mm256_cvtps_ph(parts[0], _MM_FROUND_TO_NEAREST_INT),
                             _mm256_cvtps_ph(parts[1], _MM_FROUND_TO_NEAREST_INT));
}

static inline float reduce(__m512 values, int highest) {
    for (int half = 8; half; half /= 2)
        for (int i = 0; i < half; i++)
            values[i] = highest ? fmaxf(values[i], values[i + half]) : values[i] + values[i + half];
    return values[0];
}

/* NOLINTBEGIN(*-reserved-identifier, cert-dcl*) */
#ifndef _mm512_cvtepi32_epi8
#define _mm512_cvtepi32_epi8(values) ((__m128i)CONVERT(values, int32_t, int8_t))
#endif
#ifndef _mm512_cvtepi32_ps
#define _mm512_cvtepi32_ps(values) CONVERT(values, int32_t, float)
#endif
#ifndef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(values) ((__m512i)CONVERT(values, int8_t, int32_t))
#endif
#ifndef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(values) ((__m512i)CONVERT(values, uint16_t, int32_t))
#endif
#ifndef _mm512_cvtph_ps
#define _mm512_cvtph_ps widen_halves
#endif
#ifndef _mm512_cvtps_ph
#define _mm512_cvtps_ph(values, rounding) round_to_halves(values)
#endif
#ifndef _mm512_reduce_add_ps
#define _mm512_reduce_add_ps(values) reduce(values, 0)
#endif
#ifndef _mm512_reduce_max_ps
#define _mm512_reduce_max_ps(values) reduce(values, 1)
#endif
#undef _mm512_madd_epi16 /* to which it gives four arguments */
#define _mm512_madd_epi16 simde_mm512_madd_epi16
/* NOLINTEND(*-reserved-identifier, cert-dcl*) */
