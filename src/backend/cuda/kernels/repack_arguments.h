/* What repack.cu takes. It is apart so that other kernels do not depend on the checkpoint's types.
 */
#pragma once

#include "backend/cuda/kernels/arguments.h"
#include "checkpoint/format.h"

/* A weight_format, with what the table of formats says of it. */
typedef struct cuda_format {
    float_type type;
    int32_t bits, group;
    weight_mode mode;
} cuda_format;

static inline cuda_format cuda_format_of(weight_format format) {
    cuda_format known = {format.type, format_bits(format), format.group, format_mode(format)};
    return known;
}

/* Rows of one weight, as the checkpoint has them. */
typedef struct cuda_repack {
    cuda_matrix target;
    const uint8_t *rows; /* each is a float bias, then scales, any biases, and values */
    cuda_format format;
    int32_t row_bytes;
    int32_t count;
    int32_t columns;
    int32_t first_row;   /* in the weight */
    int32_t member_rows; /* of the weight, for each member of the target */
    int32_t target_row;  /* of the first of those, within the member */
    int32_t row_step;
} cuda_repack;

/* Rows of a table that came with the step. */
typedef struct cuda_lookup {
    const cuda_step *step;
    cuda_format format;
    int32_t row_bytes;
    cuda_rows output;
    float scale;
} cuda_lookup;
