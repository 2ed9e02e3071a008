/* A warp's attention for 8 queries, straight from the chunks of an 8-bit cache.
 *
 * Keys meet the queries as integers: a query is rounded to 16 bits, whose two bytes are rows g and
 * g + 8 of a left operand. Values are the left operand of the second product. */
#pragma once

#include "backend/cuda/kernels/softmax.cuh"

/* As multiply_add, over 32 bytes. */
DEVICE void multiply_add_bytes(int *sums, const uint32_t *left, const uint32_t *right) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}

template <int SIZE> struct int8_attention {
    static constexpr int PIECES = SIZE / 16, CODE_BYTES = 2 * CHUNK_KEYS * SIZE;
    static constexpr int STAGE_BYTES = CODE_BYTES + 2 * CHUNK_KEYS * sizeof(float);
    static constexpr int QUERIES = INT8_QUERIES, WARPS = INT8_WARPS(SIZE);

    /* Lane 4g + q has these for query g, */
    uint32_t queries[SIZE / 32][4];
    float unit, top, sum;
    int begin, count; /* of the positions that it sees */
    /* and columns 2g and 2g + 1 of each piece for queries 2q and 2q + 1. */
    float results[PIECES][4];

    /* A stage is a chunk, with the pieces of each key and value swizzled. */
    static DEVICE unsigned offset(unsigned line, unsigned piece) {
        return line * SIZE + (piece ^ (SIZE == 64 ? line / 2 % 4 : line % 8)) * 16;
    }

    /* The offset for sums of a lane's own line and piece and two constants, which share no bits. */
    static DEVICE unsigned beyond(unsigned own, int line, int piece) {
        return (own ^ offset(line, piece) % 128) + offset(line, piece) / 128 * 128;
    }

    static DEVICE void fetch(const uint8_t *chunk, int, uint8_t *stage) {
        const unsigned lane = lane_id(), own = offset(lane / PIECES, lane % PIECES);
        const uint4 *source = (const uint4 *)chunk + lane;
        UNROLLED
        for (int i = 0; i < PIECES; i++)
            copy_async(stage + beyond(own, 32 / PIECES * i, 0), source + 32 * i);
        if (CODE_BYTES + lane * 16 < STAGE_BYTES)
            copy_async(stage + CODE_BYTES + lane * 16, source + CODE_BYTES / 16);
    }

    static DEVICE void store_line(const warp_head<SIZE> &head, half *line) {
        head.store_int8((int8_t *)line, (float *)line + SIZE / 4);
    }

    static DEVICE void insert(const half *line, int kind, int key, uint8_t *stage) {
        const int at = kind * CHUNK_KEYS + key;
        if (lane_id() < PIECES)
            *(uint4 *)(stage + offset(at, lane_id())) = ((const uint4 *)line)[lane_id()];
        if (lane_id() == PIECES)
            ((float *)(stage + CODE_BYTES))[at] = ((const float *)line)[SIZE / 4];
    }

    DEVICE void start(int2 seen, const half *query) {
        constexpr float HIGHEST = 127 * 256;
        uint2 fours[PIECES];
        half2 peaks = {};
        UNROLLED
        for (int i = 0; i < PIECES; i++) {
            fours[i] = ((const uint2 *)query)[4 * i + lane_id() % 4];
            peaks = __hmax2_nan(
                peaks, __hmax2_nan(__habs2(pair_of(fours[i].x)), __habs2(pair_of(fours[i].y))));
        }
        const float own = __hmax_nan(peaks.x, peaks.y); /* as integers, NaNs are the highest */
        const float peak = __int_as_float(reduce_lanes<4>(__float_as_int(own), highest_of()));
        const float inverse = __fdividef(HIGHEST, fmaxf(peak, 1e-20f));
        /* The low 16 bits of the sum are the integer plus 128, so that its low byte is signed. */
        auto round = [&](uint32_t pair) {
            const float2 two = __half22float2(pair_of(pair));
            return __byte_perm(__float_as_uint(fmaf(two.x, inverse, 0x1.8p23f + 128)),
                               __float_as_uint(fmaf(two.y, inverse, 0x1.8p23f + 128)), 0x5140);
        };
        UNROLLED
        for (int i = 0; i < PIECES; i++) {
            const uint32_t first = round(fours[i].x), second = round(fours[i].y);
            queries[i / 2][i % 2 * 2] = __byte_perm(first, second, 0x7632);
            queries[i / 2][i % 2 * 2 + 1] = __byte_perm(first, second, 0x5410) ^ 0x80808080;
            results[i][0] = results[i][1] = results[i][2] = results[i][3] = 0;
        }
        unit = peak * (1 / HIGHEST);
        top = NO_SCORE;
        sum = 0;
        begin = seen.x;
        count = max(seen.y - begin, 0);
    }

    /* The top may lag behind the scores for as long as f16 holds their weights. */
    DEVICE void raise_top(float score) {
        constexpr float LAG = 8;
        if (!__any_sync(ALL_LANES, score > top + LAG))
            return;
        const float higher = fmaxf(top, reduce_lanes<4>(score, highest_of()));
        const float shrink = fast_exp2(top - higher);
        top = higher;
        sum *= shrink;
        UNROLLED
        for (int j = 0; j < 2; j++) {
            const float other = __shfl_sync(ALL_LANES, shrink, lane_id() % 4 * 8 + 4 * j);
            UNROLLED
            for (int i = 0; i < PIECES; i++)
                results[i][j] *= other, results[i][2 + j] *= other;
        }
    }

    /* A value's scale joins its score as a logarithm, which keeps their product in the range of
     * f16, and is divided out of the sum. */
    DEVICE void exponentiate(const int (&dots)[2][4], const float *scales, int position,
                             uint32_t (&weights)[2]) {
        float scores[4], inverses[4];
        UNROLLED
        for (int i = 0; i < 4; i++) {
            const int key = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
            const bool seen = (unsigned)(position + key - begin) < count;
            const float dot = dots[i / 2][i % 2] * 256 + dots[i / 2][2 + i % 2];
            float logarithm, inverse;
            asm("lg2.approx.ftz.f32 %0, %2; rcp.approx.ftz.f32 %1, %2;"
                : "=&f"(logarithm), "=f"(inverse)
                : "f"(scales[CHUNK_KEYS + key]));
            scores[i] = fmaf(dot, unit * scales[key], logarithm);
            scores[i] = seen ? scores[i] : -INFINITY;
            inverses[i] = seen ? inverse : 0;
        }
        raise_top(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3])));
        UNROLLED
        for (int i = 0; i < 4; i++) {
            scores[i] = fast_exp2(scores[i] - top);
            sum += scores[i] * inverses[i];
        }
        weights[0] = round_pair(scores[0], scores[1]);
        weights[1] = round_pair(scores[2], scores[3]);
    }

    /* Bytes 0 and 2 of a word, by way of the mantissa of 1024. */
    static DEVICE uint32_t widen(uint32_t word) {
        constexpr uint32_t ZEROS = 0x64806480;
        asm("lop3.b32 %0, %0, 0x00FF00FF, %1, 0x6A;" : "+r"(word) : "r"(ZEROS)); /* a & b ^ c */
        return bits_of(__hsub2(pair_of(word), pair_of(ZEROS)));
    }

    DEVICE void attend(const uint8_t *stage, int position) {
        const unsigned lane = lane_id();
        int dots[2][4] = {};
        UNROLLED
        for (int piece = 0; piece < PIECES; piece += 2) {
            uint32_t keys[4];
            load_matrices(keys,
                          stage + beyond(offset(lane / 16 * 8 + lane % 8, lane / 8 % 2), 0, piece));
            multiply_add_bytes(dots[0], queries[piece / 2], keys);
            multiply_add_bytes(dots[1], queries[piece / 2], keys + 2);
        }
        uint32_t codes[PIECES / 2][4], weights[2];
        UNROLLED
        for (int piece = 0; piece < PIECES; piece += 2)
            load_transposed(codes[piece / 2],
                            stage + beyond(offset(lane % 16, lane / 16), CHUNK_KEYS, piece));
        exponentiate(dots, (const float *)(stage + CODE_BYTES), position, weights);
        UNROLLED
        for (int piece = 0; piece < PIECES; piece++) {
            const uint32_t *two = codes[piece / 2] + piece % 2 * 2;
            const uint32_t values[] = {widen(two[0]), widen(two[0] >> 8), widen(two[1]),
                                       widen(two[1] >> 8)};
            multiply_add(results[piece], values, weights);
        }
    }

    /* Writes the results of the first `wanted` queries as they stand, for merging. */
    DEVICE void store_partials(int wanted, float *set) const {
        constexpr int FLOATS = SIZE + PARTIAL_EXTRA;
        const float total = reduce_lanes<4>(sum, sum_of());
        if (const int query = lane_id() / 4; query < wanted && lane_id() % 4 == 0)
            *(float2 *)(set + query * FLOATS + SIZE) = {top, total};
        UNROLLED
        for (int i = 0; i < 2 * PIECES; i++)
            if (const int query = lane_id() % 4 * 2 + i % 2; query < wanted)
                ((float2 *)(set + query * FLOATS))[i / 2 * 8 + lane_id() / 4] = {
                    results[i / 2][i % 2], results[i / 2][2 + i % 2]};
    }
};
