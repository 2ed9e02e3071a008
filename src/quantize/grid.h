/* The values that a group of weights can take, and the search for the best such grid. */
#pragma once

#include "checkpoint/small_floats.h"
#include "checkpoint/weight.h"

/* Its scale and bias are exact in the type that stores them. */
typedef struct grid {
    float scale, bias;
    float inverse;      /* of the scale, or 0 */
    uint8_t scale_code; /* in the float modes */
} grid;

/* The grid with the least sum of importance * error^2, over one group. */
grid grid_choose(weight_format format, const float *values, const float *importance);

/* Writes a row in MLX's form. `room` has space for its values, scales and biases. */
weight_row grid_write_row(weight_format format, const grid *grids, const uint8_t *codes,
                          size_t columns, uint8_t *room);

static inline uint8_t grid_code(weight_format format, const grid *points, float value) {
    float steps = (value - points->bias) * points->inverse;
    if (format_mode(format) != MODE_AFFINE)
        return format.id == FORMAT_MXFP8 ? float_to_e4m3(steps) : float_to_e2m1(steps);
    float top = (float)((1 << format_bits(format)) - 1);
    return (uint8_t)(int32_t)(steps > 0 ? (steps < top ? steps : top) + 0.5f : 0);
}

static inline float grid_value(weight_format format, const grid *points, uint8_t code) {
    if (format_mode(format) == MODE_AFFINE)
        return points->scale * (float)code + points->bias;
    return points->scale *
           (format.id == FORMAT_MXFP8 ? float_from_e4m3(code) : float_from_e2m1(code));
}
