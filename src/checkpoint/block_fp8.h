/* Rounding to E4M3 in square blocks, each with an f32 scale. All the blocks in a row get the same
 * one: E4M3 has the range for that, and tensor cores then need not stop between blocks. */
#pragma once

#include "checkpoint/checkpoint.h"

/* The side of a model's blocks: 128, or 64 or 32 if its widths need that. */
int32_t block_fp8_side(const checkpoint *source);

/* As in transformers, a matrix that is not whole blocks stays floats. */
bool block_fp8_fits(tensor_shape shape, int32_t side);

static inline weight_format block_fp8_format(int32_t side) {
    return (weight_format){FLOAT_F32, FORMAT_FP8, side};
}

/* `floats`, rounded as they are read. Errors are sticky, as in checkpoint.h. */
const weight *block_fp8_round(checkpoint *source, const weight *floats, int32_t side);
