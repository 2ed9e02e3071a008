/* The kernels for AVX2 with AVX-VNNI: Intel's laptops and desktops since Alder Lake. */
#if defined(__x86_64__)
#define KERNELS cpu_kernels_avx_vnni
#define KERNELS_NAME "avx-vnni"
#define PANEL_VECTORS 2
#define TILE_TOKENS 5
#include "backend/cpu/kernels/x86_256.h"

INLINE vi multiply_fours(vi sums, vi codes, vi inputs) {
#ifdef INGLE_SIMDE
    sums = (vi)_mm256_dpbusd_epi32((__m256i)sums, (__m256i)codes, (__m256i)inputs);
#else /* the intrinsic needs GCC 11 or clang 12 */
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(inputs));
#endif
    return sums;
}

INLINE vi multiply_twos(vi sums, vi codes, vi inputs) {
#ifdef INGLE_SIMDE
    sums += (vi)_mm256_madd_epi16((__m256i)codes, (__m256i)inputs);
#else
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(inputs));
#endif
    return sums;
}

#include "backend/cpu/kernels/vnni.h"

#include "backend/cpu/kernels/table.h"
#endif
