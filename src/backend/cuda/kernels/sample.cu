/* Sampling, as backend/sampling.h defines it. A block takes each row of logits. Filters become
 * thresholds, found on a shortlist of the highest logits whenever that is long enough. */
#include "backend/cuda/kernels/activations.cuh"
#include "backend/cuda/kernels/sample_arguments.h"

#define HASH_FUNCTION DEVICE
#include "base/hash.h"

typedef unsigned long long u64;

constexpr int SHORTLIST_CAPACITY = 4096;
constexpr float MASS_UNIT = 0x1p40f; /* sums of integers do not depend on their order */

/* Higher for a higher value, and then for a lower token. */
DEVICE u64 entry_of(float value, int token) {
    return (u64)rank_of(value) << 32 | ~(uint32_t)token;
}

DEVICE ingle_token_value pair_of_entry(u64 entry) {
    return {(int32_t) ~(uint32_t)entry, value_of(entry >> 32)};
}

/* All the tokens whose logits are at least `floor`. */
struct candidates {
    const float *values;
    const int *tokens; /* NULL: the whole vocabulary, in order */
    int count;
    float floor;

    /* Each thread visits its share, in order of token when that is the whole vocabulary. */
    template <class Visit> DEVICE void each(Visit visit) const {
        const int whole = tokens ? 0 : count / 4 * 4;
#pragma unroll 4
        for (int at = 4 * threadIdx.x; at < whole; at += 4 * SAMPLE_THREADS) {
            const float4 four = *(const float4 *)(values + at);
            visit(four.x, at), visit(four.y, at + 1), visit(four.z, at + 2), visit(four.w, at + 3);
        }
        for (int at = whole + threadIdx.x; at < count; at += SAMPLE_THREADS)
            visit(values[at], tokens ? tokens[at] : at);
    }

    template <class Weigh> DEVICE u64 total(float least, Weigh weigh) const {
        u64 sum = 0;
        each([&](float value, int) { sum += value >= least ? weigh(value) : 0; });
        return reduce_block(sum, sum_of());
    }

    /* The highest value from which up the weights come to `target`. */
    template <class Weigh> DEVICE float threshold(u64 target, float top, Weigh weigh) const {
        uint32_t low = rank_of(floor), high = rank_of(top);
        while (low < high) {
            const uint32_t middle = high - (high - low) / 2;
            if (total(value_of(middle), weigh) >= target)
                low = middle;
            else
                high = middle - 1;
        }
        return value_of(low);
    }
};

struct survey {
    ingle_token_value best;
    float own_top; /* of this thread's share */
    bool finite;

    DEVICE survey(const candidates &all) : own_top(-INFINITY) {
        int token = INT32_MAX;
        float nothing = 0;
        all.each([&](float value, int at) {
            nothing += value * 0;
            if (value > own_top)
                own_top = value, token = at;
        });
        best = pair_of_entry(reduce_block(entry_of(own_top, token), highest_of()));
        best.token = best.token < all.count ? best.token : 0;
        finite = __syncthreads_and(nothing == 0);
    }
};

/* The lowest of the tops of every four threads has at least 256 logits at or above it, and seldom
 * many thousands. If it has, the shortlist is the whole vocabulary. Banned tokens are left off it.
 */
DEVICE candidates shortlist(const candidates &all, const survey &found) {
    __shared__ float values[SHORTLIST_CAPACITY];
    __shared__ int tokens[SHORTLIST_CAPACITY], count;
    if (threadIdx.x == 0)
        count = 0;
    const uint32_t rank = reduce_lanes<4>(rank_of(found.own_top), highest_of());
    const float floor = value_of(~reduce_block(~rank, highest_of()));
    all.each([&](float value, int token) {
        const int at =
            value >= floor && value > -INFINITY ? atomicAdd(&count, 1) : SHORTLIST_CAPACITY;
        if (at < SHORTLIST_CAPACITY)
            values[at] = value, tokens[at] = token;
    });
    __syncthreads();
    return count <= SHORTLIST_CAPACITY ? candidates{values, tokens, count, floor} : all;
}

DEVICE float log_total(const candidates &all, float top) {
    const u64 mass =
        all.total(-INFINITY, [&](float value) -> u64 { return __expf(value - top) * MASS_UNIT; });
    return logf(mass * (1 / MASS_UNIT));
}

DEVICE void list_top(const candidates &few, int count, float top, float total, gpu_result &result) {
    u64 previous = ~0ull;
    for (int i = 0; i < count; i++) {
        u64 best = 0;
        few.each([&](float value, int token) {
            const u64 entry = entry_of(value, token);
            best = entry < previous ? max(best, entry) : best;
        });
        previous = reduce_block(best, highest_of());
        const ingle_token_value found = pair_of_entry(previous);
        if (threadIdx.x == 0)
            result.top[i] = {found.token, found.value - top - total};
    }
}

/* Calls `visit` once for each token that is in the history from `start` on. */
template <class Visit>
DEVICE void each_seen(const cuda_draw &draw, int start, uint32_t *seen, int words, Visit visit) {
    for (int at = threadIdx.x; at < words; at += SAMPLE_THREADS)
        seen[at] = 0;
    __syncthreads();
    for (int at = start + threadIdx.x; at < draw.history_count; at += SAMPLE_THREADS) {
        const int token = draw.history[at];
        if (!(atomicOr(seen + token / 32, 1u << token % 32) >> token % 32 & 1))
            visit(token);
    }
    __syncthreads();
}

