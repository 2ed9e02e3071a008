/* Kernels that work along rows of activations. */

kernel void norm(const device float *gain [[buffer(1)]],
                 const device float *input [[buffer(2)]],
                 device float *output [[buffer(3)]],
                 constant gpu_norm &job [[buffer(8)]],
                 uint3 group [[threadgroup_position_in_grid]],
                 uint3 threads [[threads_per_threadgroup]],
                 uint index [[thread_index_in_threadgroup]],
                 uint simdgroup [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
    threadgroup float shares[8];
    const device float *source = input;
    if (job.same != 0)
        source = output;
    source += row_start(job.input, group.y) + group.x * SLICE;
    device float *target = output + row_start(job.output, group.y) + group.x * SLICE;

    float squares = 0.0f;
    for (uint i = index; i < SLICE; i += threads.x)
        squares = fma(source[i], source[i], squares);
    squares = simd_sum(squares);
    if (lane == 0)
        shares[simdgroup] = squares;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    squares = simd_sum(lane < threads.x / LANES ? shares[lane] : 0.0f);

    float shrink = precise::rsqrt(squares / float(SLICE) + job.epsilon);
    for (uint i = index; i < SLICE; i += threads.x) {
        float value = source[i] * shrink * (job.has_gain != 0 ? gain[i] : 1.0f);
        target[i] = (job.adds != 0 ? target[i] + value : value) * job.scale;
    }
}

kernel void gate(const device float *input [[buffer(1)]],
                 device float *output [[buffer(2)]],
                 constant gpu_gating &job [[buffer(8)]],
                 uint3 at [[thread_position_in_grid]]) {
    if (at.x >= job.width)
        return;
    uint from = row_start(job.input, at.y) + at.x * job.input_step;
    device float *target = output + row_start(job.output, at.y) + at.x;
    *target = let_through(job.gate, job.same != 0 ? output[from] : input[from], *target);
}

kernel void copy(const device gpu_step &step [[buffer(0)]],
                 const device float *input [[buffer(1)]],
                 device float *output [[buffer(2)]],
                 constant gpu_copy &job [[buffer(8)]],
                 uint3 at [[thread_position_in_grid]]) {
    if (at.x >= job.width)
        return;
    uint row = job.gathers != 0 ? step_words(step, step.outputs)[at.y] : at.y;
    output[row_start(job.output, at.y) + at.z * job.output_step + at.x] =
        input[row_start(job.input, row) + at.z * job.input_step + at.x];
}

kernel void permute(const device uint *order [[buffer(1)]],
                    const device float *input [[buffer(2)]],
                    device float *output [[buffer(3)]],
                    constant gpu_columns &job [[buffer(8)]],
                    uint3 at [[thread_position_in_grid]]) {
    if (at.x >= job.width)
        return;
    output[row_start(job.output, at.y) + at.x] = input[row_start(job.input, at.y) + order[at.x]];
}

kernel void add(const device float *scores [[buffer(1)]],
                const device float *input [[buffer(2)]],
                device float *output [[buffer(3)]],
                constant gpu_columns &job [[buffer(8)]],
                uint3 at [[thread_position_in_grid]]) {
    if (at.x >= job.width)
        return;
    float share = job.has_scores != 0 ? sigmoid(scores[row_start(job.scores, at.y)]) : 1.0f;
    output[row_start(job.output, at.y) + at.x] += input[row_start(job.input, at.y) + at.x] * share;
}
