/* Sampling without sorting. Each filter comes down to the lowest logit that it keeps, which is
 * found by narrowing a range of ranks. Thread i looks after tokens i, i + 256, and so on. */

constant constexpr uint SAMPLE_THREADS = 256;
constant constexpr uint SAMPLE_SIMDGROUPS = SAMPLE_THREADS / LANES;
constant constexpr uint SHORT_LIST = 16; /* logits that a thread can set aside */

/* A thread, and the room through which it meets the others. */
struct teammate {
    uint index, simdgroup, lane;
    threadgroup uint *room;
};

/* Gives each of the first lanes the word of one simdgroup, and the others `neutral`. */
inline uint exchange(const thread teammate &self, uint word, uint neutral) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (self.lane == 0)
        self.room[self.simdgroup] = word;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    return self.lane < SAMPLE_SIMDGROUPS ? self.room[self.lane] : neutral;
}

inline float group_sum(const thread teammate &self, float value) {
    return simd_sum(as_type<float>(exchange(self, as_type<uint>(simd_sum(value)), 0)));
}

inline uint group_max(const thread teammate &self, uint value) {
    return simd_max(exchange(self, simd_max(value), 0));
}

inline uint group_min(const thread teammate &self, uint value) {
    return ~group_max(self, ~value);
}

/* The higher rank wins, and of equals the lower token. A rank of 0 is no candidate. */
struct candidate {
    uint rank, token;
};

inline candidate better(candidate best, uint rank, uint token) {
    if (rank > best.rank) {
        best.rank = rank;
        best.token = token;
    }
    return best;
}

inline candidate group_best(const thread teammate &self, candidate own) {
    candidate best;
    best.rank = group_max(self, own.rank);
    best.token = group_min(self, own.rank == best.rank ? own.token : NOBODY);
    return best;
}

/* The best of a thread's own that `bar` beats. */
inline candidate own_best(const device float *logits, uint count, uint index, candidate bar) {
    candidate best = {0, NOBODY};
    for (uint token = index; token < count; token += SAMPLE_THREADS) {
        uint rank = rank_of(logits[token]);
        if (rank < bar.rank || (rank == bar.rank && token > bar.token))
            best = better(best, rank, token);
    }
    return best;
}

/* The logits that the filters judge. Once all that still matter are `listed`, the row is left. */
struct field {
    const device float *logits;
    threadgroup float *list; /* the thread's own, SAMPLE_THREADS apart */
    uint count;
    uint length; /* of the list */
    bool listed;
    float highest, sharpness;
};

/* For four ranks, how many logits are at or above each, or their mass. None is below `least`. */
inline float4 measure(const thread teammate &self, thread field &all, bool by_mass, uint least,
                      uint4 cuts) {
    float4 sums = float4(0.0f);
    uint end = all.listed ? all.length * SAMPLE_THREADS : all.count, found = 0;
    for (uint i = all.listed ? 0u : self.index; i < end; i += SAMPLE_THREADS) {
        float logit = all.listed ? all.list[i] : all.logits[i];
        uint rank = rank_of(logit);
        if (rank < least)
            continue;
        if (!all.listed && found < SHORT_LIST)
            all.list[found * SAMPLE_THREADS] = logit;
        found++;
        float weight = by_mass ? fade((logit - all.highest) * all.sharpness) : 1.0f;
        UNROLLED for (uint c = 0; c < 4; c++)
            sums[c] += rank >= cuts[c] ? weight : 0.0f;
    }
    if (!all.listed) {
        all.length = found;
        all.listed = group_max(self, found) <= SHORT_LIST;
    }
    UNROLLED for (uint c = 0; c < 4; c++)
        sums[c] = group_sum(self, sums[c]);
    return sums;
}

/* The highest rank, from `low` on, at or above which there is `wanted`. */
inline uint find_floor(const thread teammate &self, thread field &all, bool by_mass, float wanted,
                       uint low) {
    uint high = rank_of(all.highest);
    while (low < high) {
        uint stride = (high - low) / 5 + 1, least = low;
        uint4 cuts = uint4(low) + uint4(1u, 2u, 3u, 4u) * stride;
        float4 sums = measure(self, all, by_mass, least, cuts);
        uint passed = 0;
        UNROLLED for (uint c = 0; c < 4; c++)
            passed = sums[c] >= wanted && cuts[c] <= high ? c + 1 : passed;
        low = least + passed * stride;
        high = min(high, low + stride - 1);
    }
    return low;
}

/* `own_rank` is that of the thread's best. */
inline uint apply_filters(const thread teammate &self, thread field &all,
                          const device gpu_draw &draw, uint own_rank) {
    uint low = rank_of(GPU_BANNED) + 1;
    if (draw.top_k != 0 && draw.top_k < all.count) {
        /* Every thread has a logit as high as the worst of their best. */
        if (draw.top_k <= SAMPLE_THREADS)
            low = max(low, group_min(self, own_rank));
        low = find_floor(self, all, false, float(draw.top_k), low);
    }
    if (draw.top_p < 1.0f) {
        float total = measure(self, all, true, low, uint4(low)).x;
        low = find_floor(self, all, true, draw.top_p * total, low);
    }
    return max(low, rank_of(all.highest + draw.reach));
}

/* Gumbel noise, from the hash that backend/sampling.h defines. */
inline float noise_of(ulong key, uint token) {
    ulong bits = key + 0x9E3779B97F4A7C15ul * (ulong(token) + 1);
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ul;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBul;
    bits ^= bits >> 31;
    /* Near 1, a float holds the uniform number's distance from it better than the number. */
    bool near_one = (bits >> 63) != 0;
    bits = near_one ? ~bits : bits;
    float unit = 1.0f / 4294967296.0f;
    float distance = (float(uint(bits >> 32)) + float(uint(bits) | 1u) * unit) * unit;
    float logarithm = near_one ? log_of_one_plus(-distance) : precise::log(distance);
    return -precise::log(-logarithm);
}

