/* What the host hands to the kernels of nearby.cu. */
#pragma once

#include "backend/cuda/kernels/arguments.h"

/* A block for each row. See op_nearby, whose rows are no more than a warp has lanes. */
typedef struct cuda_nearby {
    const cuda_step *step;
    cuda_rows input, output;
    const float *terms;
    int32_t rows, head_size;
    float soft_cap;
} cuda_nearby;
