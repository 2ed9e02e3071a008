/* Attention for long runs of tokens, and for wide heads. Each warp has 16 queries, and all share
 * the keys. */
#pragma once

#include "backend/cuda/kernels/softmax.cuh"

/* Brings a task's keys and values into shared memory, a round at a time. A warp fetches one
 * chunk's keys or values, or some columns of them if they are wide. */
template <int SIZE> struct key_stream {
    static constexpr int KEYS = LONG_KEYS(SIZE), CHUNKS = KEYS / CHUNK_KEYS;
    static constexpr int SHEETS = CHUNKS * CHUNK_KINDS(SIZE);
    static constexpr int SPAN = SIZE == 128 || SIZE == 256 ? 16 : 8; /* pieces of each key */
    using tile = key_tile<SIZE, KEYS>;

    const cuda_attention &job;
    const cuda_attention_task &task;
    const int head, warp;
    int block = block_of(0); /* is looked up a round ahead */

    DEVICE int rounds() const {
        return div_up(task.end_chunk - task.first_chunk, CHUNKS);
    }

    DEVICE int chunk_of(int round) const {
        return task.first_chunk + round * CHUNKS + warp % CHUNKS;
    }

    DEVICE int block_of(int round) const {
        return valid(round) > 0 ? step_array<int32_t>(job.step, task.blocks)[chunk_of(round)] : 0;
    }

    static DEVICE uint8_t *stage(int round) {
        return shared_aligned() + round % LONG_STAGES(SIZE) * LONG_STAGE_BYTES(SIZE);
    }

    DEVICE int valid(int round) const {
        return task.keys - chunk_of(round) * CHUNK_KEYS;
    }

    DEVICE int kind() const {
        return warp % SHEETS / CHUNKS;
    }

    /* Calls `visit` with the place and the first piece of each span that the warp brings in. */
    template <class Visit> DEVICE void for_each_span(int round, Visit visit) const {
        uint8_t *target =
            stage(round) + kind() * tile::BYTES + warp % CHUNKS * CHUNK_KEYS * PACKED_ROW_BYTES;
        if constexpr (SIZE > MAX_NARROW_SIZE) {
            for (int piece = warp / SHEETS * SPAN; round < rounds() && piece < tile::PIECES;
                 piece += LONG_WARPS(SIZE, false) / SHEETS * SPAN)
                visit(target, piece);
        } else if (round < rounds() && warp < SHEETS * tile::PIECES / SPAN) {
            visit(target, SPAN < tile::PIECES ? warp / SHEETS * SPAN : 0);
        }
    }

    /* Only as far as L2, since the step's own keys are not yet written. */
    DEVICE void prefetch_first() const {
        const int thread = warp / CHUNKS * 32 + lane_id(), threads = blockDim.x / CHUNKS;
        for (int at = thread * 128; at < job.chunk_bytes; at += threads * 128)
            prefetch(chunk_at(job, block, head) + at);
    }

    DEVICE void fetch(int round) {
        const uint8_t *chunk = chunk_at(job, block, head);
        for_each_span(round, [&](uint8_t *target, int piece) {
            if (job.int8)
                tile::template fetch_codes<SPAN>(chunk, kind(), target, piece);
            else
                tile::template fetch<SPAN>(chunk, kind(), valid(round), target, piece);
        });
        commit_copies();
        block = block_of(round + 1);
    }

    /* Waits for the warp's share of a round, which must be the oldest on its way. */
    DEVICE void receive(int round) const {
        await_copies<LONG_STAGES(SIZE) - 2>();
        if (job.int8)
            for_each_span(round, [&](uint8_t *target, int piece) {
                tile::template widen<SPAN>(valid(round), target, piece);
            });
    }
};

/* `index` counts the heads of all tasks. */
template <int SIZE, class Warp>
DEVICE void attend_task(const cuda_attention &job, const cuda_attention_task task, int index) {
    constexpr int AHEAD = LONG_STAGES(SIZE) - 1;
    const int warp = warp_id(), head = index % job.heads;
    key_stream<SIZE> keys = {job, task, head, warp};
    if constexpr (SIZE > MAX_NARROW_SIZE)
        keys.prefetch_first();
    await_earlier();
    for (int round = 0; round < AHEAD; round++)
        keys.fetch(round);
    const int query = warp / Warp::PARTS * 16 + lane_id() / 4;
    Warp state;
    UNROLLED
    for (int side = 0; side < 2; side++) {
        const query_place place(job, task, head, query + 8 * side);
        state.start(job, task, side, place, place.prepared<SIZE>(job));
    }
    /* If so, the first four warps widen the next round while others multiply, and the rest after.
     */
    const bool staggered = Warp::IN_GROUPS && job.int8;
    if (staggered)
        keys.receive(0);
    for (int round = 0; round < keys.rounds(); round++) {
        if (!staggered)
            keys.receive(round);
        Warp::publish();
        __syncthreads();
        keys.fetch(round + AHEAD);
        if (staggered && warp < 4)
            keys.receive(round + 1);
        if (warp / 4 * 64 / Warp::PARTS < task.query_count)
            state.attend(keys.stage(round), task.first_chunk * CHUNK_KEYS + round * keys.KEYS);
        if (staggered && warp >= 4)
            keys.receive(round + 1);
    }
    UNROLLED
    for (int side = 0; side < 2; side++) {
        const int own = query + 8 * side;
        if (task.splits > 1) {
            const size_t partial = (size_t)index * job.long_queries + own;
            state.store_partial(side, own < task.query_count,
                                job.partials + partial * (SIZE + PARTIAL_EXTRA));
            continue;
        }
        const query_place place(job, task, head, own);
        const float sum = reduce_lanes<4>(state.sums[side], sum_of());
        const float share = place.share(job, state.tops[side], sum);
        const float *results = state.results + 2 * side;
        UNROLLED
        for (int i = 0; i < 2 * Warp::STEPS; i++)
            if (own < task.query_count)
                place.store(job, 8 * Warp::piece(i) + lane_id() % 4 * 2, results[4 * i] * share,
                            results[4 * i + 1] * share);
    }
}

/* Only for wide heads may the grid go past the list of tasks, or a block take several. */
template <int SIZE, class Warp> DEVICE void attend_long(const cuda_attention &job) {
    release_next();
    const cuda_list list = job.step->long_tasks[job.kind];
    const cuda_attention_task *tasks = step_array<cuda_attention_task>(job.step, list.offset);
    if constexpr (SIZE <= MAX_NARROW_SIZE) {
        const unsigned index = job.first_block + blockIdx.x;
        attend_task<SIZE, Warp>(job, tasks[index / job.heads], index);
    } else {
        for (int index = blockIdx.x; index < list.count * job.heads; index += gridDim.x) {
            attend_task<SIZE, Warp>(job, tasks[index / job.heads], index);
            __syncthreads();
        }
        await_earlier();
    }
}
