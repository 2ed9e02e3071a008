/* One token times 4-bit affine weights, as integers, which takes under half of the instructions.
 *
 * Inputs are rounded to 16 bits, with a unit for every 128. A run of four tiles is bytes
 * [tile][high, low][q][step][4], in the order of a word's codes, and then [tile][unit, the sum of
 * its inputs]. */
#pragma once

#include "backend/cuda/kernels/activations.cuh"
#include "backend/cuda/kernels/levels.cuh"
#include "backend/cuda/kernels/stream_arguments.h"

constexpr int INTEGER_TERMS_AT = INTEGER_TILES * PACKED_ROW_BYTES;

/* Every tile meets the inputs of all four, and lane 4g + q keeps the sums of tile q. */
struct integer_sums {
    static constexpr int TILES = INTEGER_TILES, TILE_BYTES = plane_bytes(4) + TILE_ROWS * 4;
    float totals[2] = {};

    static DEVICE int input_offset(int) {
        return lane_id() * 16;
    }

    static DEVICE void multiply(int (&sums)[4], uint2 codes, uint2 inputs) {
        constexpr uint32_t EVEN = 0x0F0F0F0F;
        asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
            : "r"(codes.x & EVEN), "r"(codes.x & ~EVEN), "r"(codes.y & EVEN), "r"(codes.y & ~EVEN),
              "r"(inputs.x), "r"(inputs.y));
    }

    DEVICE void add(const uint8_t *start, int, const uint8_t *, uint2, const uint8_t *inputs) {
        const int lane = lane_id(), own = lane % TILES;
        const uint4 bytes = *(const uint4 *)inputs;
        const float2 terms = *(const float2 *)(inputs - lane * 16 + INTEGER_TERMS_AT + own * 8);
        const uint2 header = ((const uint2 *)(start + own * TILE_BYTES + plane_bytes(4)))[lane / 4];
        int even = 0, odd = 0;
        UNROLLED
        for (int tile = 0; tile < TILES; tile++) {
            const uint4 codes = ((const uint4 *)(start + tile * TILE_BYTES))[lane];
            int sums[4] = {};
            multiply(sums, {codes.x, codes.y}, {bytes.x, bytes.y});
            multiply(sums, {codes.z, codes.w}, {bytes.z, bytes.w});
            if (tile == 0 || tile == own)
                even = sums[0] * 256 + sums[1], odd = sums[2] * 256 + sums[3];
        }
        const float2 scales = __half22float2(pair_of(header.x));
        const float2 biases = __half22float2(pair_of(header.y));
        totals[0] = fmaf(even, scales.x * terms.x, fmaf(biases.x, terms.y, totals[0]));
        totals[1] = fmaf(odd, scales.y * terms.x, fmaf(biases.y, terms.y, totals[1]));
    }

    DEVICE float own(int i) const {
        return totals[i / 2];
    }
};

/* In each turn a thread has the four columns of one word of codes. A norm's gain is applied here,
 * but its scale only to the results, so no warp waits for another. */
struct integer_inputs {
    static constexpr int KEPT = STREAM_KEPT_FOURS, PACKED_KEPT = 8;
    const cuda_rows &rows;
    const cuda_norm &norm;
    const uint8_t *first;
    uint8_t *staged;
    const int depth, first_tile = threadIdx.x / 16, tiles = STREAM_MAX_THREADS / 16;
    const int first_column = threadIdx.x / 4 * 16 + threadIdx.x % 4 * 2;
    const int turns =
        uniform((unsigned)(depth - first_tile + tiles - 1) / (STREAM_MAX_THREADS / 16));
    float4 gains[KEPT];

    DEVICE float4 load_floats(const float *row, int turn) const {
        const float2 *own = (const float2 *)(row + first_column + turn * tiles * TILE_COLUMNS);
        const float2 low = __ldcg(own), high = __ldcg(own + 4);
        return {low.x, low.y, high.x, high.y};
    }

