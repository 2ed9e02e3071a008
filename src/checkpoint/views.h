/* Weights that rearrange others as they are read, so that back ends meet one layout. Errors are
 * sticky, as in checkpoint.h. */
#pragma once

#include "checkpoint/checkpoint.h"

/* The rows of `from` that the pattern picks. Its period divides their number. */
const weight *view_pick(checkpoint *source, const weight *from, row_pattern pattern);
/* The same for the `count` floats of a bias or a gain, which may be NULL. With no files they are
 * all alike, and are not copied. */
const float *view_pick_floats(checkpoint *source, const float *from, int32_t count,
                              row_pattern pattern);

/* Matrices of one width, one below the other. Refuses them if their formats differ. */
weight *view_stack(checkpoint *source, const weight *const *parts, int32_t count);

/* A convolution whose stride is its size. With no frames, it has two dimensions. */
typedef struct kernel_shape {
    int32_t outputs, channels, frames, side;
} kernel_shape;

/* Binds and counts it, in PyTorch's layout, in MLX's, or as the flat matrix that follows an unfold.
 * A row of the result is [y][x][channel], summed over the frames. */
const weight *view_convolution(checkpoint *source, const char *module, kernel_shape shape);

/* Transposes each run of `rows` rows. The result is floats, even if `from` is quantized. */
const weight *view_transpose(checkpoint *source, const weight *from, int32_t rows);
