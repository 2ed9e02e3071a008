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
        const int token = number / job.group;
        row = task.first_row + token;
        head = cache_head * job.group + number - token * job.group;
        position = task.position + token;
    }

    template <int SIZE> DEVICE half *prepared(const cuda_attention &job) const {
        return (half *)job.prepared + ((size_t)row * job.heads * job.group + head) * SIZE;
    }

    /* Writes an even column of the result, and the next. */
    DEVICE void store(const cuda_attention &job, int column, float first, float second) const {
        const int at = head * job.value_size + column;
        if (column >= job.value_size)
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

template <int SIZE, int KEYS> struct warp_attention {
    using tile = key_tile<SIZE, KEYS>;
    uint32_t queries[SIZE / 16][4];
    float results[SIZE / 2];
    float tops[2], sums[2]; /* each lane has its own part of a sum */
    int begins[2], ends[2]; /* of the positions that a side sees */

    DEVICE void start(const cuda_attention &job, int side, const query_place &place,
                      const half *query) {
        UNROLLED
        for (int i = 0; i < SIZE / 8; i++) {
            queries[i / 2][i % 2 * 2 + side] = ((const uint32_t *)query)[4 * i + lane_id() % 4];
            results[4 * i + 2 * side] = results[4 * i + 2 * side + 1] = 0;
        }
        tops[side] = NO_SCORE;
        sums[side] = 0;
        ends[side] = place.position + 1;
        begins[side] = job.window ? ends[side] - job.window : 0;
    }

    DEVICE void score(const uint8_t *keys, float *scores) const {
        UNROLLED
        for (int i = 0; i < KEYS / 2; i++)
            scores[i] = 0;
        UNROLLED
        for (int step = 0; step < SIZE / 16; step += 2) {
            UNROLLED
            for (int key = 0; key < KEYS; key += 8) {
                uint32_t right[4];
                load_matrices(right,
                              keys + tile::offset(key + lane_id() % 8, 2 * step + lane_id() / 8));
                multiply_add(scores + key / 2, queries[step], right);
                multiply_add(scores + key / 2, queries[step + 1], right + 2);
            }
        }
    }

    /* Turns the scores of the keys from `position` on into weights, [KEYS / 16] left operands. */
    DEVICE void exponentiate(float *scores, int position, uint32_t *weights) {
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
            for (int i = 0; i < SIZE / 2; i++)
                results[i] *= shrinks[i / 2 % 2];
        }
    }

    DEVICE void weigh(const uint8_t *values, const uint32_t *weights) {
        UNROLLED
        for (int key = 0; key < KEYS; key += 16) {
            UNROLLED
            for (int piece = 0; piece < SIZE / 8; piece += 2) {
                uint32_t right[4];
                load_transposed(
                    right, values + tile::offset(key + lane_id() % 16, piece + lane_id() / 16));
                multiply_add(results + 4 * piece, weights + key / 4, right);
                multiply_add(results + 4 * piece + 4, weights + key / 4, right + 2);
            }
        }
    }

    /* A stage is a tile of keys and then one of values. */
    DEVICE void attend(const uint8_t *stage, int position) {
        float scores[KEYS / 2];
        uint32_t weights[KEYS / 4];
        score(stage, scores);
        exponentiate(scores, position, weights);
        weigh(stage + tile::BYTES, weights);
    }

    /* Called by each thread between its copies into a stage and the block's barrier. */
    static DEVICE void publish() {
    }
};
