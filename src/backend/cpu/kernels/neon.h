/* The primitives of Arm's NEON with its dot product, which i8mm builds on. */
#pragma once

#define LANES 4
#define PANEL_VECTORS 4
#define TILE_TOKENS 8
#define TILE_SUMS 16
#define DOT_TAKES_SIGNED 1
#define QUERY_VECTORS 4
#define QUERY_ROWS 6
#include "backend/cpu/kernels/vector.h"

#include <arm_neon.h>

INLINE vf vf_fma(vf a, vf b, vf c) {
    return vfmaq_f32(c, a, b);
}

INLINE vf vf_max(vf a, vf b) {
    return vmaxq_f32(a, b);
}

INLINE float vf_sum(vf values) {
    return vaddvq_f32(values);
}

INLINE float vf_top(vf values) {
    return vmaxvq_f32(values);
}

INLINE bool vi_any(vi mask) {
    return vmaxvq_u32((uint32x4_t)mask) != 0;
}

INLINE vf vf_load_f16(const void *source) {
    return vcvt_f32_f16((float16x4_t)vld1_u8(source));
}

INLINE vf vf_load_bf16(const void *source) {
    return (vf)vshll_n_u16((uint16x4_t)vld1_u8(source), 16);
}

/* Each byte goes to the top of a lane, which is then converted as a fixed-point number. */
INLINE vf vf_load_int8(const void *source) {
    const uint8x16_t places = {16, 16, 16, 0, 16, 16, 16, 1, 16, 16, 16, 2, 16, 16, 16, 3};
    int8x16_t tops = vqtbl1q_s8((int8x16_t)vi_broadcast(source), places);
    return vcvtq_n_f32_s32((int32x4_t)tops, 24);
}

INLINE void vf_store_f16(void *target, vf values) {
    vst1_u8(target, (uint8x8_t)vcvt_f16_f32(values));
}

INLINE void vi_store_int8(int8_t *target, vi values) {
    int16x4_t halves = vmovn_s32(values);
    int8x8_t bytes = vmovn_s16(vcombine_s16(halves, halves));
    memcpy(target, &bytes, LANES);
}

INLINE vi vi_look_up(const int8_t *table, vi indices) {
    return (vi)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
}

/* Both sides of a product are signed, so 8-bit codes are centred. */
INLINE int dot_center(const int bits) {
    return bits == 8 ? 128 : 0;
}

INLINE vi signed_codes(const int bits, vi codes) {
    return bits == 8 ? (vi)((vu)codes ^ 0x80808080u) : codes;
}

INLINE uint32_t dot_offset(const int8_t *inputs, int32_t count, float scale) {
    return 0;
}

INLINE vi dot_start(const int bits, cpu_span span) {
    return (vi){0};
}

/* Around the intrinsics, GCC copies sums from register to register. */
#define ADD_PRODUCTS(instruction, sums, left, right) \
    __asm__(instruction : "+w"(sums) : "w"(left), "w"(right))

/* One load serves four units. */
INLINE void dot_add(const int bits, vi *sums, const vi *codes, const int vectors,
                    const uint8_t *inputs, const int unit) {
    vu units = vu_load(inputs + (size_t)(unit / 4) * 16);
    UNROLLED
    for (int v = 0; v < vectors; v++) {
        vi left = signed_codes(bits, codes[v]);
        if (unit % 4 == 0)
            ADD_PRODUCTS("sdot %0.4s, %1.16b, %2.4b[0]", sums[v], left, units);
        else if (unit % 4 == 1)
            ADD_PRODUCTS("sdot %0.4s, %1.16b, %2.4b[1]", sums[v], left, units);
        else if (unit % 4 == 2)
            ADD_PRODUCTS("sdot %0.4s, %1.16b, %2.4b[2]", sums[v], left, units);
        else
            ADD_PRODUCTS("sdot %0.4s, %1.16b, %2.4b[3]", sums[v], left, units);
    }
}

INLINE vf dot_finish(const int bits, vi sums, cpu_span span, vf scales, vf totals) {
    return vf_fma(vcvtq_f32_s32(sums), scales * span.scale, totals);
}
