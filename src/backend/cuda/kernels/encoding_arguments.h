/* What the host hands to the kernels of encoding.cu. */
#pragma once

#include "backend/cuda/kernels/arguments.h"

/* A block for each row (x) and, but for LAYER_NORM, some of its columns (y). SUPPLY has only the
 * rows that the step lists. Each kernel reads the fields that its op has. */
typedef struct cuda_encoding {
    const cuda_step *step;
    cuda_rows input, output;
    const float *gain, *bias;
    float epsilon;
    gpu_activation activation;
    int32_t merged; /* rows */
    bool averages, adds;
} cuda_encoding;
