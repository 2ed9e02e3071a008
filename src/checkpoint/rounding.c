/* Quantizing by rounding to nearest. Codes, scales and biases equal MLX's bit for bit. */
#include "checkpoint/rows.h"

#include "base/memory.h"
#include "checkpoint/small_floats.h"

enum { LANES = 8 };

static void pack_width(const uint8_t *restrict codes, int32_t bits, int32_t count,
                       uint8_t *restrict stream) {
    for (int32_t at = 0; at < count; at += 16, stream += 2 * bits) {
        uint64_t words __attribute__((vector_size(16)));
        memcpy(&words, codes + at, sizeof words);
        words = (words & 0x00FF00FF00FF00FFu) | (words & 0xFF00FF00FF00FF00u) >> (8 - bits);
        words = (words & 0x0000FFFF0000FFFFu) | (words & 0xFFFF0000FFFF0000u) >> (16 - 2 * bits);
        words = (words & 0x00000000FFFFFFFFu) | (words & 0xFFFFFFFF00000000u) >> (32 - 4 * bits);
        memcpy(stream, &(uint64_t){words[0]}, sizeof(uint64_t));
        memcpy(stream + bits, &(uint64_t){words[1]}, sizeof(uint64_t));
    }
}

static void pack_nibbles(const uint8_t *restrict codes, uint8_t *restrict stream) {
    uint16_t pairs[BLOCK / 2];
    memcpy(pairs, codes, sizeof pairs);
    for (size_t i = 0; i < BLOCK / 2; i++)
        stream[i] = (uint8_t)(pairs[i] | pairs[i] >> 4);
}

void format_pack_codes(const uint8_t *codes, int32_t bits, int32_t count, uint8_t *stream) {
    if (bits == 8)
        memcpy(stream, codes, (size_t)count);
    else if (bits == 4)
        for (int32_t at = 0; at < count; at += BLOCK)
            pack_nibbles(codes + at, stream + at / 2);
    else
        pack_width(codes, bits, count, stream);
}

/* MLX's rule: the end of the range that is further from zero is code 0, and the scale is then
 * nudged so that zero has a code too. */
static group_map choose_affine(const float *values, int32_t count, float top_code) {
    float lows[LANES], highs[LANES];
    memcpy(lows, values, sizeof lows);
    memcpy(highs, values, sizeof highs);
    for (const float *next = values + LANES; next < values + count; next += LANES)
        for (int i = 0; i < LANES; i++) {
            lows[i] = MIN(lows[i], next[i]);
            highs[i] = MAX(highs[i], next[i]);
        }
    float low = lows[0], high = highs[0];
    for (int i = 1; i < LANES; i++) {
        low = MIN(low, lows[i]);
        high = MAX(high, highs[i]);
    }
    bool from_low = fabsf(low) > fabsf(high);
    float edge = from_low ? low : high, spacing = MAX((high - low) / top_code, 1e-7f);
    float scale = from_low ? spacing : -spacing, steps = rintf(edge / scale);
    return steps != 0 ? (group_map){edge / steps, edge} : (group_map){scale, 0};
}

static void round_block(const float *values, group_map map, float top_code,
                        uint8_t *restrict codes) {
    float clamped[BLOCK];
    for (int i = 0; i < BLOCK; i++) {
        float code = (values[i] - map.bias) / map.scale;
        code = MIN(code, top_code);
        clamped[i] = MAX(code, 0.0f);
    }
    for (int i = 0; i < BLOCK; i++) /* adding 2^23 rounds to the nearest integer, ties to even */
        codes[i] = (uint8_t)float_to_bits(clamped[i] + 0x1p23f);
}

static void round_affine(weight_format format, const float *values, size_t group, row_draft draft) {
    int32_t bits = format_bits(format);
    float top_code = (float)((1 << bits) - 1);
    group_map map = choose_affine(values, format.group, top_code);
    float_store(format.type, draft.scales, group, map.scale);
    float_store(format.type, draft.biases, group, map.bias);
    for (int32_t at = 0; at < format.group; at += BLOCK) {
        uint8_t codes[BLOCK];
        round_block(values + at, map, top_code, codes);
        format_pack_codes(codes, bits, BLOCK, draft.values + at / 8 * bits);
    }
}

/* The least power of two that is no less than `scale`. */
static uint8_t choose_exponent(float scale) {
    return (uint8_t)MIN((float_to_bits(scale) + 0x7FFFFF) >> 23, 254);
}

static void round_to_floats(weight_format format, const float *values, size_t group,
                            row_draft draft) {
    float largest = 0;
    for (int32_t i = 0; i < format.group; i++)
        largest = MAX(largest, fabsf(values[i]));
    float scale = largest / (format.id == FORMAT_MXFP8 ? 448.0f : 6.0f);
    bool is_power = format.id != FORMAT_NVFP4;
    draft.scales[group] = is_power ? choose_exponent(scale) : float_to_e4m3(scale);
    scale = is_power ? float_from_e8m0(draft.scales[group]) : float_from_e4m3(draft.scales[group]);
    for (int32_t i = 0; i < format.group; i++) {
        float value = scale > 0 ? values[i] / scale : 0;
        if (format.id == FORMAT_MXFP8)
            draft.values[i] = float_to_e4m3(value);
        else if (i % 2)
            draft.values[i / 2] |= (uint8_t)(float_to_e2m1(value) << 4);
        else
            draft.values[i / 2] = float_to_e2m1(value);
    }
}

void rows_round(weight_format format, size_t columns, weight_row floats, row_draft draft) {
    size_t size = (size_t)format.group;
    float values[MAX_GROUP] = {0};
    for (size_t group = 0; group < columns / size; group++) {
        decode_floats((weight_format){format.type}, floats, group * size, size, values);
        if (format_mode(format) == MODE_AFFINE)
            round_affine(format, values, group, draft);
        else
            round_to_floats(format, values, group, draft);
        draft.values += size / 8 * (size_t)format_bits(format);
    }
}
