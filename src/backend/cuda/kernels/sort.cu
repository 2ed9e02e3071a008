/* Sorts many tokens' pairs by expert or by head, so that a matmul reads each member once. */
#include "backend/cuda/kernels/route.cuh"

DEVICE int real_rows(const cuda_sorting &job) {
    return job.of_outputs ? job.step->outputs.count : job.step->tokens.count;
}

/* Sums over the lanes before this one, starting from `carry`, which becomes the sum of all. */
DEVICE int sum_before(int value, int &carry) {
    int sum = value;
    UNROLLED
    for (int distance = 1; distance < 32; distance *= 2) {
        const int other = __shfl_up_sync(ALL_LANES, sum, distance);
        sum += lane_id() >= distance ? other : 0;
    }
    const int before = carry + sum - value;
    carry += __shfl_sync(ALL_LANES, sum, 31);
    return before;
}

/* A warp gives each member its rows and its runs. */
DEVICE void lay_out_runs(const cuda_sorting &job, const int *counts) {
    int rows = 0, runs = 0;
    for (int member = lane_id(); member - lane_id() < job.members; member += 32) {
        const int count = member < job.members ? counts[member] : 0;
        const int start = sum_before(div_up(count, 8) * 8, rows);
        cuda_run *run = job.runs + sum_before(div_up(count, job.run_tokens), runs);
        for (int first = 0; first < count; first += job.run_tokens)
            *run++ = {slot_of(job.router, member), start + first,
                      start + min(first + job.run_tokens, count)};
        if (count)
            job.starts[member] = start;
    }
    if (lane_id() == 0)
        *job.run_count = runs;
}

/* A warp for each token. The block that ends last lays the runs out. */
KERNEL(ROUTE_WARPS * 32) route_tokens(const __grid_constant__ cuda_sorting job) {
    release_next();
    prefetch_router(job.router);
    const int token = blockIdx.x * ROUTE_WARPS + warp_id(), rows = real_rows(job);
    await_earlier();
    if (token < rows) {
        cuda_pick own = route(job.router, token, shared_bytes + warp_id() * 8 * job.router.count);
        if (lane_id() < job.picks) {
            own.rank = slot_of(job.router, own.member) < 0
                           ? -1
                           : (int)atomicAdd(job.counts + own.member, 1);
            job.choices[token * job.picks + lane_id()] = own;
        }
    }
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && arrives_last(job.counts + job.members, gridDim.x)))
        return;
    int *counts = (int *)shared_bytes;
    for (int member = threadIdx.x; member < job.members; member += blockDim.x)
        counts[member] = atomicExch(job.counts + member, 0);
    __syncthreads();
    if (warp_id() == 0)
        lay_out_runs(job, counts);
}

/* With no router the runs are known beforehand, and the block of each one's first row lists it. */
DEVICE int place_head(const cuda_sorting &job, int token, int head) {
    const int start = head * div_up(job.tokens, 8) * 8, each = div_up(job.tokens, job.run_tokens);
    if (threadIdx.x == 0 && token % job.run_tokens == 0)
        job.runs[head * each + token / job.run_tokens] = {
            head, start + token, start + min(token + job.run_tokens, job.tokens)};
    if (threadIdx.x == 0 && token + head == 0)
        *job.run_count = job.members * each;
    return start + token;
}

/* A block for each token and each of its picks packs that pair's input. */
KERNEL(SPREAD_THREADS) spread_tokens(const __grid_constant__ cuda_sorting job) {
    release_next();
    const int token = blockIdx.x, pick = blockIdx.y, rows = real_rows(job);
    await_earlier();
    int row;
    float weight = 1;
    if (!job.router.count) {
        row = place_head(job, token, pick);
    } else if (token < rows) {
        const cuda_pick own = job.choices[token * job.picks + pick];
        if (own.rank < 0) /* the host has the expert */
            return;
        row = job.starts[own.member] + own.rank, weight = own.weight;
    } else {
        return;
    }
    cuda_rows input = job.input;
    input.data = (float *)input.data + pick * job.input_step;
    const uint32_t offset = (uint32_t)token * job.output.pitch + pick * job.output_step;
    if (threadIdx.x == 0)
        job.targets[row] = {offset, job.router.weighs_input ? 1 : weight};
    for (int at = threadIdx.x - job.kept; at < 0; at += blockDim.x)
        ((float *)job.output.data + offset)[at] = float_row(input, token)[at];
    pack_row<4>(input, job.norm, token, job.sorted, row, job.router.weighs_input ? weight : 1);
}
