/* The card's side of backend/offload/mail.h: a kernel before an EXPERTS op, and one after it. */
#include "backend/cuda/kernels/fetch.cuh"
#include "backend/cuda/kernels/route.cuh"

#define HASH_FUNCTION DEVICE
#include "backend/simulated_routing.h"

DEVICE int real_rows(const cuda_handover &job) {
    return job.of_outputs ? job.step->outputs.count : job.step->tokens.count;
}

DEVICE uint64_t nanoseconds() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* ---- Simulated routing ----------------------------------------------------------------------- */

/* Lane i gets pick i, and the others -1. This reads only the step. */
DEVICE int simulate_pick(const cuda_handover &job, int row) {
    const cuda_step *step = job.step;
    if (!job.simulation.clock || threadIdx.x >= job.router.chosen)
        return -1;
    if (job.of_outputs)
        row = step_array<int32_t>(step, step->outputs.offset)[row];
    const int sequence = step_array<cuda_token>(step, step->tokens.offset)[row].sequence;
    const int first = step_array<cuda_sequence>(step, step->sequences.offset)[sequence].first_row;
    return simulated_pick({job.simulation.layer, sequence, *job.simulation.clock + row - first},
                          job.simulation.is_sticky, job.router.count, job.router.chosen,
                          threadIdx.x);
}

/* By the first warp. */
DEVICE void write_scores(const cuda_handover &job, int row, int pick) {
    float *scores = float_row(job.router.scores, row);
    for (int i = lane_id(); i < job.router.count; i += 32)
        scores[i] = -SIMULATED_SCORE;
    __syncwarp();
    if (pick >= 0)
        scores[pick] = SIMULATED_SCORE;
    __syncwarp();
}

/* A warp for each row. */
KERNEL(32) simulate_scores(const __grid_constant__ cuda_handover job) {
    release_next();
    const bool is_real = blockIdx.x < real_rows(job);
    const int pick = is_real ? simulate_pick(job, blockIdx.x) : -1;
    await_earlier();
    if (is_real)
        write_scores(job, blockIdx.x, pick);
}

/* ---- Requests -------------------------------------------------------------------------------- */

/* The first warp routes a row, and says whether the card lacks an expert of its. */
DEVICE bool send_picks(const cuda_handover &job, int row, mail_pick *picks) {
    const cuda_pick own = route(job.router, row, shared_bytes);
    if (lane_id() >= job.router.chosen)
        return false;
    const bool lacks = __ldcg(job.slots + own.member) < 0;
    const int2 pick = {lacks ? own.member : ~own.member, __float_as_int(own.weight)};
    ((int2 *)picks)[row * job.router.chosen + lane_id()] = pick;
    if (job.fetching.records)
        ((int2 *)job.fetching.picks)[row * job.router.chosen + lane_id()] = pick;
    return lacks;
}

/* The other warps meanwhile. */
DEVICE float sum_squares(const float *values, int width) {
    float squares = 0;
#pragma unroll 4
    for (int column = (threadIdx.x - 32) * 4; column < width; column += (POST_THREADS - 32) * 4) {
        const float4 x = load_four(values, column, width);
        squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
    }
    return squares;
}

DEVICE void send_input(const cuda_handover &job, int row, float squares) {
    const int width = job.input.width;
    const float scale =
        job.norm.gain ? rsqrtf(reduce_block(squares, sum_of()) / width + job.norm.epsilon) : 1;
#pragma unroll 2
    for (int column = threadIdx.x * 4; column < width; column += POST_THREADS * 4) {
        const float4 x = load_four(float_row(job.input, row), column, width);
        const float4 gain =
            job.norm.gain ? __ldg((const float4 *)(job.norm.gain + column)) : float4{1, 1, 1, 1};
        const float4 normed = {x.x * scale * gain.x, x.y * scale * gain.y, x.z * scale * gain.z,
                               x.w * scale * gain.w};
        *(float4 *)(job.mail.inputs + (size_t)row * job.mail.pitch + column) = normed;
        if (job.fetching.records)
            *(float4 *)(job.fetching.inputs + row * job.mail.pitch + column) = normed;
    }
}

/* By all warps but the first, which is posting meanwhile. */
DEVICE void clear_ungated(const cuda_handover &job, int row, int inner) {
    const cuda_fetching &own = job.fetching;
    for (int at = warp_id() - 1; at < 2 * job.router.chosen; at += POST_THREADS / 32 - 1) {
        float *sums = ungated_row(own, row * job.router.chosen + at / 2, at % 2);
        for (int i = inner + lane_id(); i < own.parts[LAST].columns; i += 32)
            sums[i] = 0;
    }
}

DEVICE void fence_for_host() {
    asm volatile("fence.acq_rel.sys;" ::: "memory");
}

