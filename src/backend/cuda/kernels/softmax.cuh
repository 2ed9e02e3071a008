/* A warp's attention for 16 queries, with an online softmax. Lane 4g + q works on queries g and
 * g + 8, here called its two sides. */
#pragma once

#include "backend/cuda/kernels/heads.cuh"

/* Below any score, yet finite, so that a query that has seen no key needs no special case. */
constexpr float NO_SCORE = -1e30f;

/* Which row and head a task's query is. Those past the task's end repeat its last. */
struct query_place {
    int row, head, position;

    DEVICE query_place(const cuda_attention &job, const cuda_attention_task &task, int cache_head,
                       int query) {
        const unsigned number = task.first_query + min(query, task.query_count - 1);
        int token = 0;
        if (number >= job.group) /* which spares decoding a division */
            token = number / job.group;
        row = task.first_row + token;
        head = cache_head * job.group + number - token * job.group;
        position = task.position + token;
    }

    template <int SIZE> DEVICE half *prepared(const cuda_attention &job) const {
        return (half *)job.prepared + ((size_t)row * job.heads * job.group + head) * SIZE;
    }

    DEVICE int first_seen(const cuda_attention &job) const {
        return job.chunked          ? position / job.sliding_window * job.sliding_window
               : job.sliding_window ? position + 1 - job.sliding_window
                                    : 0;
    }

    /* The first position that it sees, and the one after the last that it sees in this task. */
    DEVICE int2 seen(const cuda_attention &job, const cuda_attention_task &task) const {
        int2 reach = {first_seen(job), position};
        if (task.reaches)
            reach = step_array<int2>(job.step, task.reaches)[row];
        return {reach.x, min(reach.y + 1, task.end_chunk * CHUNK_KEYS)};
    }

    /* What turns weighted sums into results. */
    DEVICE float share(const cuda_attention &job, float top, float sum) const {
        constexpr float LOG2_E = 1.44269504f;
        return __fdividef(1, job.sinks ? sum + fast_exp2(job.sinks[head] * LOG2_E - top) : sum);
    }

    /* Writes an even column of the result, and the next. */
    DEVICE void store(const cuda_attention &job, int column, float first, float second) const {
        column -= job.value_start;
        const int at = head * job.value_size + column;
        if (column < 0 || column >= job.value_size)
            return;
        if (job.output.packed) {
            *(uint32_t *)packed_at(job.output, row, at) =
                round_pair(first * PACKED_SCALE, second * PACKED_SCALE);
            return;
        }
        float_row(job.output, row)[at] = first;
        if (column + 1 < job.value_size)
            float_row(job.output, row)[at + 1] = second;
    }
};

