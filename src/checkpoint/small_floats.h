/* The floats of 4 and 8 bits that mxfp4, mxfp8 and nvfp4 are made of. None is infinite or NaN
 * but the scale 255. Narrowing rounds to nearest, ties to even, and stops at the largest value. */
#pragma once

#include "base/floats.h"

#include <math.h>

/* The bits of a code are those of an f16 with a smaller exponent. */
static inline float float_from_e2m1(uint8_t code) {
    return float_from_f16((uint16_t)((code & 8) << 12 | (code & 7) << 9)) * 0x1p14f;
}

static inline float float_from_e4m3(uint8_t code) {
    return float_from_f16((uint16_t)((code & 0x80) << 8 | (code & 0x7F) << 7)) * 0x1p8f;
}

/* 2^(code - 127) */
static inline float float_from_e8m0(uint8_t code) {
    return float_from_bits(code ? (uint32_t)code << 23 : 1u << 22);
}

/* The code of a magnitude, in a type with `digits` bits after the point whose least normal value
 * is 2^least. */
static inline uint8_t float_narrow(float magnitude, float largest, int least, int digits) {
    magnitude = magnitude < largest ? magnitude : largest;
    int exponent = (int)(float_to_bits(magnitude) >> 23) - 127;
    exponent = exponent > least ? exponent : least;
    float steps = magnitude * float_from_bits((uint32_t)(127 + digits - exponent) << 23);
    return (uint8_t)(((exponent - least) << digits) + (int)rintf(steps));
}

/* As in MLX, -0 loses its sign here, though not in E4M3. */
static inline uint8_t float_to_e2m1(float value) {
    return (uint8_t)((value < 0 ? 8 : 0) | float_narrow(fabsf(value), 6, 0, 1));
}

static inline uint8_t float_to_e4m3(float value) {
    return (uint8_t)((signbit(value) ? 0x80 : 0) | float_narrow(fabsf(value), 448, -6, 3));
}
