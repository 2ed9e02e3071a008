/* How a streaming kernel brings its inputs into shared memory, packed. All that can be done before
 * the inputs are there is, since every instruction after that delays the whole step. */
#pragma once

#include "backend/cuda/kernels/activations.cuh"
#include "backend/cuda/kernels/stream_arguments.h"

/* Sums ROWS values over a warp. A lane gets the sum of row lane % ROWS. */
template <int ROWS> DEVICE float sum_rows(const float (&values)[ROWS]) {
    float own[ROWS];
    UNROLLED
    for (int i = 0; i < ROWS; i++)
        own[i] = values[i];
    UNROLLED
    for (int distance = 1; distance < 32; distance *= 2) {
        const bool is_upper = lane_id() & distance;
        UNROLLED
        for (int i = 0; i < ROWS / distance / 2; i++)
            own[i] = (is_upper ? own[2 * i + 1] : own[2 * i]) +
                     __shfl_xor_sync(ALL_LANES, is_upper ? own[2 * i] : own[2 * i + 1], distance);
        if (distance >= ROWS)
            own[0] += __shfl_xor_sync(ALL_LANES, own[0], distance);
    }
    return own[0];
}

/* Rows of floats, perhaps with a norm. A thread keeps its first columns in registers, and reads any
 * others twice. */
struct float_inputs {
    static constexpr int KEPT = STREAM_KEPT_FOURS;
    const cuda_rows &rows;
    const cuda_norm &norm;
    const float *first; /* row */
    float4 gains[KEPT];

    static DEVICE int column_of(int turn) {
        return (turn * blockDim.x + threadIdx.x) * 4;
    }

    DEVICE float4 gain_at(int column) const {
        return norm.gain && column < rows.width ? __ldcg((const float4 *)(norm.gain + column))
                                                : float4{1, 1, 1, 1};
    }

    DEVICE void load_gains() {
        UNROLLED
        for (int i = 0; i < KEPT; i++)
            gains[i] = gain_at(column_of(i));
        if (const int further = column_of(KEPT); norm.gain && further < rows.width)
            prefetch(norm.gain + further);
    }

    /* Rows past the last of `tokens` are zeros. */
    template <int ROWS> DEVICE void load(int column, int tokens, float4 (&fours)[ROWS]) const {
        UNROLLED
        for (int i = 0; i < ROWS; i++)
            fours[i] = column < rows.width && (i < 3 || i < tokens)
                           ? __ldcg((const float4 *)(first + i * rows.pitch + column))
                           : float4{};
    }

    template <int ROWS>
    DEVICE void weigh(int column, float4 gain, float4 (&fours)[ROWS], float *squares) const {
        UNROLLED
        for (int i = 0; i < ROWS; i++) {
            float4 &x = fours[i];
            if (rows.width % 4)
                x = {x.x, column + 1 < rows.width ? x.y : 0, column + 2 < rows.width ? x.z : 0,
                     column + 3 < rows.width ? x.w : 0};
            squares[i] = fmaf(x.x, x.x, fmaf(x.y, x.y, fmaf(x.z, x.z, fmaf(x.w, x.w, squares[i]))));
            x = {x.x * gain.x, x.y * gain.y, x.z * gain.z, x.w * gain.w};
        }
    }

    /* `room` is shared memory for a float of each row and warp. `meanwhile` is called while the
     * first loads are on their way, and `after` follows a barrier. */
    template <int ROWS, class Meanwhile, class After>
    DEVICE void stage(uint8_t *staged, int tokens, float *room, Meanwhile meanwhile,
                      After after) const {
        const int padded = (rows.width + TILE_COLUMNS - 1) & -TILE_COLUMNS, lane = lane_id();
        float4 kept[KEPT][ROWS], further[ROWS];
        float squares[ROWS] = {}, scales[ROWS];
        UNROLLED
        for (int i = 0; i < KEPT; i++)
            load(column_of(i), tokens, kept[i]);
        meanwhile();
        UNROLLED
        for (int i = 0; i < KEPT; i++)
            weigh(column_of(i), gains[i], kept[i], squares);
#pragma unroll 1
        for (int turn = KEPT; norm.gain && column_of(turn) < rows.width; turn++) {
            load(column_of(turn), tokens, further);
            weigh(column_of(turn), {}, further, squares);
        }
        const float own = sum_rows(squares);
        if (lane < ROWS)
            room[threadIdx.x / 32 * ROWS + lane] = own;
        __syncthreads();
        after();
        const int count = blockDim.x / 32 * ROWS;
        float total = lane < count ? room[lane] : 0;
        if (ROWS > 2)
            total += lane + 32 < count ? room[lane + 32] : 0;
        UNROLLED
        for (int distance = ROWS; distance < 32; distance *= 2)
            total += __shfl_xor_sync(ALL_LANES, total, distance);
        const float scale =
            PACKED_SCALE * (norm.gain ? rsqrtf(__fdividef(total, rows.width) + norm.epsilon) : 1);
        UNROLLED
        for (int i = 0; i < ROWS; i++)
            scales[i] = ROWS == 1 ? scale : __shfl_sync(ALL_LANES, scale, i);
        auto store = [&](unsigned column, const float4 *fours) {
            const unsigned at = column / TILE_COLUMNS * tokens * PACKED_ROW_BYTES +
                                threadIdx.x % 16 * sizeof(uint2);
            UNROLLED
            for (int i = 0; i < ROWS; i++)
                if (column < padded && (i < 3 || i < tokens))
                    *(uint2 *)(staged + (at ^ i * 16) + i * PACKED_ROW_BYTES) = {
                        round_pair(fours[i].x * scales[i], fours[i].y * scales[i]),
                        round_pair(fours[i].z * scales[i], fours[i].w * scales[i])};
        };
        UNROLLED
        for (int i = 0; i < KEPT; i++)
            store(column_of(i), kept[i]);
#pragma unroll 1
        for (int turn = KEPT; column_of(turn) < padded; turn++) {
            load(column_of(turn), tokens, further);
            weigh(column_of(turn), gain_at(column_of(turn)), further, squares);
            store(column_of(turn), further);
        }
    }
};

/* Starts to copy `depth` tiles' worth of packed rows. */
DEVICE void copy_packed(const uint8_t *source, int pitch, int depth, int tokens, uint8_t *staged) {
    const int shift = 35 - __clz(tokens - 1), piece = threadIdx.x & ((1 << shift) - 1);
    const int first = threadIdx.x >> shift, step = blockDim.x >> shift;
    const uint4 *from = (const uint4 *)source + first * pitch * 8 + piece;
    uint4 *to = (uint4 *)staged + first * tokens * 8 + piece;
#pragma unroll 1
    for (int tile = piece < tokens * 8 ? first : depth; tile < depth;
         tile += step, from += step * pitch * 8, to += step * tokens * 8)
        copy_async(to, from);
}