/* Of a wide head, each of four neighbouring warps has every fourth run of 16 columns. */
template <int SIZE, int KEYS> struct warp_attention {
    using tile = key_tile<SIZE, KEYS>;
    static constexpr int PARTS = LONG_PARTS(SIZE), STEPS = SIZE / 16 / PARTS;
    static constexpr bool IN_GROUPS = false; /* of four warps, that multiply together */
    uint32_t queries[STEPS][4];
    float results[8 * STEPS];
    float tops[2], sums[2]; /* each lane has its own part of a sum */
    int begins[2], ends[2]; /* of the positions that a side sees */
    const float *biases;    /* the job's distance_bias */
    int farthest, centers[2], positions[2];

    /* The warp's i-th piece of 8 columns. */
    static DEVICE int piece(int i) {
        return (i / 2 * PARTS + threadIdx.x / 32 % PARTS) * 2 + i % 2;
    }

    DEVICE void start(const cuda_attention &job, const cuda_attention_task &task, int side,
                      const query_place &place, const half *query) {
        UNROLLED
        for (int i = 0; i < 2 * STEPS; i++) {
            queries[i / 2][i % 2 * 2 + side] =
                ((const uint32_t *)query)[4 * piece(i) + lane_id() % 4];
            results[4 * i + 2 * side] = results[4 * i + 2 * side + 1] = 0;
        }
        tops[side] = NO_SCORE;
        sums[side] = 0;
        const int2 seen = place.seen(job, task);
        begins[side] = seen.x;
        ends[side] = seen.y;
        biases = SIZE == BIASED_SIZE ? job.distance_bias : nullptr;
        farthest = job.farthest;
        centers[side] = place.head * (2 * farthest + 1) + farthest;
        positions[side] = place.position;
    }

    DEVICE void score(const uint8_t *keys, float *scores) const {
        const int lane = lane_id();
        UNROLLED
        for (int i = 0; i < KEYS / 2; i++)
            scores[i] = 0;
        UNROLLED
        for (int step = 0; step < STEPS; step++) {
            UNROLLED
            for (int key = 0; key < KEYS; key += 16) {
                uint32_t right[4];
                load_matrices(right, keys + tile::offset(key + lane / 16 * 8 + lane % 8,
                                                         piece(2 * step) + lane / 8 % 2));
                multiply_add(scores + key / 2, queries[step], right);
                multiply_add(scores + key / 2 + 4, queries[step], right + 2);
            }
        }
    }

    /* The warps of a wide head add up their scores, in shared memory behind the stages. */
    static DEVICE void add_parts(float *scores) {
        constexpr int GROUPS = KEYS / 8;
        const int warp = threadIdx.x / 32;
        float4 *all = (float4 *)(shared_aligned() + LONG_STAGES(SIZE) * LONG_STAGE_BYTES(SIZE)) +
                      warp / PARTS * PARTS * GROUPS * 32 + lane_id();
        UNROLLED
        for (int i = 0; i < GROUPS; i++)
            all[(warp % PARTS * GROUPS + i) * 32] = {scores[4 * i], scores[4 * i + 1],
                                                     scores[4 * i + 2], scores[4 * i + 3]};
        asm volatile("bar.sync %0, %1;" ::"r"(1 + warp / PARTS), "n"(32 * PARTS) : "memory");
        UNROLLED
        for (int i = 0; i < PARTS * GROUPS; i++) {
            const float4 four = all[i * 32];
            float *sum = scores + i % GROUPS * 4;
            if (i < GROUPS)
                sum[0] = sum[1] = sum[2] = sum[3] = 0;
            sum[0] += four.x, sum[1] += four.y, sum[2] += four.z, sum[3] += four.w;
        }
    }

    /* Turns the scores of the keys from `position` on into weights, [KEYS / 16] left operands. */
    DEVICE void exponentiate(float *scores, int position, uint32_t *weights) {
        if (SIZE == BIASED_SIZE && biases) {
            UNROLLED
            for (int i = 0; i < KEYS / 2; i++) {
                const int key = position + lane_id() % 4 * 2 + i / 4 * 8 + i % 2, side = i / 2 % 2;
                const int distance = max(-farthest, min(key - positions[side], farthest));
                scores[i] += biases[centers[side] + distance] * 1.44269504f;
            }
        }
        if (position + KEYS > ends[0] || position < begins[1]) {
            UNROLLED
            for (int i = 0; i < KEYS / 2; i++) {
                const int key = position + lane_id() % 4 * 2 + i / 4 * 8 + i % 2, side = i / 2 % 2;
                scores[i] = key >= begins[side] && key < ends[side] ? scores[i] : -INFINITY;
            }
        }
        float shrinks[2];
        UNROLLED
        for (int side = 0; side < 2; side++) {
            float top = tops[side], sum = 0;
            UNROLLED
            for (int i = 2 * side; i < KEYS / 2; i += 4)
                top = fmaxf(top, fmaxf(scores[i], scores[i + 1]));
            top = reduce_lanes<4>(top, highest_of());
            UNROLLED
            for (int i = 2 * side; i < KEYS / 2; i += 4) {
                float first = fast_exp2(scores[i] - top), second = fast_exp2(scores[i + 1] - top);
                weights[i / 2] = round_pair(first, second);
                sum += first + second;
            }
            shrinks[side] = fast_exp2(tops[side] - top);
            sums[side] = sums[side] * shrinks[side] + sum;
            tops[side] = top;
        }
        if (__any_sync(ALL_LANES, shrinks[0] != 1 || shrinks[1] != 1)) {
            UNROLLED
            for (int i = 0; i < 8 * STEPS; i++)
                results[i] *= shrinks[i / 2 % 2];
        }
    }

    DEVICE void weigh(const uint8_t *values, const uint32_t *weights) {
        UNROLLED
        for (int key = 0; key < KEYS; key += 16) {
            UNROLLED
            for (int step = 0; step < STEPS; step++) {
                uint32_t right[4];
                load_transposed(right, values + tile::offset(key + lane_id() % 16,
                                                             piece(2 * step) + lane_id() / 16));
                multiply_add(results + 8 * step, weights + key / 4, right);
                multiply_add(results + 8 * step + 4, weights + key / 4, right + 2);
            }
        }
    }

    /* A stage is a tile of keys and then any of values. */
    DEVICE void attend(const uint8_t *stage, int position) {
        float scores[KEYS / 2];
        uint32_t weights[KEYS / 4];
        score(stage, scores);
        if constexpr (PARTS > 1)
            add_parts(scores);
        exponentiate(scores, position, weights);
        weigh(stage + (CHUNK_KINDS(SIZE) - 1) * tile::BYTES, weights);
    }

    /* Writes a side's results as they stand, for merging, if `wanted`. All lanes must call it. */
    DEVICE void store_partial(int side, bool wanted, float *partial) const {
        const float sum = reduce_lanes<4>(sums[side], sum_of());
        if (!wanted)
            return;
        UNROLLED
        for (int i = 0; i < 2 * STEPS; i++)
            ((float2 *)partial)[4 * piece(i) + lane_id() % 4] = {results[4 * i + 2 * side],
                                                                 results[4 * i + 2 * side + 1]};
        if (lane_id() % 4 == 0 && piece(0) == 0)
            *(float2 *)(partial + SIZE) = {tops[side], sum};
    }

    /* Called by each thread between its copies into a stage and the block's barrier. */
    static DEVICE void publish() {
    }
};

