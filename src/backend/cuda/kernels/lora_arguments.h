/* What the host hands to the kernels of lora.cu and columns.cu. */
#pragma once

#include "backend/cuda/kernels/arguments.h"

/* PERMUTE and ADD: a block for each row (x) and some of its columns (y). */
typedef struct cuda_columns {
    cuda_rows input, output;
    cuda_rows scores; /* of no width if there are none */
    const int32_t *order;
} cuda_columns;

/* With few rows a block takes one row, and in `shrink` one rank at a time. With many it takes
 * LORA_TILE of each. */
enum { LORA_THREADS = 256, LORA_TILE = 8 };

/* A block for each tile of rows (x), and for each piece, `shares` of its ranks or outputs (y). */
typedef struct cuda_lora {
    const cuda_step *step;
    const uint32_t *factors; /* as backend/gpu/forms.h has them */
    cuda_rows input, output; /* the input has no width if rows are looked up */
    float *inner;            /* [row][piece][max_rank] */
    bool of_outputs;         /* the rows are the step's outputs, not its tokens */
    int32_t rows;            /* the most; the step may have fewer */
    int32_t pieces, max_rank, shares;
} cuda_lora;
