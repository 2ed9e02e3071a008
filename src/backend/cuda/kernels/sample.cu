/* Sampling, as backend/sampling.h defines it. A block takes each row of logits, and sorts nothing.
 * top_k becomes a threshold, found on a shortlist of the highest logits whenever that is long
 * enough; top_p is tested on the token that was drawn. */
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
    int first; /* a multiple of 4; those before it are left out */

    /* Each thread visits its share, in order of token when that is the whole vocabulary. */
    template <class Visit> DEVICE void each(Visit visit) const {
        const int whole = tokens ? 0 : count / 4 * 4;
#pragma unroll 4
        for (int at = first + 4 * threadIdx.x; at < whole; at += 4 * SAMPLE_THREADS) {
            const float4 four = *(const float4 *)(values + at);
            visit(four.x, at), visit(four.y, at + 1), visit(four.z, at + 2), visit(four.w, at + 3);
        }
        for (int at = whole + threadIdx.x; at < count; at += SAMPLE_THREADS)
            visit(values[at], tokens ? tokens[at] : at);
    }

    template <class Weigh> DEVICE auto total(float least, Weigh weigh) const {
        decltype(weigh(0)) sum = 0;
        each([&](float value, int) { sum += value >= least ? weigh(value) : 0; });
        return reduce_block(sum, sum_of());
    }

    /* A value from which up lie the highest `wanted` logits, and any that tie with the last. */
    DEVICE float threshold(int wanted, float top) const {
        uint32_t low = rank_of(floor), high = rank_of(top);
        while (low < high) {
            const uint32_t middle = high - (high - low) / 2;
            const int found = total(value_of(middle), [](float) { return 1; });
            if (found >= wanted)
                low = middle;
            if (found <= wanted)
                high = middle - 1;
        }
        return value_of(low);
    }
};

struct survey {
    ingle_token_value best;
    ingle_token_value own; /* the best of this thread's share */
    bool finite;

