/* The three floating-point types of checkpoints. Narrowing rounds to nearest, ties to even. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef enum float_type { FLOAT_F32, FLOAT_F16, FLOAT_BF16 } float_type;

static inline size_t float_bytes(float_type type) {
    return type == FLOAT_F32 ? 4 : 2;
}

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t float_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_from_bf16(uint16_t half) {
    return float_from_bits((uint32_t)half << 16);
}

static inline uint16_t float_to_bf16(float value) {
    uint32_t bits = float_to_bits(value);
    if ((bits & 0x7FFFFFFF) > 0x7F800000)
        return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

/* Free of branches, so that loops over it vectorize. */
static inline float float_from_f16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16;
    int32_t magnitude = half & 0x7FFF;
    uint32_t is_tiny = -(uint32_t)(magnitude < 0x400), is_huge = -(uint32_t)(magnitude >= 0x7C00);
    uint32_t tiny = float_to_bits((float)magnitude * 0x1p-24f);
    uint32_t normal = (uint32_t)(magnitude + ((127 - 15) << 10)) << 13 | (is_huge & 0x7F800000);
    return float_from_bits(sign | (is_tiny & tiny) | (~is_tiny & normal));
}

static inline uint16_t float_to_f16(float value) {
    uint32_t bits = float_to_bits(value), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7FFFFFFF;
    if (magnitude >= (127 + 16) << 23)
        return (uint16_t)(sign | (magnitude > 0x7F800000 ? 0x7E00 : 0x7C00));
    if (magnitude < (127 - 14) << 23) /* adding 0.5 rounds to a multiple of 2^-24 */
        return (uint16_t)(sign | (float_to_bits(float_from_bits(magnitude) + 0.5f) & 0x7FF));
    magnitude += 0xFFF + (magnitude >> 13 & 1);
    return (uint16_t)(sign | ((magnitude >> 13) - ((127 - 15) << 10)));
}

/* Item `index` of an array that need not be aligned. */
static inline float float_load(float_type type, const void *array, size_t index) {
    const char *item = (const char *)array + index * float_bytes(type);
    if (type == FLOAT_F32) {
        float value;
        memcpy(&value, item, sizeof value);
        return value;
    }
    uint16_t half;
    memcpy(&half, item, sizeof half);
    return type == FLOAT_F16 ? float_from_f16(half) : float_from_bf16(half);
}

static inline void float_store(float_type type, void *array, size_t index, float value) {
    char *item = (char *)array + index * float_bytes(type);
    if (type == FLOAT_F32) {
        memcpy(item, &value, sizeof value);
        return;
    }
    uint16_t half = type == FLOAT_F16 ? float_to_f16(value) : float_to_bf16(value);
    memcpy(item, &half, sizeof half);
}
