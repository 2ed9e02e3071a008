/* NEARBY: a Conformer's convolution, and its attention. */
#include "backend/cuda/kernels/activations.cuh"
#include "backend/cuda/kernels/nearby_arguments.h"

/* How many rows this block's sees, its own among them; 0 if it only pads the step. */
DEVICE int find_reach(const cuda_nearby &job) {
    const cuda_list tokens = job.step->tokens;
    if (blockIdx.x >= tokens.count)
        return 0;
    const int position = step_array<cuda_token>(job.step, tokens.offset)[blockIdx.x].position;
    return min(min(position, int(blockIdx.x)) + 1, job.rows);
}

KERNEL(ROW_THREADS) filter_nearby(const __grid_constant__ cuda_nearby job) {
    start_in_turn();
    const int reach = find_reach(job), width = job.output.width;
    for (int column = threadIdx.x; column < width; column += ROW_THREADS) {
        float sum = 0;
        for (int back = 0; back < reach; back++)
            sum +=
                job.terms[back * width + column] * float_row(job.input, blockIdx.x - back)[column];
        float_row(job.output, blockIdx.x)[column] = sum;
    }
}

/* A warp takes a head, and each lane keeps the share of one distance. */
KERNEL(ROW_THREADS) attend_nearby(const __grid_constant__ cuda_nearby job) {
    start_in_turn();
    const int reach = find_reach(job), width = job.output.width, lane = lane_id();
    const float *query = float_row(job.input, blockIdx.x);
    for (int first = warp_id() * job.head_size; first < width;
         first += ROW_THREADS / 32 * job.head_size) {
        const int end = first + job.head_size;
        float score = -INFINITY;
        for (int back = 0; back < reach; back++) {
            const float *key = float_row(job.input, blockIdx.x - back) + width;
            float sum = 0;
            for (int i = first + lane; i < end; i += 32)
                sum += query[i] * (key[i] + job.terms[back * width + i]);
            sum = reduce_lanes(sum, sum_of());
            if (lane == back)
                score = job.soft_cap * tanhf(sum / job.soft_cap);
        }
        const float most = reduce_lanes(score, highest_of());
        float share = lane < reach ? expf(score - most) : 0;
        share /= fmaxf(reduce_lanes(share, sum_of()), 1);
        for (int start = first; start < end; start += 32) {
            const int i = min(start + lane, end - 1);
            float sum = 0;
            for (int back = 0; back < reach; back++)
                sum += __shfl_sync(~0u, share, back) *
                       float_row(job.input, blockIdx.x - back)[2 * width + i];
            if (start + lane < end)
                float_row(job.output, blockIdx.x)[i] = sum;
        }
    }
}