inline uint draw_token(const thread teammate &self, thread field &all, const device gpu_draw &draw,
                       uint own_rank) {
    uint low = min(apply_filters(self, all, draw, own_rank), rank_of(all.highest));
    ulong key = (ulong(draw.noise_key[1]) << 32) | ulong(draw.noise_key[0]);
    candidate best = {0, NOBODY};
    for (uint token = self.index; token < all.count; token += SAMPLE_THREADS) {
        float logit = all.logits[token], ratio = (logit - all.highest) * all.sharpness;
        /* Noise lies between -4 and 45. */
        if (rank_of(logit) >= low && ratio > -50.0f)
            best = better(best, rank_of(ratio + noise_of(key, token)), token);
    }
    return group_best(self, best).token;
}

inline void adjust(const device gpu_step &step, const device gpu_draw &draw,
                   const device float *logits, device float *adjusted, uint count, uint index) {
    const device uint *mask = step_words(step, draw.mask);
    for (uint token = index; token < count; token += SAMPLE_THREADS) {
        bool allowed = draw.mask == 0 || ((mask[token / 32] >> (token % 32)) & 1u) != 0;
        adjusted[token] = allowed ? logits[token] : GPU_BANNED;
    }
    threadgroup_barrier(mem_flags::mem_device);
    const device gpu_change *changes = (const device gpu_change *)step_words(step, draw.changes);
    for (uint i = index; i < draw.change_count; i += SAMPLE_THREADS) {
        device float *target = adjusted + changes[i].token;
        if (*target <= GPU_BANNED || changes[i].bias <= GPU_BANNED) {
            *target = GPU_BANNED;
            continue;
        }
        float logit = *target + changes[i].bias;
        logit = logit > 0.0f ? logit / changes[i].penalty : logit * changes[i].penalty;
        *target = clamp(logit - changes[i].loss, GPU_BANNED, -GPU_BANNED);
    }
    threadgroup_barrier(mem_flags::mem_device);
}

/* Fills in the likeliest tokens. Returns the logarithm of the sum of exp(logit - highest). */
inline float list_likeliest(const thread teammate &self, const device float *logits, uint count,
                            candidate own, float highest, uint wanted, device gpu_result &result) {
    float total = 0.0f;
    for (uint token = self.index; token < count; token += SAMPLE_THREADS)
        total += fade(logits[token] - highest);
    total = precise::log(group_sum(self, total));
    for (uint i = 0; i < wanted; i++) {
        candidate best = group_best(self, own);
        if (own.token != best.token)
            continue;
        result.top[i].token = int(best.token);
        result.top[i].logprob = value_of_rank(best.rank) - highest - total;
        own = own_best(logits, count, self.index, best);
    }
    return total;
}

kernel void sample(const device gpu_step &step [[buffer(0)]],
                   device float *rows [[buffer(1)]],
                   device float *adjusted_rows [[buffer(2)]],
                   device gpu_result *results [[buffer(3)]],
                   constant gpu_sample &job [[buffer(8)]],
                   uint3 group [[threadgroup_position_in_grid]],
                   uint simdgroup [[simdgroup_index_in_threadgroup]],
                   uint lane [[thread_index_in_simdgroup]]) {
    threadgroup uint room[SAMPLE_SIMDGROUPS];
    threadgroup float lists[SHORT_LIST * SAMPLE_THREADS];
    teammate self = {simdgroup * LANES + lane, simdgroup, lane, room};
    const device gpu_draw &draw = ((const device gpu_draw *)step_words(step, step.draws))[group.y];
    device gpu_result &result = results[group.y];
    device float *logits = rows + row_start(job.logits, group.y);

    candidate own = {0, NOBODY};
    uint largest = 0; /* magnitude, in bits */
    for (uint token = self.index; token < job.count; token += SAMPLE_THREADS) {
        float logit = logits[token];
        if (job.soft_cap != 0.0f) {
            logit = job.soft_cap * precise::tanh(logit / job.soft_cap);
            logits[token] = logit;
        }
        largest = max(largest, as_type<uint>(logit) & 0x7FFFFFFFu);
        own = better(own, rank_of(logit), token);
    }
    threadgroup_barrier(mem_flags::mem_device);
    if (group_max(self, largest) >= 0x7F800000u) {
        if (self.index == 0)
            result.token = -1;
        return;
    }
    candidate best = group_best(self, own);
    float highest = value_of_rank(best.rank), total = 0.0f;
    if (draw.wants_logprob != 0 || draw.top_count != 0)
        total = list_likeliest(self, logits, job.count, own, highest, draw.top_count, result);

    uint chosen = uint(draw.token);
    if (draw.token < 0) {
        field all = {logits, lists + self.index, job.count, 0, false, highest, draw.sharpness};
        if (draw.mask != 0 || draw.change_count != 0) {
            device float *adjusted = adjusted_rows + group.y * job.logits.stride;
            adjust(step, draw, logits, adjusted, job.count, self.index);
            candidate unbeaten = {NOBODY, 0};
            own = own_best(adjusted, job.count, self.index, unbeaten);
            best = group_best(self, own);
            all.logits = adjusted;
            all.highest = value_of_rank(best.rank);
        }
        bool draws = draw.sharpness != 0.0f && abs(all.highest) < -GPU_BANNED;
        chosen = draws ? draw_token(self, all, draw, own.rank) : best.token;
    }
    if (self.index == 0) {
        result.token = int(chosen);
        result.logprob = logits[chosen] - highest - total;
    }
}
