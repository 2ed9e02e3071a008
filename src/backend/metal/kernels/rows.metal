/* Kernels that work along rows of activations. */

kernel void norm(const device gpu_step &step [[buffer(0)]],
                 const device float *gain [[buffer(1)]],
                 const device float *input [[buffer(2)]],
                 device float *output [[buffer(3)]],
                 constant gpu_norm &job [[buffer(8)]],
                 uint3 group [[threadgroup_position_in_grid]],
                 uint3 threads [[threads_per_threadgroup]],
                 uint index [[thread_index_in_threadgroup]],
                 uint simdgroup [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
    threadgroup float shares[8];
    uint row = in_whole(step, group.y);
    const device float *source = input;
    if (job.same != 0)
        source = output;
    source += row_start(job.input, row) + group.x * SLICE;
    device float *target = output + row_start(job.output, row) + group.x * SLICE;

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

kernel void gate(const device gpu_step &step [[buffer(0)]],
                 const device float *input [[buffer(1)]],
                 device float *output [[buffer(2)]],
                 constant gpu_gating &job [[buffer(8)]],
                 uint3 at [[thread_position_in_grid]]) {
    if (at.x >= job.width)
        return;
    uint row = in_whole(step, at.y);
    uint from = row_start(job.input, row) + at.x * job.input_step;
    device float *target = output + row_start(job.output, row) + at.x;
    *target = let_through(job.gate, job.same != 0 ? output[from] : input[from], *target);
}

kernel void copy(const device gpu_step &step [[buffer(0)]],
                 const device float *input [[buffer(1)]],
                 device float *output [[buffer(2)]],
                 constant gpu_copy &job [[buffer(8)]],
                 uint3 at [[thread_position_in_grid]]) {
    if (at.x >= job.width)
        return;
    uint row = in_whole(step, at.y);
    uint list = step.outputs + (job.gathers == 2 ? step.rows[1] : 0);
    uint from = job.gathers != 0 ? step_words(step, list)[row] : row;
    const device float *source = input + row_start(job.input, from) + at.z * job.input_step + at.x;
    float value = *source;
    for (uint i = 1; i < job.averaged; i++)
        value += source[i * job.input.stride];
    output[row_start(job.output, row) + at.z * job.output_step + at.x] =
        job.averaged > 1 ? value / float(job.averaged) : value;
}

kernel void permute(const device gpu_step &step [[buffer(0)]],
                    const device uint *order [[buffer(1)]],
                    const device float *input [[buffer(2)]],
                    device float *output [[buffer(3)]],
                    constant gpu_columns &job [[buffer(8)]],
                    uint3 at [[thread_position_in_grid]]) {
    if (at.x >= job.width)
        return;
    uint row = in_whole(step, at.y);
    output[row_start(job.output, row) + at.x] = input[row_start(job.input, row) + order[at.x]];
}

kernel void add(const device gpu_step &step [[buffer(0)]],
                const device float *scores [[buffer(1)]],
                const device float *input [[buffer(2)]],
                device float *output [[buffer(3)]],
                constant gpu_columns &job [[buffer(8)]],
                uint3 at [[thread_position_in_grid]]) {
    if (at.x >= job.width)
        return;
    uint row = in_whole(step, at.y);
    float share = job.has_scores != 0 ? sigmoid(scores[row_start(job.scores, row)]) : 1.0f;
    output[row_start(job.output, row) + at.x] += input[row_start(job.input, row) + at.x] * share;
}

kernel void supply(const device gpu_step &step [[buffer(0)]],
                   const device float *input [[buffer(1)]],
                   device float *output [[buffer(2)]],
                   constant gpu_supply &job [[buffer(8)]],
                   uint3 at [[thread_position_in_grid]]) {
    if (at.x >= job.width)
        return;
    uint row = step_words(step, step.supplied)[at.y];
    device float *target = output + row_start(job.output, row) + at.x;
    *target = (job.adds != 0 ? *target : 0.0f) + input[row_start(job.input, row) + at.x];
}

/* Over a threadgroup. `parts` has a float for each of its simdgroups. */
inline float sum_of_group(float own, threadgroup float *parts, uint simdgroups, uint simdgroup,
                          uint lane) {
    float part = simd_sum(own);
    if (lane == 0)
        parts[simdgroup] = part;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    return simd_sum(lane < simdgroups ? parts[lane] : 0.0f);
}

/* The mean is taken off before squaring, as it may be far larger than the deviation. */
kernel void layer_norm(const device gpu_step &step [[buffer(0)]],
                       const device float *gain [[buffer(1)]],
                       const device float *bias [[buffer(2)]],
                       const device float *input [[buffer(3)]],
                       device float *output [[buffer(4)]],
                       constant gpu_mapping &job [[buffer(8)]],
                       uint3 group [[threadgroup_position_in_grid]],
                       uint3 threads [[threads_per_threadgroup]],
                       uint index [[thread_index_in_threadgroup]],
                       uint simdgroup [[simdgroup_index_in_threadgroup]],
                       uint lane [[thread_index_in_simdgroup]]) {
    threadgroup float parts[2][8];
    uint row = in_whole(step, group.y), simdgroups = threads.x / LANES;
    const device float *source = input;
    if (job.same != 0)
        source = output;
    source += row_start(job.input, row);

    float sum = 0.0f, spread = 0.0f;
    for (uint i = index; i < job.width; i += threads.x)
        sum += source[i];
    float mean = sum_of_group(sum, parts[0], simdgroups, simdgroup, lane) / float(job.width);
    for (uint i = index; i < job.width; i += threads.x)
        spread = fma(source[i] - mean, source[i] - mean, spread);
    spread = sum_of_group(spread, parts[1], simdgroups, simdgroup, lane);

    float shrink = precise::rsqrt(spread / float(job.width) + job.epsilon);
    for (uint i = index; i < job.width; i += threads.x)
        output[row_start(job.output, row) + i] = (source[i] - mean) * shrink * gain[i] + bias[i];
}

/* (1 + erf(x / sqrt(2))) / 2, within 1e-7, by formula 7.1.26 of Abramowitz and Stegun. */
inline float normal_share(float x) {
    float z = min(abs(x) * 0.70710678f, 10.0f), t = 1.0f / (1.0f + 0.3275911f * z);
    float series = fma(fma(1.061405429f, t, -1.453152027f), t, 1.421413741f);
    series = fma(fma(series, t, -0.284496736f), t, 0.254829592f) * t;
    float tail = 0.5f * series * fade(-z * z);
    return x >= 0.0f ? 1.0f - tail : tail;
}

kernel void activate(const device gpu_step &step [[buffer(0)]],
                     const device float *gain [[buffer(1)]],
                     const device float *bias [[buffer(2)]],
                     const device float *input [[buffer(3)]],
                     device float *output [[buffer(4)]],
                     constant gpu_mapping &job [[buffer(8)]],
                     uint3 at [[thread_position_in_grid]]) {
    if (at.x >= job.width)
        return;
    uint row = in_whole(step, at.y), from = row_start(job.input, row) + at.x;
    constant gpu_activation &how = job.activation;
    float x = job.same != 0 ? output[from] : input[from];
    if (how.form == uint(GPU_BY_SIGMOID))
        x *= sigmoid(x * (how.sharpness + how.cubic * x * x));
    else if (how.form == uint(GPU_BY_ERF))
        x *= normal_share(x);
    else if (how.form == uint(GPU_BY_CLAMP))
        x = x < how.low ? how.low : x > how.high ? how.high : x;
    else
        x = x * gain[at.x] + bias[at.x];
    output[row_start(job.output, row) + at.x] = x;
}