DEVICE void adjust(const cuda_draw &draw, const candidates &all, float *logits, uint32_t *seen) {
    const ingle_sampling &settings = draw.settings;
    const int words = div_up(all.count, 32);
    const bool is_masked = draw.mask != nullptr;
    for (int at = threadIdx.x; is_masked && at < words; at += SAMPLE_THREADS)
        seen[at] = draw.mask[at]; /* so that each word crosses the bus once */
    __syncthreads();
    all.each([&](float value, int token) {
        logits[token] = !is_masked || seen[token / 32] >> token % 32 & 1 ? value : -INFINITY;
    });
    __syncthreads();
    for (size_t at = threadIdx.x; at < settings.logit_bias_count; at += SAMPLE_THREADS)
        atomicAdd(logits + settings.logit_bias[at].token, settings.logit_bias[at].value);
    const float penalty = settings.repetition_penalty;
    if (penalty != 1)
        each_seen(draw, 0, seen, words, [&](int token) {
            const float value = __ldcg(logits + token);
            logits[token] = value < 0 ? value * penalty : value / penalty;
        });
    if (settings.presence_penalty != 0)
        each_seen(draw, draw.answer_start, seen, words,
                  [&](int token) { atomicAdd(logits + token, -settings.presence_penalty); });
    __syncthreads();
    if (settings.frequency_penalty != 0)
        for (int at = draw.answer_start + threadIdx.x; at < draw.history_count;
             at += SAMPLE_THREADS)
            atomicAdd(logits + draw.history[at], -settings.frequency_penalty);
    __threadfence();
    __syncthreads();
}

/* The tokens that the filters keep are those of the result that are at least its floor. */
DEVICE candidates filter(const ingle_sampling &settings, const candidates &all,
                         const survey &found) {
    const bool top_k = settings.top_k > 0 && settings.top_k < all.count;
    if (!top_k && settings.top_p >= 1 && settings.min_p <= 0)
        return all;
    const candidates few = shortlist(all, found);
    const float top = found.best.value, sharpness = fminf(1 / settings.temperature, 1e38f);
    float floor = -INFINITY;
    auto holding = [&](float least) { return least >= few.floor ? few : all; };
    if (top_k)
        floor = (settings.top_k <= few.count || few.floor == -INFINITY ? few : all)
                    .threshold(settings.top_k, top, [](float) -> u64 { return 1; });
    if (settings.top_p < 1) {
        auto mass = [&](float value) -> u64 {
            return __expf((value - top) * sharpness) * MASS_UNIT;
        };
        const u64 target = ceil(holding(floor).total(floor, mass) * (double)settings.top_p);
        const bool enough = few.total(floor, mass) >= target;
        floor = max(floor, (enough ? few : all).threshold(target, top, mass));
    }
    if (settings.min_p > 0)
        floor = max(floor, top + settings.temperature * logf(settings.min_p));
    candidates kept = holding(floor);
    kept.floor = floor;
    return kept;
}

/* One minus a token's uniform number, which is exact where that is near one. */
DEVICE float uniform_gap(u64 bits) {
    return (~bits | 1) * 0x1p-64f;
}

DEVICE float noise_of(u64 bits) {
    return -logf(bits >> 63 ? -log1pf(-uniform_gap(bits)) : -logf((bits | 1) * 0x1p-64f));
}

DEVICE int draw_token(const cuda_draw &draw, const candidates &all, const survey &found) {
    const ingle_token_value top = found.best;
    if (draw.settings.temperature == 0 || !isfinite(top.value))
        return top.token;
    const candidates kept = filter(draw.settings, all, found);
    const float sharpness = fminf(1 / draw.settings.temperature, 1e38f);
    ingle_token_value best = {top.token, noise_of(hash_add(draw.noise_key, top.token))};
    kept.each([&](float value, int token) {
        const u64 bits = hash_add(draw.noise_key, token);
        const float ratio = (value - top.value) * sharpness;
        /* The noise is below -log(gap), which rules most tokens out cheaply. */
        if (value < kept.floor || ratio - __logf(uniform_gap(bits)) + 0.01f < best.value)
            return;
        const float score = ratio + noise_of(bits);
        if (score > best.value)
            best = {token, score};
    });
    return pair_of_entry(reduce_block(entry_of(best.value, best.token), highest_of())).token;
}

KERNEL(SAMPLE_THREADS) sample(const __grid_constant__ cuda_sample job) {
    const int row = blockIdx.x, count = job.logits.width;
    const cuda_list draws = job.step->draws;
    __shared__ cuda_draw draw;
    if (row < draws.count && threadIdx.x == 0)
        draw = step_array<cuda_draw>(job.step, draws.offset)[row];
    __syncthreads();
    start_in_turn();
    if (row >= draws.count)
        return;
    const float *logits = float_row(job.logits, row);
    candidates all = {logits, nullptr, count, -INFINITY};
    survey found(all);
    gpu_result &result = job.results[row];
    if (!found.finite) {
        if (threadIdx.x == 0)
            result.token = -1;
        return;
    }
    const float top = found.best.value;
    const float total = draw.wants_logprob || draw.top_count ? log_total(all, top) : 0;
    if (draw.top_count)
        list_top(shortlist(all, found), draw.top_count, top, total, result);
    if (draw.mask || draw.history_count || draw.settings.logit_bias_count) {
        float *adjusted = job.adjusted + (size_t)row * job.logits.pitch;
        adjust(draw, all, adjusted, job.seen + row * div_up(count, 32));
        all.values = adjusted;
        found = survey(all);
    }
    const int token = draw.token < 0 ? draw_token(draw, all, found) : draw.token;
    if (threadIdx.x == 0) {
        result.token = token;
        if (draw.wants_logprob)
            result.logprob = logits[token] - top - total;
    }
}
