/* The kernels for WebAssembly's 128-bit SIMD, which has no fused multiply-add, no 16-bit floats and
 * no product of bytes. Tiles suit the 16 registers that a browser has for it on x86-64. */
#if defined(__wasm_simd128__)
#define KERNELS cpu_kernels_simd128
#define KERNELS_NAME "simd128"
#define LANES 4
#define PANEL_VECTORS 4
#define TILE_TOKENS 4
#define TILE_SUMS 8
#define DOT_ONE 256
#define QUERY_VECTORS 2
#define QUERY_ROWS 4
#include "backend/cpu/kernels/vector.h"

#include <wasm_simd128.h>

INLINE vf vf_fma(vf a, vf b, vf c) {
    return a * b + c;
}

INLINE vf vf_max(vf a, vf b) {
    return (vf)wasm_f32x4_pmax((v128_t)b, (v128_t)a);
}

INLINE float vf_sum(vf values) {
    vf pairs = values + SHUFFLE(vf, values, values, 1, 0, 3, 2);
    return pairs[0] + pairs[2];
}

INLINE float vf_top(vf values) {
    vf pairs = vf_max(values, SHUFFLE(vf, values, values, 2, 3, 0, 1));
    return MAX(pairs[0], pairs[1]);
}

INLINE bool vi_any(vi mask) {
    return wasm_v128_any_true(mask);
}

/* Moved into a float, an f16 is 2^-112 of itself. Going up twice as far and back again makes
 * infinities of those that were not finite. */
INLINE vf vf_load_f16(const void *source) {
    vf moved = (vf)((vu)wasm_i32x4_load16x4(source) << 13 & 0x8FFFE000u);
    return moved * 0x1p112f * 0x1p112f * 0x1p-112f;
}

INLINE vf vf_load_bf16(const void *source) {
    return (vf)((vu)wasm_u32x4_load16x4(source) << 16);
}

INLINE vf vf_load_int8(const void *source) {
    v128_t halves = wasm_i16x8_extend_low_i8x16(wasm_v128_load32_zero(source));
    return __builtin_convertvector(wasm_i32x4_extend_low_i16x8(halves), vf);
}

INLINE void vf_store_f16(void *target, vf values) {
    const uint16_t halves[] = {float_to_f16(values[0]), float_to_f16(values[1]),
                               float_to_f16(values[2]), float_to_f16(values[3])};
    memcpy(target, halves, sizeof halves);
}

INLINE void vi_store_int8(int8_t *target, vi values) {
    v128_t halves = wasm_i16x8_narrow_i32x4(values, values);
    wasm_v128_store32_lane(target, wasm_i8x16_narrow_i16x8(halves, halves), 0);
}

INLINE vi vi_look_up(const int8_t *table, vi indices) {
    return wasm_i8x16_swizzle(wasm_v128_load(table), indices);
}

INLINE int dot_center(const int bits) {
    return 0;
}

INLINE uint32_t dot_offset(const int8_t *inputs, int32_t count, float scale) {
    return 0;
}

INLINE vi dot_start(const int bits, cpu_span span) {
    return (vi){0};
}

/* Even and odd bytes are multiplied apart, as 16-bit numbers. An input takes the upper half of its
 * number, which saves extending its sign, and so the sums are 256 times too large. Codes of 4 bits
 * stay where they lie in their word if they can, and their inputs are moved down to match.
 *
 * Storing each sum keeps the compilers, the browser's among them, from putting all the additions
 * off to the end and running out of registers. */
INLINE void dot_add(const int bits, vi *sums, const vi *codes, const int vectors,
                    const uint8_t *inputs, const int unit) {
    __attribute__((unused)) static volatile vi stored;
    const int even_shift = bits == 4 && unit % 2 ? 4 : 0;
    const int odd_shift = bits == 4 && unit % 2 == 0 ? 8 : 0;
    v128_t four = wasm_v128_load32_splat(inputs + (size_t)unit * 4);
    v128_t even = wasm_i16x8_shr(wasm_i16x8_shl(four, 8), even_shift);
    v128_t odd = odd_shift ? wasm_i16x8_shr(four, 8) : (v128_t)((vu)four & 0xFF00FF00u);
    UNROLLED
    for (int v = 0; v < vectors; v++) {
        vu even_codes = ((vu)codes[v] & 0x00FF00FFu) << even_shift;
        vu odd_codes = ((vu)codes[v] & 0xFF00FF00u) >> (8 - odd_shift);
        sums[v] += wasm_i32x4_dot_i16x8((v128_t)even_codes, even) +
                   wasm_i32x4_dot_i16x8((v128_t)odd_codes, odd);
        stored = sums[v];
    }
}

INLINE vf dot_finish(const int bits, vi sums, cpu_span span, vf scales, vf totals) {
    return vf_fma(__builtin_convertvector(sums >> 8, vf), scales * span.scale, totals);
}

#include "backend/cpu/kernels/table.h"
#endif
