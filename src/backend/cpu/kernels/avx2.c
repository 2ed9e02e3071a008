/* The kernels for AVX2 with FMA and F16C. */
#if defined(__x86_64__)
#define KERNELS cpu_kernels_avx2
#define KERNELS_NAME "avx2"
#define PANEL_VECTORS 2
#define TILE_TOKENS 5
#define DOT_SUMS_HALVES 1
#include "backend/cpu/kernels/x86_256.h"

#include "backend/cpu/kernels/avx2_inputs.h"

/* Up to 5 bits, a span's products are summed in 16-bit halves and widened once. At 4 and 5 bits
 * only the centred sum fits, so each half starts at -centre times its inputs and wraps on the way.
 * At 8 bits even one pair overflows unless it is centred. */
INLINE int dot_center(const int bits) {
    return bits == 4 || bits == 5 || bits == 8 ? 1 << (bits - 1) : 0;
}

/* -8 times the sum of the inputs that each half meets. */
INLINE uint32_t dot_offset(const int8_t *inputs, int32_t count, float scale) {
    __m128i sums = _mm_setzero_si128();
    for (int32_t i = 0; i < count; i += 16) {
        __m128i next = _mm_loadu_si128((const void *)(inputs + i));
        sums = _mm_sub_epi16(sums, _mm_maddubs_epi16(_mm_set1_epi8(8), next));
    }
    sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 8));
    return (uint32_t)_mm_cvtsi128_si32(_mm_add_epi16(sums, _mm_srli_si128(sums, 4)));
}

INLINE vi dot_start(const int bits, cpu_span span) {
    __m256i offsets = (__m256i)vi_broadcast(&span.offset);
    return bits == 4 ? (vi)offsets : bits == 5 ? (vi)_mm256_add_epi16(offsets, offsets) : (vi){0};
}

INLINE vi widen(__m256i halves) {
    return (vi)_mm256_madd_epi16(halves, _mm256_set1_epi16(1));
}

INLINE __m256i multiply_pairs(const int bits, __m256i codes, __m256i inputs) {
    if (bits < 8)
        return _mm256_maddubs_epi16(codes, inputs);
    __m256i centred = _mm256_xor_si256(codes, _mm256_set1_epi8(-128));
    return _mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8(inputs, centred));
}

/* Both products and then both additions share out Zen's four pipes best. The empty statements hold
 * that order, and keep compilers from regrouping the additions and running out of registers. */
INLINE void dot_add(const int bits, vi *sums, const vi *codes, const int vectors,
                    const uint8_t *inputs, const int unit) {
    __m256i four = (__m256i)vi_broadcast(inputs + (size_t)unit * 4);
    __m256i pairs[2] = {multiply_pairs(bits, (__m256i)codes[0], four),
                        multiply_pairs(bits, (__m256i)codes[1], four)};
    __asm__("" : "+x"(pairs[0]), "+x"(pairs[1]));
    UNROLLED
    for (int v = 0; v < 2; v++)
        sums[v] = bits <= 5 ? (vi)_mm256_add_epi16((__m256i)sums[v], pairs[v])
                            : sums[v] + widen(pairs[v]);
    __asm__ volatile("" : "+x"(sums[0]), "+x"(sums[1]));
}

INLINE void dot_add_shorts(vi *sums, const vi *codes, vi two) {
    __m256i pairs[2] = {_mm256_madd_epi16((__m256i)codes[0], (__m256i)two),
                        _mm256_madd_epi16((__m256i)codes[1], (__m256i)two)};
    __asm__("" : "+x"(pairs[0]), "+x"(pairs[1]));
    sums[0] += (vi)pairs[0];
    sums[1] += (vi)pairs[1];
    __asm__ volatile("" : "+x"(sums[0]), "+x"(sums[1]));
}

INLINE vf dot_finish(const int bits, vi sums, cpu_span span, vf scales, vf totals) {
    vf whole = __builtin_convertvector(bits <= 5 ? widen((__m256i)sums) : sums, vf);
    return vf_fma(whole, scales * span.scale, totals);
}

#include "backend/cpu/kernels/table.h"
#endif
