/* A warp's attention for up to 8 queries of one token, over a 16-bit cache. Keys and values are the
 * left operands, which halves the products and the registers. */
#pragma once

#include "backend/cuda/kernels/softmax.cuh"

DEVICE uint32_t transposed(uint32_t part) {
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(part));
    return part;
}

/* A stage is a chunk's keys and then its values. */
template <int SIZE> struct f16_stages {
    using tile = key_tile<SIZE, CHUNK_KEYS>;
    static constexpr int STAGE_BYTES = 2 * tile::BYTES;

    static DEVICE void fetch(const uint8_t *chunk, int valid, uint8_t *stage) {
        tile::fetch(chunk, HEAD_KEY, valid, stage);
        tile::fetch(chunk, HEAD_VALUE, valid, stage + tile::BYTES);
    }

    static DEVICE void store_line(const warp_head<SIZE> &head, half *line) {
        head.store(line);
    }

    static DEVICE void insert(const half *line, int kind, int key, uint8_t *stage) {
        if (lane_id() < tile::PIECES)
            *(uint4 *)(stage + kind * tile::BYTES + tile::offset(key, lane_id())) =
                ((const uint4 *)line)[lane_id()];
    }
};

template <int SIZE> struct few_attention : f16_stages<SIZE> {
    using tile = key_tile<SIZE, CHUNK_KEYS>;
    static constexpr int QUERIES = INT8_QUERIES, WARPS = INT8_WARPS(SIZE), STEPS = SIZE / 16;

    uint32_t queries[STEPS][2]; /* lane 4g + q has query g, */
    float results[STEPS][4];    /* and columns g and g + 8 of each step for queries 2q and 2q + 1 */
    float tops[2], sums[2];
    int begin, count; /* of the positions that they see */

    DEVICE void start(int2 seen, const half *query) {
        UNROLLED
        for (int i = 0; i < 2 * STEPS; i++) {
            queries[i / 2][i % 2] = ((const uint32_t *)query)[4 * i + lane_id() % 4];
            results[i / 2][i % 2] = results[i / 2][2 + i % 2] = 0;
        }
        tops[0] = tops[1] = NO_SCORE;
        sums[0] = sums[1] = 0;
        begin = seen.x;
        count = max(seen.y - begin, 0);
    }

    template <class Combine> static DEVICE float over_keys(float value, Combine combine) {
        UNROLLED
        for (int distance = 4; distance < 32; distance *= 2)
            value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
        return value;
    }

    DEVICE void attend(const uint8_t *stage, int position) {
        const int lane = lane_id();
        float halves[2][4] = {}, scores[4], shrinks[2];
        uint32_t parts[STEPS][4];
        UNROLLED
        for (int step = 0; step < STEPS; step++) {
            load_matrices(parts[step], stage + tile::offset(lane % 16, 2 * step + lane / 16));
            multiply_add(halves[step % 2], parts[step], queries[step]);
        }
        UNROLLED
        for (int i = 0; i < 4; i++) {
            const bool seen = (unsigned)(position + i / 2 * 8 + lane / 4 - begin) < count;
            scores[i] = seen ? halves[0][i] + halves[1][i] : -INFINITY;
        }
        UNROLLED
        for (int i = 0; i < 2; i++) {
            const float top =
                fmaxf(tops[i], over_keys(fmaxf(scores[i], scores[2 + i]), highest_of()));
            shrinks[i] = fast_exp2(tops[i] - top);
            tops[i] = top;
            scores[i] = fast_exp2(scores[i] - top), scores[2 + i] = fast_exp2(scores[2 + i] - top);
            sums[i] = sums[i] * shrinks[i] + scores[i] + scores[2 + i];
        }
        const uint32_t weights[] = {transposed(round_pair(scores[0], scores[1])),
                                    transposed(round_pair(scores[2], scores[3]))};
        UNROLLED
        for (int step = 0; step < STEPS; step++) {
            load_transposed(parts[step],
                            stage + tile::BYTES +
                                tile::offset(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
            UNROLLED
            for (int i = 0; i < 4; i++)
                results[step][i] *= shrinks[i % 2];
            multiply_add(results[step], parts[step], weights);
        }
    }

    /* Writes the results as they stand, for merging. */
    DEVICE void store_partials(int, float *set) const {
        constexpr int FLOATS = SIZE + PARTIAL_EXTRA;
        float *own = set + lane_id() % 4 * 2 * FLOATS + lane_id() / 4;
        UNROLLED
        for (int i = 0; i < 2; i++) {
            const float total = over_keys(sums[i], sum_of());
            if (lane_id() < 4)
                *(float2 *)(own + i * FLOATS + SIZE) = {tops[i], total};
        }
        UNROLLED
        for (int i = 0; i < 4 * STEPS; i++)
            own[i % 2 * FLOATS + i / 2 * 8] = results[i / 4][i % 4];
    }
};
