/* The ops in which a block of threads works on one row. */
#include "backend/cuda/kernels/activations.cuh"
#include "backend/cuda/kernels/places.cuh"

#define ROW_KERNEL(name) KERNEL(ROW_THREADS) name(const __grid_constant__ cuda_row_job job)

/* The block's token, or NULL if the step has fewer. */
DEVICE const cuda_token *own_token(const cuda_step *step) {
    return blockIdx.x < step->tokens.count
               ? step_array<cuda_token>(step, step->tokens.offset) + blockIdx.x
               : nullptr;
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

KERNEL(ROW_THREADS) gate_apart(const __grid_constant__ cuda_gating job) {
    start_in_turn();
    const int row = blockIdx.x, column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    if (column >= job.output.width)
        return;
    const float4 gates = load_four(float_row(job.gates, row), column, job.gates.width);
    const float4 values =
        load_four(job.values + (size_t)row * job.gates.pitch, column, job.gates.width);
    const float results[] = {
        open_gate(job.gate, gates.x, values.x), open_gate(job.gate, gates.y, values.y),
        open_gate(job.gate, gates.z, values.z), open_gate(job.gate, gates.w, values.w)};
    if (job.output.packed)
        *(uint2 *)packed_at(job.output, row * job.row_step, column) = {
            round_pair(results[0] * PACKED_SCALE, results[1] * PACKED_SCALE),
            round_pair(results[2] * PACKED_SCALE, results[3] * PACKED_SCALE)};
    UNROLLED
    for (int i = 0; i < 4; i++)
        if (!job.output.packed && column + i < job.output.width)
            float_row(job.output, row * job.row_step)[column + i] = results[i];
}

ROW_KERNEL(soft_cap) {
    each_column(job, [&](float &value, int) { value = job.scale * tanhf(value / job.scale); });
}

ROW_KERNEL(clear) {
    each_column(job, [](float &value, int) { value = 0; });
}

/* Later kernels may read the turns at once, so none starts until they are written. */
ROW_KERNEL(find_turns) {
    const cuda_token *token = own_token(job.step);
    const cuda_rope &rope = job.rope;
    const cuda_list rotary = job.step->rotary;
    const int32_t *own = step_array<int32_t>(job.step, rotary.offset) + blockIdx.x * TURN_AXES;
    await_earlier();
    for (int pair = threadIdx.x; token && pair < rope.pairs; pair += blockDim.x) {
        const int position = job.axes && rotary.count ? own[job.axes[pair]] : token->position;
        float sine, cosine;
        sincosf(position * rope.frequencies[pair], &sine, &cosine);
        ((float2 *)rope.turns)[blockIdx.x * rope.pairs + pair] = {cosine * rope.scale,
                                                                  sine * rope.scale};
    }
    __threadfence();
    __syncthreads();
    release_next();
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
DEVICE void gather_rows(const cuda_row_job &job, const cuda_list rows) {
    release_next();
    const int row =
        blockIdx.x < rows.count ? step_array<int32_t>(job.step, rows.offset)[blockIdx.x] : -1;
    await_earlier();
    for (int column = blockIdx.y * blockDim.x + threadIdx.x; row >= 0 && column < job.input.width;
         column += gridDim.y * blockDim.x)
        float_row(job.output, blockIdx.x)[column] = float_row(job.input, row)[column];
}

ROW_KERNEL(gather) {
    gather_rows(job, job.step->outputs);
}

/* step.recalled comes right after the outputs' rows. */
ROW_KERNEL(recall) {
    const cuda_list outputs = job.step->outputs;
    gather_rows(job, {outputs.offset + 4 * outputs.count, job.step->tokens.count});
}