/* Four columns of one query's partial results, merged over several sets. */
struct merged_columns {
    float4 total = {};
    float top = NO_SCORE, sum = 0;

    /* Loads BATCH sets at a time. */
    template <int BATCH>
    DEVICE void add(const float *partials, int count, int stride, int column, int size) {
        for (int first = 0; first < count; first += BATCH) {
            float4 values[BATCH];
            float2 extras[BATCH];
            float new_top = top;
            UNROLLED
            for (int i = 0; i < BATCH; i++) {
                const float *partial = partials + min(first + i, count - 1) * stride;
                values[i] = *(const float4 *)(partial + column);
                extras[i] = *(const float2 *)(partial + size);
                new_top = fmaxf(new_top, extras[i].x);
            }
            float share = fast_exp2(top - new_top);
            total = {total.x * share, total.y * share, total.z * share, total.w * share};
            sum *= share;
            top = new_top;
            UNROLLED
            for (int i = 0; i < BATCH; i++) {
                share = first + i < count ? fast_exp2(extras[i].x - top) : 0;
                total.x += values[i].x * share, total.y += values[i].y * share;
                total.z += values[i].z * share, total.w += values[i].w * share;
                sum += extras[i].y * share;
            }
        }
    }

    DEVICE void store(const cuda_attention &job, const query_place &place, int column) const {
        const float share = place.share(job, top, sum);
        place.store(job, column, total.x * share, total.y * share);
        place.store(job, column + 2, total.z * share, total.w * share);
    }
};
