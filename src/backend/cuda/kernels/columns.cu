/* PERMUTE and ADD. */
#include "backend/cuda/kernels/activations.cuh"
#include "backend/cuda/kernels/lora_arguments.h"

KERNEL(ROW_THREADS) permute(const __grid_constant__ cuda_columns job) {
    start_in_turn();
    for (int column = blockIdx.y * blockDim.x + threadIdx.x; column < job.output.width;
         column += gridDim.y * blockDim.x)
        float_row(job.output, blockIdx.x)[column] =
            float_row(job.input, blockIdx.x)[job.order[column]];
}

KERNEL(ROW_THREADS) add(const __grid_constant__ cuda_columns job) {
    start_in_turn();
    const float share = job.scores.width ? sigmoid(*float_row(job.scores, blockIdx.x)) : 1;
    for (int column = blockIdx.y * blockDim.x + threadIdx.x; column < job.output.width;
         column += gridDim.y * blockDim.x)
        float_row(job.output, blockIdx.x)[column] +=
            float_row(job.input, blockIdx.x)[column] * share;
}
