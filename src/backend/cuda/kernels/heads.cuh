/* Heads on their way into attention, and chunks on their way in and out of the cache. */
#pragma once

#include "backend/cuda/kernels/activations.cuh"

/* One head, spread over a warp: item i of a lane is column 32 * i + lane. */
template <int SIZE> struct warp_head {
    static constexpr int ITEMS = SIZE / 32;
    float items[ITEMS];    /* until it is loaded, what each is multiplied by */
    float partners[ITEMS]; /* and what its partner in the rotation is */
    float squares;

    static DEVICE int partner_of(int column, int pairs) {
        return column < pairs ? column + pairs : column - pairs;
    }

    /* Needs nothing of the head itself. The norm is of the columns from `start` on. */
    DEVICE void plan(int size, const float *gain, int start, const float2 *turns, int pairs) {
        UNROLLED
        for (int i = 0; i < ITEMS; i++) {
            const int column = 32 * i + lane_id(), other = partner_of(column, pairs);
            const bool turning = column < 2 * pairs;
            float own_gain = gain && column < size && column >= start ? gain[column - start] : 1;
            float partner_gain = gain && turning && !start ? gain[other] : 1;
            float2 turn = turning ? __ldcg(turns + min(column, other)) : float2{1, 0};
            items[i] = own_gain * turn.x;
            partners[i] = partner_gain * (column < pairs ? -turn.y : turn.y);
        }
    }

    /* Loads a head, and applies the gain and the rotation. All of its loads are in flight at once,
     * as nothing here waits for the norm's sum. */
    DEVICE void load(const float *values, int size, int start, int pairs) {
        squares = 0;
        UNROLLED
        for (int i = 0; i < ITEMS; i++) {
            const int column = 32 * i + lane_id();
            const float own = column < size ? values[column] : 0;
            const float partner = column < 2 * pairs ? values[partner_of(column, pairs)] : 0;
            squares += column >= start ? own * own : 0;
            items[i] = own * items[i] + partner * partners[i];
        }
    }

    DEVICE void scale(const cuda_norm &norm, int size, int start, float factor) {
        float normed = factor;
        if (norm.gain)
            normed *=
                rsqrtf(__fdividef(reduce_lanes(squares, sum_of()), size - start) + norm.epsilon);
        UNROLLED
        for (int i = 0; i < ITEMS; i++)
            items[i] *= 32 * i + lane_id() >= start ? normed : factor;
    }

    DEVICE void store(half *target) const {
        UNROLLED
        for (int i = 0; i < ITEMS; i++) /* a NaN stays one */
            target[32 * i + lane_id()] =
                fabsf(items[i]) > 65504 ? copysignf(65504, items[i]) : items[i];
    }

    DEVICE void store_int8(int8_t *target, float *scale) const {
        int peak = __float_as_int(1e-20f); /* as integers, NaNs are the highest */
        UNROLLED
        for (int i = 0; i < ITEMS; i++)
            peak = max(peak, __float_as_int(items[i]) & 0x7FFFFFFF);
        const float step = __int_as_float(reduce_lanes(peak, highest_of())) * (1.0f / 127);
        const float inverse = __fdividef(1, step);
        UNROLLED
        for (int i = 0; i < ITEMS; i++)
            target[32 * i + lane_id()] = __float2int_rn(items[i] * inverse);
        if (lane_id() == 0)
            *scale = step;
    }
};

enum head_kind { HEAD_KEY, HEAD_VALUE, HEAD_QUERY };

DEVICE uint8_t *chunk_at(const cuda_attention &job, int block, int head) {
    return job.cache + ((size_t)block * job.heads + head) * job.chunk_bytes;
}

/* A head of one row: `head` counts among those of its kind. */
template <int SIZE> struct incoming_head : warp_head<SIZE> {
    int kind, head;
    const float *values;
    int size, pairs;
    float factor;
    cuda_norm own_norm;

    /* May come before await_earlier. */
    DEVICE void plan(const cuda_attention &job, int row, int position) {
        const bool query = kind == HEAD_QUERY, value = kind == HEAD_VALUE;
        values = query ? float_row(job.queries, row) : float_row(job.entries, row);
        values += value ? job.heads * job.key_size + head * job.value_size : head * job.key_size;
        size = value ? job.value_size : job.key_size;
        pairs = job.rope.turns && !value ? job.rope.pairs : 0;
        own_norm = norm(job);
        factor = query ? job.scale : 1;
        if (query && job.growth != 0)
            factor *= 1 + job.growth * __logf(1 + (position + job.lead) / job.period);
        warp_head<SIZE>::plan(size, own_norm.gain, norm_start(job),
                              (const float2 *)job.rope.turns + row * pairs, pairs);
    }

    DEVICE void load(const cuda_attention &job) {
        warp_head<SIZE>::load(values, size, norm_start(job), pairs);
    }

    DEVICE cuda_norm norm(const cuda_attention &job) const {
        return kind == HEAD_QUERY ? job.query_norm : kind == HEAD_KEY ? job.key_norm : cuda_norm{};
    }

    /* Of a latent head, only the value is normalized. */
    static DEVICE int norm_start(const cuda_attention &job) {
        return SIZE == LATENT_SIZE ? job.value_start : 0;
    }

    DEVICE void finish(const cuda_attention &job) {
        this->scale(own_norm, size, norm_start(job), factor);
    }

    DEVICE void store_in_cache(const cuda_attention &job, int slot) const {
        uint8_t *chunk = chunk_at(job, slot / CHUNK_KEYS, head);
        const int line = kind * CHUNK_KEYS + slot % CHUNK_KEYS;
        if (job.int8)
            this->store_int8((int8_t *)chunk + line * SIZE,
                             (float *)(chunk + CHUNK_KINDS(SIZE) * CHUNK_KEYS * SIZE) + line);
        else
            this->store((half *)chunk + line * SIZE);
    }
};

