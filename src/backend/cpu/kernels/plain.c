/* The kernels in portable C, for any processor. This file also defines what each primitive does. */
#define KERNELS cpu_kernels_plain
#define KERNELS_NAME "plain"
#define LANES 4
/* A matmul keeps PANEL_VECTORS by TILE_TOKENS sums in registers. */
#define PANEL_VECTORS 4
#define TILE_TOKENS 4
/* Attention keeps QUERY_VECTORS by QUERY_ROWS. */
#define QUERY_VECTORS 2
#define QUERY_ROWS 4
#include "backend/cpu/kernels/vector.h"

/* a * b + c, fused or not. */
INLINE vf vf_fma(vf a, vf b, vf c) {
    return a * b + c;
}

INLINE vf vf_max(vf a, vf b) {
    return vf_select(a > b, a, b);
}

INLINE float vf_sum(vf values) {
    return (values[0] + values[1]) + (values[2] + values[3]);
}

/* The highest lane. */
INLINE float vf_top(vf values) {
    return MAX(MAX(values[0], values[1]), MAX(values[2], values[3]));
}

/* Whether a comparison held in any lane. */
INLINE bool vi_any(vi mask) {
    return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
}

static vf load_halves(float_type type, const void *source) {
    return (vf){float_load(type, source, 0), float_load(type, source, 1),
                float_load(type, source, 2), float_load(type, source, 3)};
}

INLINE vf vf_load_f16(const void *source) {
    return load_halves(FLOAT_F16, source);
}

INLINE vf vf_load_bf16(const void *source) {
    return load_halves(FLOAT_BF16, source);
}

INLINE vf vf_load_int8(const void *source) {
    const int8_t *items = source;
    return (vf){items[0], items[1], items[2], items[3]};
}

INLINE void vf_store_f16(void *target, vf values) {
    for (int lane = 0; lane < LANES; lane++)
        float_store(FLOAT_F16, target, lane, values[lane]);
}

/* Each lane is within -127 to 127. */
INLINE void vi_store_int8(int8_t *target, vi values) {
    for (int lane = 0; lane < LANES; lane++)
        target[lane] = (int8_t)values[lane];
}

/* Replaces each byte, which is below 16, with that entry of the table. */
static vi vi_look_up(const int8_t *table, vi indices) {
    uint8_t bytes[sizeof indices];
    memcpy(bytes, &indices, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (uint8_t)table[bytes[i]];
    return (vi)vu_load(bytes);
}

/* The dot product of a span: dot_start, dot_add for each unit, and dot_finish give, in each lane,
 * totals + scales * span.scale * the sum of (code - dot_center) * input. What the sums hold on the
 * way, and what dot_offset leaves in cpu_span.offset, is the instruction set's own affair. */
INLINE int dot_center(const int bits) {
    return 0;
}

INLINE uint32_t dot_offset(const int8_t *inputs, int32_t count, float scale) {
    return 0;
}

INLINE vi dot_start(const int bits, cpu_span span) {
    return (vi){0};
}

/* A lane of `codes` holds four unsigned ones. They meet one unit of `inputs`, a token's block. */
static void dot_add(const int bits, vi *sums, const vi *codes, const int vectors,
                    const uint8_t *inputs, const int unit) {
    for (int v = 0; v < vectors; v++)
        for (int i = 0; i < 4; i++)
            sums[v] += (codes[v] >> 8 * i & 0xFF) * (int8_t)inputs[unit * 4 + i];
}

INLINE vf dot_finish(const int bits, vi sums, cpu_span span, vf scales, vf totals) {
    return vf_fma(__builtin_convertvector(sums, vf), scales * span.scale, totals);
}

#include "backend/cpu/kernels/table.h"