/* A block for each row. The one that ends last stamps the request. */
KERNEL(POST_THREADS) post_request(const __grid_constant__ cuda_handover job) {
    release_next();
    prefetch_router(job.router);
    prefetch_gain(job.norm, job.input.width);
    const int row = blockIdx.x, rows = real_rows(job);
    const int simulated = row < rows ? simulate_pick(job, row) : -1;
    cuda_outbox *outbox = job.outbox;
    await_earlier();
    if (row >= rows) {
        if (row == 0)
            outbox->awaited = 0;
        return;
    }
    const uint32_t number = __ldcg(&outbox->number) + 1, gave_up = __ldcg(&outbox->gave_up);
    expert_request *request = job.mail.requests + number % MAIL_REQUESTS;
    const int inner = inner_for_host(job.fetching, __ldcg(&outbox->share));
    bool lacks = false;
    float squares = 0;
    if (warp_id() == 0) {
        if (job.simulation.clock)
            write_scores(job, row, simulated);
        if (!gave_up)
            lacks = send_picks(
                job, row, job.mail.picks + (size_t)(number % MAIL_REQUESTS) * job.mail.picks_each);
    } else if (!job.is_plan) {
        squares = sum_squares(float_row(job.input, row), job.input.width);
    }
    if (row == 0 && threadIdx.x == 32 && !gave_up) {
        request->layer = job.layer, request->rows = rows, request->is_plan = job.is_plan;
        request->inner = inner, request->last_fetch = __ldcg(&outbox->last_fetch);
        outbox->last_fetch = outbox->pieces_taken = outbox->pieces_done = 0;
    }
    lacks = __syncthreads_or(lacks) && !job.is_plan;
    if (lacks) {
        send_input(job, row, squares);
        __syncthreads();
    }
    if (lacks && inner && warp_id())
        clear_ungated(job, row, inner);
    if (threadIdx.x)
        return;
    job.lacking[row] = lacks;
    fence_for_host();
    if (rows > 1) {
        if (lacks)
            atomicOr(&outbox->lacks, 1);
        if (!arrives_last(&outbox->arrivals, rows))
            return;
        lacks = atomicExch(&outbox->lacks, 0);
        fence_for_host();
    }
    const bool awaits = lacks || job.is_plan || number % MAIL_REQUESTS == 0;
    if (!gave_up)
        *(volatile uint32_t *)&request->stamp = MAIL_STAMP(number, awaits);
    outbox->number = number;
    outbox->inner = lacks ? inner : 0;
    outbox->posted_at = nanoseconds();
    outbox->awaited = awaits && !gave_up ? MAIL_STAMP(number, 1) : 0;
}

/* ---- Replies --------------------------------------------------------------------------------- */

/* Returns the count of changes, or -1 if no reply comes. */
DEVICE int await_host(const cuda_handover &job, uint32_t stamp) {
    const uint64_t start = nanoseconds();
    do {
        uint64_t reply;
        asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(reply) : "l"(job.mail.reply) : "memory");
        if ((uint32_t)reply == stamp) {
            job.outbox->share = MAIL_REPLY_SHARE(reply);
            return MAIL_REPLY_CHANGES(reply);
        }
    } while ((int64_t)(nanoseconds() - start) < MAIL_PATIENCE_SECONDS * 1000000000ll);
    job.outbox->gave_up = *job.mail.gave_up = 1;
    return -1;
}

DEVICE void add_sums(const cuda_handover &job, int row) {
    const int width = job.output.width;
    float *output = float_row(job.output, row);
#pragma unroll 4
    for (int column = threadIdx.x * 4; column < width; column += REPLY_THREADS * 4) {
        const float4 four =
            __ldcv((const float4 *)(job.mail.sums + (size_t)row * job.mail.pitch + column));
        const float sums[] = {four.x, four.y, four.z, four.w};
        UNROLLED
        for (int i = 0; i < 4; i++)
            if (column + i < width)
                atomicAdd(output + column + i, sums[i]); /* which waits for no load */
    }
}

/* All blocks fetch. Few go on to wait, as that may take long, and experts are being unpacked. */
KERNEL(REPLY_THREADS, 4) take_reply(const __grid_constant__ cuda_handover job) {
    __shared__ int changes;
    release_next();
    const int rows = real_rows(job);
    await_earlier();
    const uint32_t stamp = __ldcg(&job.outbox->awaited);
    const int inner = __ldcg(&job.outbox->inner);
    if (!stamp)
        return;
    if (inner) {
        const uint32_t posted_at = __ldcg(&job.outbox->posted_at);
        fetch_experts(job, rows * job.router.chosen, inner);
        if (threadIdx.x == 0)
            atomicMax(&job.outbox->last_fetch, (uint32_t)nanoseconds() - posted_at);
    }
    const int blocks = min(min(rows, REPLY_MOST_BLOCKS), gridDim.x);
    if (blockIdx.x >= blocks)
        return;
    if (threadIdx.x == 0)
        changes = await_host(job, stamp);
    __syncthreads();
    const int first = blockIdx.x * REPLY_THREADS + threadIdx.x; /* is loaded beside the sums */
    int2 change = first < changes ? __ldcv((const int2 *)job.mail.changes + first) : int2{};
    for (int row = blockIdx.x; changes >= 0 && row < rows; row += blocks)
        if (__ldcg((const uint8_t *)job.lacking + row))
            add_sums(job, row);
    for (int at = first; at < changes; at += blocks * REPLY_THREADS) {
        if (at != first)
            change = __ldcv((const int2 *)job.mail.changes + at);
        job.table[change.x] = change.y;
    }
}