    DEVICE survey(const candidates &all) : own{INT32_MAX, -INFINITY} {
        float nothing = 0;
        all.each([&](float value, int at) {
            nothing += value * 0;
            if (value > own.value)
                own = {at, value};
        });
        best = pair_of_entry(reduce_block(entry_of(own.value, own.token), highest_of()));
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
    const uint32_t rank = reduce_lanes<4>(rank_of(found.own.value), highest_of());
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

/* The tokens that top_k keeps are those of the result that are at least its floor. */
DEVICE candidates keep_top(int count, const candidates &all, const survey &found) {
    if (count <= 0 || count >= all.count)
        return all;
    const candidates few = shortlist(all, found);
    candidates kept = count <= few.count || few.floor == -INFINITY ? few : all;
    kept.floor = kept.threshold(count, found.best.value);
    return kept;
}

/* One minus a token's uniform number, which is exact where that is near one. */
DEVICE float uniform_gap(u64 bits) {
    return (~bits | 1) * 0x1p-64f;
}

DEVICE float noise_of(u64 bits) {
    return -logf(bits >> 63 ? -log1pf(-uniform_gap(bits)) : -logf((bits | 1) * 0x1p-64f));
}

/* Logits as the temperature has them, beside the highest. */
struct scaling {
    float top, sharpness;

    DEVICE float log_ratio(float value) const {
        return (value - top) * sharpness;
    }
};

/* The token with the highest score, of those whose logits are at least `floor`. */
DEVICE int find_winner(u64 key, const candidates &kept, float floor, const survey &found,
                       scaling scale) {
    /* The threads' own best tokens set a score that few others can reach. */
    const ingle_token_value own = found.own;
    const bool competes = own.value >= floor && own.value > -INFINITY;
    const float own_score = scale.log_ratio(own.value) + noise_of(hash_add(key, own.token));
    ingle_token_value best =
        pair_of_entry(reduce_block(competes ? entry_of(own_score, own.token) : 0, highest_of()));
    kept.each([&](float value, int token) {
        const u64 bits = hash_add(key, token);
        const float ratio = scale.log_ratio(value);
        /* The noise is below -log(gap), which rules most tokens out cheaply. */
        if (value < floor ||
            __uint2float_rz(~bits >> 32) > __expf(ratio - best.value + 0.01f) * 0x1p32f)
            return;
        const float score = ratio + noise_of(bits);
        if (score > best.value)
            best = {token, score};
    });
    return pair_of_entry(reduce_block(entry_of(best.value, best.token), highest_of())).token;
}

/* Negative if the tokens above a logit have less than `top_p` of the mass. */
DEVICE float excess_mass(float logit, float top_p, const candidates &kept, scaling scale) {
    float above = 0, total = 0;
    kept.each([&](float value, int) {
        const float mass = value >= kept.floor ? __expf(scale.log_ratio(value)) : 0;
        above += value > logit ? mass : 0;
        total += mass;
    });
    return reduce_block(above - top_p * total, sum_of());
}

DEVICE scaling scaling_of(const cuda_draw &draw, float top) {
    return {top, fminf(1 / draw.settings.temperature, 1e38f)};
}

DEVICE float min_p_floor(const ingle_sampling &settings, float top) {
    return settings.min_p > 0 ? top + settings.temperature * logf(settings.min_p) : -INFINITY;
}

/* A winner that top_p keeps is also the winner of those that it keeps. Any other rules out all that
 * are no likelier, so there are about 1 - log(top_p) rounds. */
DEVICE int draw_token(const cuda_draw &draw, const candidates &all, const survey &found) {
    const ingle_sampling &settings = draw.settings;
    if (settings.temperature == 0 || !isfinite(found.best.value))
        return found.best.token;
    const scaling scale = scaling_of(draw, found.best.value);
    const candidates kept = keep_top(settings.top_k, all, found);
    float floor = max(kept.floor, min_p_floor(settings, scale.top));
    for (;;) {
        const int token = find_winner(draw.noise_key, kept, floor, found, scale);
        const float logit = __ldcg(all.values + token);
        if (settings.top_p >= 1 || logit == scale.top ||
            excess_mass(logit, settings.top_p, kept, scale) < 0)
            return token;
        floor = nextafterf(logit, INFINITY);
    }
}

/* Also waits for the kernels before this one. */
DEVICE const cuda_draw &fetch_draw(const cuda_sample &job) {
    __shared__ cuda_draw draw;
    if (threadIdx.x < sizeof draw / sizeof(int32_t))
        ((int32_t *)&draw)[threadIdx.x] = ((const int32_t *)(job.draws + blockIdx.x))[threadIdx.x];
    __syncthreads();
    start_in_turn();
    return draw;
}

/* ---- Scouting: the first round of a draw, in slices ------------------------------------------ */

/* It lies in the row's `adjusted`, which a plain draw does not use. */
struct scout_report {
    ingle_token_value best[SCOUT_SLICES], winner[SCOUT_SLICES]; /* with their logits */
    float excess_mass[SCOUT_SLICES];
    bool finite[SCOUT_SLICES];
};

DEVICE scout_report &report_of(const cuda_sample &job) {
    return *(scout_report *)(job.adjusted + (size_t)blockIdx.x * job.logits.pitch);
}

DEVICE candidates own_slice(const cuda_sample &job) {
    const int size = div_up(job.logits.width, 4 * SCOUT_SLICES) * 4, first = blockIdx.y * size;
    return {float_row(job.logits, blockIdx.x), nullptr, min(first + size, job.logits.width),
            -INFINITY, first};
}

/* The winner of the slices' winners. Each warp finds it for itself. */
struct first_round {
    scaling scale;
    int token;
    float logit;

    DEVICE first_round(const cuda_sample &job, const cuda_draw &draw) {
        const scout_report &report = report_of(job);
        const ingle_token_value own = report.winner[lane_id()];
        const uint32_t top = reduce_lanes(rank_of(report.best[lane_id()].value), highest_of());
        scale = scaling_of(draw, value_of(top));
        const float score =
            draw.settings.temperature == 0
                ? own.value
                : scale.log_ratio(own.value) + noise_of(hash_add(draw.noise_key, own.token));
        token = pair_of_entry(reduce_lanes(entry_of(score, own.token), highest_of())).token;
        logit = float_row(job.logits, blockIdx.x)[token];
    }
};

KERNEL(SAMPLE_THREADS) scout_winners(const __grid_constant__ cuda_sample job) {
    const cuda_draw &draw = fetch_draw(job);
    if (!draw.is_plain)
        return;
    const candidates slice = own_slice(job);
    const survey found(slice);
    int token = found.best.token;
    if (found.finite && draw.settings.temperature != 0)
        token = find_winner(draw.noise_key, slice, -INFINITY, found,
                            scaling_of(draw, found.best.value));
    scout_report &report = report_of(job);
    if (threadIdx.x == 0) {
        report.best[blockIdx.y] = found.best;
        report.winner[blockIdx.y] = {token, slice.values[token]};
        report.finite[blockIdx.y] = found.finite;
    }
}

KERNEL(SAMPLE_THREADS) scout_masses(const __grid_constant__ cuda_sample job) {
    const cuda_draw &draw = fetch_draw(job);
    if (!draw.is_plain)
        return;
    const first_round round(job, draw);
    const float excess = excess_mass(round.logit, draw.settings.top_p, own_slice(job), round.scale);
    if (threadIdx.x == 0)
        report_of(job).excess_mass[blockIdx.y] = excess;
}

/* The token, or -1 if the first round has not settled the draw. */
DEVICE int scouted_token(const cuda_sample &job, const cuda_draw &draw) {
    const ingle_sampling &settings = draw.settings;
    const scout_report &report = report_of(job);
    const first_round round(job, draw);
    if (!__all_sync(ALL_LANES, report.finite[lane_id()]))
        return -1;
    const bool is_kept =
        round.logit == round.scale.top ||
        (round.logit >= min_p_floor(settings, round.scale.top) &&
         (settings.top_p >= 1 || reduce_lanes(report.excess_mass[lane_id()], sum_of()) < 0));
    return is_kept ? round.token : -1;
}

/* ---- A row ----------------------------------------------------------------------------------- */

KERNEL(SAMPLE_THREADS) sample(const __grid_constant__ cuda_sample job) {
    const int row = blockIdx.x, count = job.logits.width;
    const cuda_draw &draw = fetch_draw(job);
    const int scouted = job.is_scouted && draw.is_plain ? scouted_token(job, draw) : -1;
    if (scouted >= 0) {
        if (threadIdx.x == 0)
            job.results[row].token = scouted;
        return;
    }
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
