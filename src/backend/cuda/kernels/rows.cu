/* The ops in which a block of threads works on one row, and fetching the step. */
#include "backend/cuda/kernels/activations.cuh"
#include "backend/cuda/kernels/tiles.cuh"

#define ROW_KERNEL(name) KERNEL(ROW_THREADS) name(const __grid_constant__ cuda_row_job job)

/* Copies the step from pinned memory. A kernel starts sooner after this than after a transfer. */
KERNEL(ROW_THREADS) fetch_step(const cuda_fetch job) {
    const int first = blockIdx.x * blockDim.x + threadIdx.x, bytes = job.pinned->bytes;
    const uint4 *source = (const uint4 *)job.pinned;
    ((uint4 *)job.step)[first] = source[first]; /* without waiting to learn the size */
    for (int at = first + gridDim.x * blockDim.x; at * 16 < bytes; at += gridDim.x * blockDim.x)
        ((uint4 *)job.step)[at] = source[at];
}

/* The block's token, or NULL if the step has fewer. */
DEVICE const cuda_token *own_token(const cuda_step *step) {
    return blockIdx.x < step->tokens.count
               ? step_array<cuda_token>(step, step->tokens.offset) + blockIdx.x
               : nullptr;
}

DEVICE float stored_weight(const cuda_matrix &matrix, int row, int column) {
    const weight_place place(matrix, row, column);
    const int low = low_plane(matrix.bits), high = matrix.bits - low;
    uint32_t code = *place.word(0, low) >> place.shift(low) & ((1 << low) - 1);
    if (high)
        code |= (*place.word(low, high) >> place.shift(high) & ((1 << high) - 1)) << low;
    float value = matrix.bits == 16 ? (float)__ushort_as_half(code)
                                    : (float)place.scale[0] * code_unit(matrix.bits, row) * code +
                                          *place.table_bias;
    return value * matrix.factors[2 * row];
}

/* The grid's second dimension shares out the columns. */
ROW_KERNEL(embed) {
    start_in_turn();
    const cuda_token *token = own_token(job.step);
    for (int column = blockIdx.y * blockDim.x + threadIdx.x; token && column < job.output.width;
         column += gridDim.y * blockDim.x)
        float_row(job.output, blockIdx.x)[column] = stored_weight(job.table, token->token, column);
}

ROW_KERNEL(pack) {
    release_next();
    prefetch_gain(job.norm, job.input.width);
    await_earlier();
    pack_row<4>(job.input, job.norm, blockIdx.x, job.output);
}

/* Copies a row if there is no norm. */
ROW_KERNEL(normalize) {
    start_in_turn();
    for (int first = 0; first < job.input.width; first += job.slice) {
        const float *input = float_row(job.input, blockIdx.x) + first;
        float *output = float_row(job.output, blockIdx.x) + first, squares = 0;
        for (int i = threadIdx.x; i < job.slice; i += blockDim.x)
            squares += input[i] * input[i];
        const float scale = rsqrtf(reduce_block(squares, sum_of()) / job.slice + job.norm.epsilon);
        for (int i = threadIdx.x; i < job.slice; i += blockDim.x)
            output[i] = job.norm.gain ? input[i] * scale * job.norm.gain[i] : input[i];
    }
}

ROW_KERNEL(find_turns) {
    release_next();
    const cuda_token *token = own_token(job.step);
    const cuda_rope &rope = job.rope;
    await_earlier();
    for (int pair = threadIdx.x; token && pair < rope.pairs; pair += blockDim.x) {
        float sine, cosine;
        sincosf(token->position * rope.frequencies[pair], &sine, &cosine);
        ((float2 *)rope.turns)[blockIdx.x * rope.pairs + pair] = {cosine * rope.scale,
                                                                  sine * rope.scale};
    }
}

ROW_KERNEL(rotate) {
    start_in_turn();
    const int pairs = job.rope.pairs;
    for (int at = threadIdx.x; at < job.input.width / job.slice * pairs; at += blockDim.x) {
        float *values = float_row(job.input, blockIdx.x) + at / pairs * job.slice + at % pairs;
        const float2 turn = ((const float2 *)job.rope.turns)[blockIdx.x * pairs + at % pairs];
        const float first = values[0], second = values[pairs];
        values[0] = first * turn.x - second * turn.y;
        values[pairs] = second * turn.x + first * turn.y;
    }
}

/* The grid's second dimension shares out the columns. */
ROW_KERNEL(gather) {
    release_next();
    const cuda_list outputs = job.step->outputs;
    const int row =
        blockIdx.x < outputs.count ? step_array<int32_t>(job.step, outputs.offset)[blockIdx.x] : -1;
    await_earlier();
    for (int column = blockIdx.y * blockDim.x + threadIdx.x; row >= 0 && column < job.input.width;
         column += gridDim.y * blockDim.x)
        float_row(job.output, blockIdx.x)[column] = float_row(job.input, row)[column];
}
