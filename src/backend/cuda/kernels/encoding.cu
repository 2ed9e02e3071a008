/* The ops of encoders, and the one that brings their results into a language model. */
#include "backend/cuda/kernels/activations.cuh"
#include "backend/cuda/kernels/encoding_arguments.h"

#define ENCODING_KERNEL(name) KERNEL(ROW_THREADS) name(const __grid_constant__ cuda_encoding job)

template <class Visit> DEVICE void for_own_columns(int width, Visit visit) {
    for (int column = blockIdx.y * ROW_THREADS + threadIdx.x; column < width;
         column += gridDim.y * ROW_THREADS)
        visit(column);
}

ENCODING_KERNEL(supply) {
    start_in_turn();
    const int row = step_array<int32_t>(job.step, job.step->supplied.offset)[blockIdx.x];
    const float *input = float_row(job.input, row);
    float *output = float_row(job.output, row);
    for_own_columns(job.output.width, [&](int column) {
        output[column] = (job.adds ? output[column] : 0) + input[column];
    });
}

/* The mean is taken off before squaring, as it may be far larger than the deviation. A thread reads
 * only the columns that it writes. */
ENCODING_KERNEL(layer_norm) {
    start_in_turn();
    const int width = job.input.width;
    const float *input = float_row(job.input, blockIdx.x);
    float *output = float_row(job.output, blockIdx.x);
    float sum = 0, squares = 0;
    for_own_columns(width, [&](int column) { sum += input[column]; });
    const float mean = reduce_block(sum, sum_of()) / width;
    for_own_columns(
        width, [&](int column) { squares += (input[column] - mean) * (input[column] - mean); });
    const float scale = rsqrtf(reduce_block(squares, sum_of()) / width + job.epsilon);
    for_own_columns(width, [&](int column) {
        output[column] = (input[column] - mean) * scale * job.gain[column] + job.bias[column];
    });
}

DEVICE float activated(const cuda_encoding &job, int column, float x) {
    const gpu_activation &how = job.activation;
    if (how.form == GPU_BY_SIGMOID)
        return x * sigmoid(x * (how.sharpness + how.cubic * x * x));
    if (how.form == GPU_BY_ERF)
        return x * 0.5f * (1 + erff(x * 0.70710678f));
    if (how.form == GPU_BY_CLAMP)
        return x < how.low ? how.low : x > how.high ? how.high : x;
    return x * job.gain[column] + job.bias[column];
}

/* As it may work in place, a thread's loads are in flight together only if they come first. */
ENCODING_KERNEL(activate) {
    constexpr int BATCH = 4;
    start_in_turn();
    const int width = job.input.width, step = gridDim.y * ROW_THREADS;
    const float *input = float_row(job.input, blockIdx.x);
    float *output = float_row(job.output, blockIdx.x);
    for (int first = blockIdx.y * ROW_THREADS + threadIdx.x; first < width; first += BATCH * step) {
        float values[BATCH];
        UNROLLED
        for (int i = 0; i < BATCH; i++)
            values[i] = first + i * step < width ? input[first + i * step] : 0;
        UNROLLED
        for (int i = 0; i < BATCH; i++)
            if (first + i * step < width)
                output[first + i * step] = activated(job, first + i * step, values[i]);
    }
}

ENCODING_KERNEL(merge_rows) {
    start_in_turn();
    const cuda_list outputs = job.step->outputs;
    if (blockIdx.x >= outputs.count)
        return;
    const int first = step_array<int32_t>(job.step, outputs.offset)[blockIdx.x];
    float *output = float_row(job.output, blockIdx.x);
    for_own_columns(job.input.width, [&](int column) {
        float sum = 0;
        for (int i = 0; i < job.merged; i++) {
            const float value = float_row(job.input, first + i)[column];
            sum += value;
            if (!job.averages)
                output[i * job.input.width + column] = value;
        }
        if (job.averages)
            output[column] = sum / job.merged;
    });
}
