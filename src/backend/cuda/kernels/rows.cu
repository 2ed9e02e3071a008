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
    float value;
    if (matrix.bits == 16)
        value = __ushort_as_half(code);
    else if (matrix.format > FLOAT_CODES)
        value = __low2float(widen_floats(code, matrix.bits, 0)) * (float)place.scale[0];
    else
        value = (float)place.scale[0] * code_unit(matrix, row) * code + *place.table_bias;
    return value * matrix.factors[2 * row];
}

/* The grid's second dimension shares out the columns. */
ROW_KERNEL(embed) {
    start_in_turn();
    const cuda_token *token = own_token(job.step);
    for (int column = blockIdx.y * blockDim.x + threadIdx.x; token && column < job.output.width;
         column += gridDim.y * blockDim.x)
        float_row(job.output, blockIdx.x)[column] =
            stored_weight(job.table, token->token, column) * job.scale;
}

ROW_KERNEL(pack) {
    release_next();
    prefetch_gain(job.norm, job.input.width);
    await_earlier();
    pack_row<4>(job.input, job.norm, blockIdx.x, job.output, blockIdx.x);
}

/* Some threads normalize a slice. They keep what they read, if it fits. */
template <class Reduce>
DEVICE void normalize_slice(const cuda_row_job &job, int slice, int thread, int threads,
                            Reduce reduce) {
    constexpr int KEPT = 12;
    const float *input = float_row(job.input, blockIdx.x) + slice * job.slice;
    float *output = float_row(job.output, blockIdx.x) + slice * job.slice;
    float weighed[KEPT], before[KEPT], squares = 0;
    UNROLLED
    for (int i = 0, at = thread; i < KEPT; i++, at += threads) {
        const float value = at < job.slice ? input[at] : 0;
        weighed[i] = at < job.slice ? value * job.norm.gain[at] : 0;
        before[i] = at < job.slice && job.adds ? output[at] : 0;
        squares += value * value;
    }
    for (int at = thread + KEPT * threads; at < job.slice; at += threads)
        squares += input[at] * input[at];
    const float scale = rsqrtf(reduce(squares) / job.slice + job.norm.epsilon);
    UNROLLED
    for (int i = 0, at = thread; i < KEPT; i++, at += threads)
        if (at < job.slice)
            output[at] = (before[i] + weighed[i] * scale) * job.scale;
    for (int at = thread + KEPT * threads; at < job.slice; at += threads)
        output[at] =
            ((job.adds ? output[at] : 0) + input[at] * job.norm.gain[at] * scale) * job.scale;
}

/* The block takes a whole row; or else each warp a head, and the grid's second dimension too. */
ROW_KERNEL(normalize) {
    release_next();
    prefetch_gain(job.norm, job.slice);
    await_earlier();
    const int head = blockIdx.y * (ROW_THREADS / 32) + warp_id();
    if (job.slice == job.input.width)
        normalize_slice(job, 0, threadIdx.x, ROW_THREADS,
                        [](float part) { return reduce_block(part, sum_of()); });
    else if (head * job.slice < job.input.width)
        normalize_slice(job, head, lane_id(), 32,
                        [](float part) { return reduce_lanes(part, sum_of()); });
}

/* Changes each column of the output. The grid's second dimension shares them out. */
template <class Change> DEVICE void each_column(const cuda_row_job &job, Change change) {
    start_in_turn();
    for (int column = blockIdx.y * blockDim.x + threadIdx.x; column < job.output.width;
         column += gridDim.y * blockDim.x)
        change(float_row(job.output, blockIdx.x)[column], column);
}

/* The input holds the gates. */
ROW_KERNEL(gate) {
    each_column(job, [&](float &value, int column) {
        value = open_gate(
            job.gate, float_row(job.input, blockIdx.x)[job.input.width > 1 ? column : 0], value);
    });
}

ROW_KERNEL(soft_cap) {
    each_column(job, [&](float &value, int) { value = job.scale * tanhf(value / job.scale); });
}

ROW_KERNEL(clear) {
    each_column(job, [](float &value, int) { value = 0; });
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
