/* The KV cache's entries, addressed in words. A quad is four values, or half a unit. */

inline uint unit_words() {
    return INT8 != 0 ? 2u : 4u;
}

inline float4 load_quad(const device uint *entry, uint quad) {
    if (INT8 != 0)
        return float4(as_type<char4>(entry[quad]));
    return float4(((const device half4 *)entry)[quad]);
}

inline void norm_head(threadgroup float *head, uint size, const device float *gain, float epsilon,
                      uint lane) {
    float squares = 0.0f;
    for (uint i = lane; i < size; i += LANES)
        squares = fma(head[i], head[i], squares);
    float shrink = precise::rsqrt(simd_sum(squares) / float(size) + epsilon);
    for (uint i = lane; i < size; i += LANES)
        head[i] = head[i] * shrink * gain[i];
    simdgroup_barrier(mem_flags::mem_threadgroup);
}

inline void turn_head(threadgroup float *head, uint pairs, const device uint *turns, uint lane) {
    for (uint i = lane; i < pairs; i += LANES) {
        float cosine = as_type<float>(turns[2 * i]), sine = as_type<float>(turns[2 * i + 1]);
        float first = head[i], second = head[i + pairs];
        head[i] = first * cosine - second * sine;
        head[i + pairs] = second * cosine + first * sine;
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
}

/* `head` is padded with zeros to whole units. Returns the scale. */
inline float store_head(const threadgroup float *head, uint units, device uint *target, uint lane) {
    if (INT8 == 0) {
        for (uint i = lane; i < 4 * units; i += LANES) {
            half low = half(clamp(head[2 * i], -65504.0f, 65504.0f));
            half high = half(clamp(head[2 * i + 1], -65504.0f, 65504.0f));
            target[i] = as_type<uint>(half2(low, high));
        }
        return 1.0f;
    }
    float largest = 1e-30f;
    for (uint i = lane; i < 8 * units; i += LANES)
        largest = max(largest, abs(head[i]));
    float scale = simd_max(largest) / 127.0f;
    for (uint i = lane; i < 2 * units; i += LANES) {
        uint word = 0;
        UNROLLED for (uint j = 0; j < 4; j++) {
            int code = int(clamp(rint(head[4 * i + j] / scale), -127.0f, 127.0f));
            word |= (uint(code) & 0xFFu) << (8 * j);
        }
        target[i] = word;
    }
    return scale;
}

/* One simdgroup. `head` has room for SIZE floats, in whole units. */
kernel void heads(const device gpu_step &step [[buffer(0)]],
                  const device float *query_gain [[buffer(1)]],
                  const device float *key_gain [[buffer(2)]],
                  device float *rows [[buffer(3)]],
                  device uint *cache [[buffer(4)]],
                  constant gpu_heads &job [[buffer(8)]],
                  threadgroup float *head [[threadgroup(0)]],
                  uint3 group [[threadgroup_position_in_grid]],
                  uint lane [[thread_index_in_simdgroup]]) {
    bool is_query = group.x < job.query_heads;
    bool is_value = group.x >= job.query_heads + job.cache_heads;
    uint number = group.x - (is_query ? 0u : job.query_heads) - (is_value ? job.cache_heads : 0u);
    uint size = is_value ? job.value_size : job.key_size, units = divide_up(size, 8);
    uint column = is_query ? job.rows.column : is_value ? job.value_column : job.key_column;
    uint row = in_whole(step, group.y);
    device float *source = rows + row * job.rows.stride + column + number * size;
    for (uint i = lane; i < 8 * units; i += LANES)
        head[i] = i < size ? source[i] : 0.0f;
    simdgroup_barrier(mem_flags::mem_threadgroup);

    if (is_query && job.norms_queries != 0)
        norm_head(head, size, query_gain, job.query_epsilon, lane);
    if (!is_query && !is_value && job.norms_keys != 0)
        norm_head(head + job.key_norm_start, size - job.key_norm_start, key_gain, job.key_epsilon,
                  lane);
    if (!is_value && job.pairs != 0)
        turn_head(head, job.pairs, step_words(step, step.turns[job.rope] + 2 * row * job.pairs),
                  lane);
    if (is_query) {
        for (uint i = lane; i < size; i += LANES)
            source[i] = head[i];
        return;
    }

    uint key_units = divide_up(job.key_size, 8);
    uint all_units = key_units + divide_up(job.value_size, 8);
    uint slot = step_token(step, row)->slots[job.pool];
    device uint *entry =
        cache + (slot * job.cache_heads + number) * (all_units + INT8) * unit_words();
    float scale = store_head(head, units, entry + (is_value ? key_units * unit_words() : 0u), lane);
    bool owns_scale = lane == (is_value ? 1u : 0u) || (lane == 1 && job.value_size == 0);
    if (INT8 != 0 && owns_scale)
        entry[all_units * unit_words() + lane] = as_type<uint>(scale);
}