/* KEYS keys or values in shared memory, as f16 [SIZE / 64][KEYS][64], swizzled. */
template <int SIZE, int KEYS> struct key_tile {
    static constexpr int BYTES = KEYS * SIZE * sizeof(half), PIECES = SIZE / 8;

    static DEVICE int offset(int key, int piece) {
        return piece / 8 * KEYS * PACKED_ROW_BYTES + swizzled(key, piece % 8);
    }

    /* A warp starts to bring in a chunk's keys or values, or SPAN pieces of each from a multiple of
     * 8 on. Those from `valid` on become zeros, since even a weight of zero would not hide a stale
     * NaN. */
    template <int SPAN = PIECES>
    static DEVICE void fetch(const uint8_t *chunk, int kind, int valid, uint8_t *target,
                             int first_piece = 0) {
        constexpr int ROUNDS = CHUNK_KEYS * SPAN / 32, ROUND_KEYS = 32 / SPAN;
        const int lane = lane_id(), key = lane / SPAN, piece = lane % SPAN;
        const int first = (kind * CHUNK_KEYS + key) * PIECES + first_piece + piece;
        target += offset(0, first_piece);
        UNROLLED
        for (int i = 0; i < ROUNDS; i++)
            copy_async_or_zero(target + offset(key + i * ROUND_KEYS, piece),
                               (const uint4 *)chunk + first + i * ROUND_KEYS * PIECES,
                               key + i * ROUND_KEYS < valid);
    }

    /* The same from an 8-bit cache, in two steps. The codes of each 64 columns land in the first
     * half of the place that they will fill, and the scales behind the first of those. */
    static constexpr int CODE_BYTES = CHUNK_KEYS * 64;

    template <int SPAN>
    static DEVICE void fetch_codes(const uint8_t *chunk, int kind, uint8_t *target,
                                   int first_piece) {
        const int lane = lane_id();
        const uint8_t *codes =
            chunk + (kind * CHUNK_KEYS + lane / 4) * SIZE + first_piece * 8 + lane % 4 * 16;
        const float *scales = (const float *)(chunk + CHUNK_KINDS(SIZE) * CHUNK_KEYS * SIZE);
        target += offset(0, first_piece) + lane * 16;
        UNROLLED
        for (int i = 0; i < SPAN / 4; i++)
            copy_async(target + offset(0, i / 2 * 8) + i % 2 * CODE_BYTES / 2,
                       codes + i / 2 * 64 + i % 2 * 8 * SIZE);
        if (lane < CHUNK_KEYS / 4)
            copy_async(target + CODE_BYTES, scales + kind * CHUNK_KEYS + 4 * lane);
    }

    template <int SPAN> static DEVICE void widen(int valid, uint8_t *target, int first_piece) {
        const int lane = lane_id(), key = lane / 4, piece = lane % 4 * 2;
        uint4 codes[SPAN / 4];
        half2 scales[2];
        target += offset(0, first_piece);
        __syncwarp();
        UNROLLED
        for (int i = 0; i < SPAN / 4; i++)
            codes[i] = ((const uint4 *)(target + offset(0, i / 2 * 8)))[i % 2 * 32 + lane];
        UNROLLED
        for (int i = 0; i < 2; i++) {
            const float scale = ((const float *)(target + CODE_BYTES))[8 * i + key];
            scales[i] = __float2half2_rn(8 * i + key < valid ? 128 * scale : 0);
        }
        __syncwarp();
        UNROLLED
        for (int i = 0; i < SPAN / 4; i++) {
            uint8_t *rows = target + offset(i % 2 * 8, i / 2 * 8);
            *(uint4 *)(rows + offset(key, piece)) = widen(codes[i].x, codes[i].y, scales[i % 2]);
            *(uint4 *)(rows + offset(key, piece + 1)) =
                widen(codes[i].z, codes[i].w, scales[i % 2]);
        }
    }

    /* Eight codes, each divided by 128 by way of the mantissa of 8, and then scaled. */
    static DEVICE uint4 widen(uint32_t first, uint32_t second, half2 scale) {
        auto two = [&](uint32_t word, int bytes) {
            const half2 raised = pair_of(__byte_perm(word ^ 0x80808080, 0x48, bytes));
            return bits_of(__hmul2(__hsub2(raised, pair_of(0x48804880)), scale));
        };
        return {two(first, 0x4140), two(first, 0x4342), two(second, 0x4140), two(second, 0x4342)};
    }
};