    DEVICE float4 gain_of(int turn) const {
        return norm.gain ? load_floats(norm.gain, turn) : float4{1, 1, 1, 1};
    }

    DEVICE void load_gains() {
        UNROLLED
        for (int i = 0; i < KEPT; i++)
            if (i < turns)
                gains[i] = gain_of(i);
    }

    /* A NaN is passed on by the sum. */
    DEVICE void store(int turn, float4 x) const {
        constexpr float HIGHEST = 127 * 256;
        const float own =
            fmaxf(fmaxf(fmaxf(fabsf(x.x), 1e-20f), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w)));
        const float peak = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(own)));
        const float sum = reduce_lanes<16>((x.x + x.y) + (x.z + x.w), sum_of());
        float inverse;
        asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(peak * (1 / HIGHEST)));
        /* The low 16 bits of the sum are the integer plus 128, so that its low byte is signed. */
        auto round = [&](float value, float other) {
            return __byte_perm(__float_as_uint(fmaf(value, inverse, 0x1.8p23f + 128)),
                               __float_as_uint(fmaf(other, inverse, 0x1.8p23f + 128)), 0x5140);
        };
        const uint32_t evens = round(x.x, x.z), odds = round(x.y, x.w);
        const unsigned tile = threadIdx.x / 16 % INTEGER_TILES, thread = threadIdx.x % 16;
        uint8_t *run = staged + (threadIdx.x / 64 + turn * (tiles / INTEGER_TILES)) *
                                    INTEGER_TILES * INTEGER_TILE_BYTES;
        uint32_t *words = (uint32_t *)(run + tile * PACKED_ROW_BYTES) + thread % 4 * 4 + thread / 4;
        words[0] = __byte_perm(evens, odds, 0x7632);
        words[16] = __byte_perm(evens, odds, 0x5410) ^ 0x80808080;
        if (thread == 0)
            ((float2 *)(run + INTEGER_TERMS_AT))[tile] = {peak * (SUBNORMAL_UNIT / HIGHEST), sum};
    }

    /* Returns the warp's sum of squares. `meanwhile` is called while loads are on their way. */
    template <class Meanwhile> DEVICE float stage_floats(Meanwhile meanwhile) const {
        float4 kept[KEPT];
        float squares = 0;
        auto weigh = [&](int turn, float4 x, float4 gain) {
            squares = fmaf(x.x, x.x, fmaf(x.y, x.y, fmaf(x.z, x.z, fmaf(x.w, x.w, squares))));
            store(turn, {x.x * gain.x, x.y * gain.y, x.z * gain.z, x.w * gain.w});
        };
        UNROLLED
        for (int i = 0; i < KEPT; i++)
            if (i < turns)
                kept[i] = load_floats((const float *)first, i);
        meanwhile();
        UNROLLED
        for (int i = 0; i < KEPT; i++)
            if (i < turns)
                weigh(i, kept[i], gains[i]);
#pragma unroll 1
        for (int turn = KEPT; turn < turns; turn++)
            weigh(turn, load_floats((const float *)first, turn), gain_of(turn));
        return reduce_lanes(squares, sum_of());
    }

    DEVICE void stage_packed() const {
        const int stride = rows.pitch * PACKED_ROW_BYTES;
        const uint8_t *source = first + first_tile * stride + first_column % TILE_COLUMNS * 2;
#pragma unroll 1
        for (int turn = 0; turn < turns; turn += PACKED_KEPT) {
            uint2 kept[PACKED_KEPT];
            UNROLLED
            for (int i = 0; i < PACKED_KEPT && turn + i < turns; i++, source += tiles * stride)
                kept[i] = {__ldcg((const uint32_t *)source), __ldcg((const uint32_t *)source + 4)};
            UNROLLED
            for (int i = 0; i < PACKED_KEPT && turn + i < turns; i++) {
                const float2 low = __half22float2(pair_of(kept[i].x));
                const float2 high = __half22float2(pair_of(kept[i].y));
                store(turn + i, {low.x, low.y, high.x, high.y});
            }
        }
    }
};
