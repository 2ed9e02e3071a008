/* The kernels for AVX-512 with VNNI: Intel's servers since Cascade Lake, and AMD since Zen 4. */
#if defined(__x86_64__)
#define KERNELS cpu_kernels_avx512_vnni
#define KERNELS_NAME "avx512-vnni"
#define LANES 16
#define PANEL_VECTORS 2
#define TILE_TOKENS 12
#define QUERY_VECTORS 4
#define QUERY_ROWS 6
#define DOT_HAS_SHORTS 1
#include "backend/cpu/kernels/vector.h"

#include <immintrin.h>

INLINE vf vf_fma(vf a, vf b, vf c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE vf vf_max(vf a, vf b) {
    return _mm512_max_ps(a, b);
}

INLINE float vf_sum(vf values) {
    return _mm512_reduce_add_ps(values);
}

INLINE float vf_top(vf values) {
    return _mm512_reduce_max_ps(values);
}

INLINE bool vi_any(vi mask) {
    return _mm512_movepi32_mask((__m512i)mask) != 0;
}

INLINE vf vf_load_f16(const void *source) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(source));
}

INLINE vf vf_load_bf16(const void *source) {
    return (vf)((vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(source)) << 16);
}

INLINE vf vf_load_int8(const void *source) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(source)));
}

INLINE void vf_store_f16(void *target, vf values) {
    _mm256_storeu_si256(target, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void vi_store_int8(int8_t *target, vi values) {
    _mm_storeu_si128((void *)target, _mm512_cvtepi32_epi8((__m512i)values));
}

INLINE vi vi_look_up(const int8_t *table, vi indices) {
    __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (vi)_mm512_shuffle_epi8(entries, (__m512i)indices);
}

INLINE vi multiply_fours(vi sums, vi codes, vi inputs) {
#ifdef INGLE_SIMDE
    sums = (vi)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs);
#else /* around the intrinsic, GCC copies each sum to another register and back */
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
#endif
    return sums;
}

INLINE vi multiply_twos(vi sums, vi codes, vi inputs) {
#ifdef INGLE_SIMDE
    sums += (vi)_mm512_madd_epi16((__m512i)codes, (__m512i)inputs);
#else
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
#endif
    return sums;
}

#include "backend/cpu/kernels/vnni.h"

#include "backend/cpu/kernels/table.h"
#endif
