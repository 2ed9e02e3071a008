/* The two halves of a low-rank product. backend/gpu/forms.h lays out the factors. */

inline const device gpu_lora_piece *piece_in(const device float *factors, uint piece) {
    return (const device gpu_lora_piece *)factors + piece;
}

inline const device gpu_lora_term *term_in(const device gpu_step &step,
                                           const device float *factors, constant gpu_lora &job,
                                           uint row, uint piece) {
    uint adapter = step_words(step, step.loras)[job.of_outputs * step.rows[0] + row];
    return (const device gpu_lora_term *)piece_in(factors, job.pieces) + adapter * job.pieces +
           piece;
}

kernel void shrink(const device gpu_step &step [[buffer(0)]],
                   const device float *factors [[buffer(1)]],
                   const device float *input [[buffer(2)]],
                   device float *inner [[buffer(3)]],
                   constant gpu_lora &job [[buffer(8)]],
                   uint3 group [[threadgroup_position_in_grid]],
                   uint3 threads [[threads_per_threadgroup]],
                   uint index [[thread_index_in_threadgroup]],
                   uint simdgroup [[simdgroup_index_in_threadgroup]],
                   uint lane [[thread_index_in_simdgroup]]) {
    threadgroup float shares[8];
    const device gpu_lora_piece *piece = piece_in(factors, group.z);
    const device gpu_lora_term *term = term_in(step, factors, job, group.y, group.z);
    uint source = row_start(job.input, group.y) + piece->input, count = piece->inputs;
    for (uint k = group.x; k < term->rank; k += job.rank_groups) {
        const device float *down = factors + term->down + k * count;
        float sum = 0.0f;
        if (job.looks_up != 0) {
            sum = down[step_token(step, group.y)->token];
        } else {
            for (uint i = index; i < count; i += threads.x)
                sum = fma(input[source + i], down[i], sum);
            sum = simd_sum(sum);
            if (lane == 0)
                shares[simdgroup] = sum;
            threadgroup_barrier(mem_flags::mem_threadgroup);
            sum = simd_sum(lane < threads.x / LANES ? shares[lane] : 0.0f);
            threadgroup_barrier(mem_flags::mem_threadgroup);
        }
        if (index == 0)
            inner[(group.y * job.pieces + group.z) * job.max_rank + k] = sum;
    }
}

kernel void expand(const device gpu_step &step [[buffer(0)]],
                   const device float *factors [[buffer(1)]],
                   const device float *inner [[buffer(2)]],
                   device float *output [[buffer(3)]],
                   constant gpu_lora &job [[buffer(8)]],
                   uint3 at [[thread_position_in_grid]]) {
    const device gpu_lora_piece *piece = piece_in(factors, at.z);
    const device gpu_lora_term *term = term_in(step, factors, job, at.y, at.z);
    uint rank = term->rank, count = piece->outputs;
    if (rank == 0 || at.x >= count)
        return;
    const device float *values = inner + (at.y * job.pieces + at.z) * job.max_rank;
    const device float *up = factors + term->up + at.x;
    float sum = 0.0f;
    for (uint k = 0; k < rank; k++)
        sum = fma(values[k], up[k * count], sum);
    device float *target = output + row_start(job.output, at.y) + piece->output + at.x;
    float value = term->gain != 0 ? *target * factors[term->gain + at.x] : *target;
    *target = (term->bias != 0 ? value + factors[term->bias + at.x] : value) + sum;
}
