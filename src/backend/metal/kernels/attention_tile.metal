/* Attention for 8 or 16 queries on simdgroup matrices, 32 keys at a time. A simdgroup scores 8 of
 * the keys; eight threads take each query's softmax; and then a simdgroup sums its own strips of 16
 * columns of the values. Keys and values become floats on a small stage that each has to itself. */

constant constexpr uint TILE_KEYS = 32;
constant constexpr uint STAGE_FLOATS = 8 * LANES;
constant constexpr uint SIMD_STRIPS = 8; /* values of up to 512 columns */

/* Lane i puts a unit, or zeros, in floats 8i to 8i + 7. */
inline void stage_unit(threadgroup float4 *stage, const device uint *entry, uint unit, uint end,
                       uint which, uint lane) {
    float4 low = float4(0.0f), high = float4(0.0f);
    if (unit < end) {
        low = load_quad(entry, 2 * unit) * entry_scale(entry, which);
        high = load_quad(entry, 2 * unit + 1) * entry_scale(entry, which);
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    stage[2 * lane] = low;
    stage[2 * lane + 1] = high;
    simdgroup_barrier(mem_flags::mem_threadgroup);
}

/* Four lanes fetch each key. Fills 8 columns of `scores`, which is [query][key]. */
inline void score_tile(const threadgroup float *queries, const device uint *entry,
                       threadgroup float4 *stage, threadgroup float *scores, uint lane) {
    simdgroup_float8x8 sums[2];
    UNROLLED for (uint b = 0; b < 2; b++)
        sums[b] = make_filled_simdgroup_matrix<float, 8>(0.0f);
    for (uint first = 0; first < KEY_UNITS; first += 4) {
        stage_unit(stage, entry, first + lane % 4, KEY_UNITS, 0, lane);
        UNROLLED for (uint i = 0; i < 4; i++) {
            if (first + i >= KEY_UNITS)
                continue;
            simdgroup_float8x8 keys, some;
            simdgroup_load(keys, (threadgroup float *)stage + 8 * i, 32, ulong2(0, 0), true);
            UNROLLED for (uint b = 0; b < 2; b++) {
                if (8 * b >= QUERIES)
                    continue;
                simdgroup_load(some, queries + 8 * (b * 8 * KEY_UNITS + first + i), 8 * KEY_UNITS);
                simdgroup_multiply_accumulate(sums[b], some, keys, sums[b]);
            }
        }
    }
    UNROLLED for (uint b = 0; b < 2; b++)
        simdgroup_store(sums[b], scores + 8 * b * TILE_KEYS, TILE_KEYS);
}

/* Each of these combines eight neighbouring lanes. */
inline float max_of_eight(float value) {
    UNROLLED for (ushort mask = 1; mask < 8; mask *= 2)
        value = max(value, simd_shuffle_xor(value, mask));
    return value;
}

inline float sum_of_eight(float value) {
    UNROLLED for (ushort mask = 1; mask < 8; mask *= 2)
        value += simd_shuffle_xor(value, mask);
    return value;
}

/* Adds 16 keys' values to the sums of one strip, which are [8 queries][8 columns]. Two lanes fetch
 * each value. */
inline void weigh_strip(thread simdgroup_float8x8 *sums, const threadgroup float *weights,
                        const device uint *entry, uint strip, threadgroup float4 *stage,
                        uint lane) {
    uint unit = VALUE_START + 2 * strip + lane % 2;
    stage_unit(stage, entry, unit, VALUE_START + VALUE_UNITS, 1, lane);
    UNROLLED for (uint k = 0; k < 2; k++) {
        simdgroup_float8x8 values[2], shares;
        UNROLLED for (uint c = 0; c < 2; c++)
            simdgroup_load(values[c], (threadgroup float *)stage + 8 * (16 * k + c), 16);
        UNROLLED for (uint b = 0; b < 2; b++) {
            if (8 * b >= QUERIES)
                continue;
            simdgroup_load(shares, weights + 8 * (b * TILE_KEYS + k), TILE_KEYS);
            UNROLLED for (uint c = 0; c < 2; c++)
                simdgroup_multiply_accumulate(sums[2 * b + c], shares, values[c], sums[2 * b + c]);
        }
    }
}

/* A diagonal matrix scales each row, whatever lanes hold it. */
inline void shrink_strip(thread simdgroup_float8x8 *sums, const threadgroup float *diagonals) {
    UNROLLED for (uint b = 0; b < 2; b++) {
        if (8 * b >= QUERIES)
            continue;
        simdgroup_float8x8 diagonal;
        simdgroup_load(diagonal, diagonals + 64 * b, 8);
        UNROLLED for (uint c = 0; c < 2; c++)
            simdgroup_multiply(sums[2 * b + c], diagonal, sums[2 * b + c]);
    }
}

/* `room` is [query][8 * KEY_UNITS]. */
kernel void attend_tile(const device gpu_step &step [[buffer(0)]],
                        const device float *sinks [[buffer(1)]],
                        const device uint *cache [[buffer(2)]],
                        const device float *queries [[buffer(3)]],
                        device float *output [[buffer(4)]],
                        device float *partials [[buffer(5)]],
                        constant gpu_attend &job [[buffer(8)]],
                        threadgroup float *room [[threadgroup(0)]],
                        uint3 group [[threadgroup_position_in_grid]],
                        uint simdgroup [[simdgroup_index_in_threadgroup]],
                        uint lane [[thread_index_in_simdgroup]]) {
    threadgroup float4 stages[4][STAGE_FLOATS / 4];
    threadgroup float4 scores[16 * TILE_KEYS / 4];
    threadgroup float diagonals[2 * 64];
    threadgroup float highs[16];
    threadgroup float totals[16];
    portion work = find_portion(step, job, group.x, group.y, group.z);
    load_queries(job, work, queries, room, 8 * KEY_UNITS, 1, simdgroup, lane);

    threadgroup float4 *stage = stages[simdgroup];
    uint index = simdgroup * LANES + lane, query = index / 8;
    gpu_reach seen = reach_of(step, job, work, query);
    uint first = seen.first, end = min(seen.last + 1, work.end_key);
    float highest = GPU_BANNED, total = 0.0f;
    simdgroup_float8x8 sums[SIMD_STRIPS][4];
    UNROLLED for (uint i = 0; i < 4 * SIMD_STRIPS; i++)
        sums[i / 4][i % 4] = make_filled_simdgroup_matrix<float, 8>(0.0f);

    for (uint base = work.first_key; base < work.end_key; base += TILE_KEYS) {
        score_tile(room, cache + find_entry(step, job, work, base + index / 4), stage,
                   (threadgroup float *)scores + 8 * simdgroup, lane);
        threadgroup_barrier(mem_flags::mem_threadgroup);

        float4 own = scores[index];
        uint key = base + index % 8 * 4;
        UNROLLED for (uint i = 0; i < 4; i++)
            own[i] += distance_bias(job, work, sinks, query, key + i);
        float top = highest;
        UNROLLED for (uint i = 0; i < 4; i++)
            top = key + i >= first && key + i < end ? max(top, own[i]) : top;
        top = max_of_eight(top);
        UNROLLED for (uint i = 0; i < 4; i++)
            own[i] = key + i >= first && key + i < end ? fade(own[i] - top) : 0.0f;
        float shrink = fade(highest - top);
        total = fma(total, shrink, sum_of(own));
        highest = top;
        scores[index] = own;
        diagonals[index] = index % 8 == query % 8 ? shrink : 0.0f;
        threadgroup_barrier(mem_flags::mem_threadgroup);

        uint entries[2];
        UNROLLED for (uint h = 0; h < 2; h++)
            entries[h] = find_entry(step, job, work, base + 16 * h + lane / 2);
        UNROLLED for (uint n = 0; n < SIMD_STRIPS; n++) {
            uint strip = 4 * n + simdgroup;
            if (8 * n >= VALUE_UNITS || 2 * strip >= VALUE_UNITS)
                continue;
            shrink_strip(sums[n], diagonals);
            UNROLLED for (uint h = 0; h < 2; h++)
                weigh_strip(sums[n], (threadgroup float *)scores + 16 * h, cache + entries[h],
                            strip, stage, lane);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    total = sum_of_eight(total);
    if (index % 8 == 0) {
        highs[query] = highest;
        totals[query] = total;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    threadgroup float *results = (threadgroup float *)stage; /* [query][column of the strip] */
    UNROLLED for (uint n = 0; n < SIMD_STRIPS; n++) {
        uint strip = 4 * n + simdgroup;
        if (8 * n >= VALUE_UNITS || 2 * strip >= VALUE_UNITS)
            continue;
        UNROLLED for (uint i = 0; i < 4; i++)
            simdgroup_store(sums[n][i], results + i / 2 * 8 * 16 + i % 2 * 8, 16);
        simdgroup_barrier(mem_flags::mem_threadgroup);
        for (uint i = lane; i < 16 * work.count; i += LANES)
            deliver(job, work, sinks, output, partials, i / 16, 16 * strip + i % 16, highs[i / 16],
                    totals[i / 16], results[i]);
        simdgroup_barrier(mem_flags::mem_threadgroup);
    }
}
