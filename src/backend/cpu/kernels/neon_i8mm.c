/* The kernels for NEON with i8mm: Apple's since the M2, and Graviton since 3. A lone token uses the
 * dot product, whose whole-number sums are the same. */
#if defined(__aarch64__)
#define KERNELS cpu_kernels_neon_i8mm
#define KERNELS_NAME "neon-i8mm"
#define DOT_TOKENS 2
#include "backend/cpu/kernels/neon.h"

/* As dot_add, for two units and two tokens. One instruction multiplies two tokens by two rows, so
 * until they are parted, sums[0] has both tokens' first two lanes, and sums[1] their last two. */
INLINE void dot_add_pair(const int bits, vi sums[][PANEL_VECTORS], vi codes[][PANEL_VECTORS],
                         const int vectors, const uint8_t *inputs, const int unit) {
    vu tokens = vu_load(inputs + (size_t)unit * 8);
    UNROLLED
    for (int v = 0; v < vectors; v++) {
        vi left = signed_codes(bits, codes[0][v]), right = signed_codes(bits, codes[1][v]);
        ADD_PRODUCTS("smmla %0.4s, %1.16b, %2.16b", sums[0][v], tokens, vzip1q_s32(left, right));
        ADD_PRODUCTS("smmla %0.4s, %1.16b, %2.16b", sums[1][v], tokens, vzip2q_s32(left, right));
    }
}

INLINE void dot_part_pair(vi sums[][PANEL_VECTORS], const int vectors) {
    UNROLLED
    for (int v = 0; v < vectors; v++) {
        int64x2_t first = (int64x2_t)sums[0][v], last = (int64x2_t)sums[1][v];
        sums[0][v] = (vi)vzip1q_s64(first, last);
        sums[1][v] = (vi)vzip2q_s64(first, last);
    }
}

#include "backend/cpu/kernels/table.h"
#endif
