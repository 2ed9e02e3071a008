/* The kernels for AVX2 with AVX-VNNI: Intel's laptops and desktops since Alder Lake. */
#if defined(__x86_64__)
#define KERNELS cpu_kernels_avx_vnni
#define KERNELS_NAME "avx-vnni"
#define PANEL_VECTORS 2
#define TILE_TOKENS 5
#include "backend/cpu/kernels/x86_256.h"

#include "backend/cpu/kernels/vnni.h"

INLINE vi dot_add(const int bits, vi sums, vi codes, vi inputs) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(inputs));
    return sums;
}

#include "backend/cpu/kernels/table.h"
#endif
