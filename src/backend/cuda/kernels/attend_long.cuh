/* Attention for long runs of tokens. Each warp has 16 queries, and all share the keys. */
#pragma once

#include "backend/cuda/kernels/softmax.cuh"

template <int SIZE, int KEYS, class Warp> DEVICE void attend_long(const cuda_attention &job) {
    using tile = key_tile<SIZE, KEYS>;
    constexpr int CHUNKS = KEYS / CHUNK_KEYS;
    release_next();
    const int warp = warp_id(), head = blockIdx.x % job.heads;
    const cuda_attention_task task = step_array<cuda_attention_task>(
        job.step, job.step->long_tasks[job.kind].offset)[blockIdx.x / job.heads];
    const int32_t *blocks = step_array<int32_t>(job.step, task.blocks);
    const int rounds = div_up(task.end_chunk - task.first_chunk, CHUNKS);
    auto stage = [&](int round) {
        return shared_aligned() + round % LONG_STAGES * 2 * tile::BYTES;
    };
    auto chunk_of = [&](int round) { return task.first_chunk + round * CHUNKS + warp / 2; };
    int block = blocks[min(chunk_of(0), task.end_chunk - 1)]; /* is looked up a round ahead */
    auto fetch = [&](int round) {
        if (round < rounds && warp < 2 * CHUNKS)
            tile::fetch(
                job, chunk_at(job, block, head), warp % 2, task.keys - chunk_of(round) * CHUNK_KEYS,
                stage(round) + warp % 2 * tile::BYTES + warp / 2 * CHUNK_KEYS * PACKED_ROW_BYTES);
        commit_copies();
        block = blocks[min(chunk_of(round + 1), task.end_chunk - 1)];
    };

    await_earlier();
    for (int round = 0; round < LONG_STAGES - 1; round++)
        fetch(round);
    const int query = 16 * warp + lane_id() / 4;
    Warp state;
    UNROLLED
    for (int side = 0; side < 2; side++) {
        const query_place place(job, task, head, query + 8 * side);
        state.start(job, side, place, place.prepared<SIZE>(job));
    }
    for (int round = 0; round < rounds; round++) {
        await_copies<LONG_STAGES - 2>();
        Warp::publish();
        __syncthreads();
        fetch(round + LONG_STAGES - 1);
        if (warp / 4 * 64 < task.query_count)
            state.attend(stage(round), (task.first_chunk + round * CHUNKS) * CHUNK_KEYS);
    }
    UNROLLED
    for (int side = 0; side < 2; side++) {
        const query_place place(job, task, head, query + 8 * side);
        const float share = __fdividef(1, reduce_lanes<4>(state.sums[side], sum_of()));
        const float *results = state.results + 2 * side;
        UNROLLED
        for (int i = 0; i < SIZE / 8; i++)
            if (query + 8 * side < task.query_count)
                place.store(job, 8 * i + lane_id() % 4 * 2, results[4 * i] * share,
                            results[4 * i + 1] * share);
    }
}
