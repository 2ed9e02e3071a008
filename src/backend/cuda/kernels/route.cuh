/* A warp chooses one token's experts, as op_router defines it. */
#pragma once

#include "backend/cuda/kernels/activations.cuh"

DEVICE void prefetch_router(const cuda_router &router) {
    for (int at = threadIdx.x * 32; at < router.count; at += blockDim.x * 32) {
        if (router.bias)
            prefetch(router.bias + at);
        if (router.scales)
            prefetch(router.scales + at);
    }
}

/* The member of the matrices that holds an expert; negative if none does. */
DEVICE int slot_of(const cuda_router &router, int expert) {
    return router.slots ? __ldcg(router.slots + expert) : expert;
}

/* Lane g judges group g, and takes its experts out unless it is among the best. */
DEVICE void close_groups(const cuda_router &router, uint32_t *ranks) {
    const int lane = lane_id(), size = router.count / router.groups;
    const int count = lane < router.groups ? size : 0;
    uint32_t best = 0, second = 0;
    for (int i = 0; i < count; i++) {
        second = max(second, min(best, ranks[lane * size + i]));
        best = max(best, ranks[lane * size + i]);
    }
    const uint32_t own = rank_of(value_of(best) + value_of(second));
    int place = 0;
    for (int group = 0; group < router.groups; group++) {
        const uint32_t other = __shfl_sync(ALL_LANES, own, group);
        place += other > own || (other == own && group < lane);
    }
    for (int i = 0; place >= router.kept_groups && i < count; i++)
        ranks[lane * size + i] = 0;
}

/* A lane's first experts stay in registers, and all of their loads are in flight at once. */
constexpr int ROUTE_ITEMS = 4, ROUTE_SPAN = 32 * ROUTE_ITEMS;

/* Calls `visit` with each of a lane's experts past those. */
template <bool MANY, class Visit> DEVICE void for_further(int count, Visit visit) {
#pragma unroll 1
    for (int first = ROUTE_SPAN + lane_id(); MANY && first < count; first += ROUTE_SPAN) {
        UNROLLED
        for (int i = 0; i < ROUTE_ITEMS; i++)
            if (first + 32 * i < count)
                visit(first + 32 * i);
    }
}

template <bool MANY>
DEVICE cuda_pick route_among(const cuda_router &router, int token, uint8_t *room, bool weighs) {
    const int lane = lane_id(), count = router.count;
    const float *source = float_row(router.scores, token);
    float *scores = (float *)room, firsts[ROUTE_ITEMS], biases[ROUTE_ITEMS];
    uint32_t *ranks = (uint32_t *)room + count, own_ranks[ROUTE_ITEMS]; /* 0: taken */
    auto for_first = [&](auto visit) {
        UNROLLED
        for (int i = 0; i < ROUTE_ITEMS; i++)
            visit(i, lane + 32 * i, lane + 32 * i < count);
    };
    for_first([&](int i, int expert, bool exists) {
        firsts[i] = exists ? __ldcg(source + expert) : -INFINITY;
        biases[i] = exists && router.bias ? router.bias[expert] : 0;
    });
    const float last_score = router.shared_is_gated ? __ldcg(source + count) : INFINITY;
    float top = -INFINITY, total = 0, unit = 1;
    for_further<MANY>(count, [&](int expert) {
        top = fmaxf(top, scores[expert] = __ldcg(source + expert));
        ranks[expert] = max(rank_of(scores[expert]), 1);
    });
    for_first([&](int i, int, bool exists) {
        top = fmaxf(top, firsts[i]);
        own_ranks[i] = exists ? max(rank_of(firsts[i]), 1) : 0;
    });
    if (weighs || router.bias) {
        if (!router.sigmoid)
            top = value_of(__reduce_max_sync(ALL_LANES, rank_of(top)));
        auto share = [&](float score) {
            const float power = __expf(router.sigmoid ? -score : score - top);
            return router.sigmoid ? __fdividef(1, 1 + power) : power;
        };
        for_first([&](int i, int expert, bool exists) {
            total += firsts[i] = share(firsts[i]);
            if (exists)
                scores[expert] = firsts[i];
        });
        for_further<MANY>(count,
                          [&](int expert) { total += scores[expert] = share(scores[expert]); });
        if (!router.sigmoid)
            unit = __fdividef(1, reduce_lanes(total, sum_of()));
    }
    if (router.bias) {
        auto biased = [&](float share, float bias) { return max(rank_of(share * unit + bias), 1); };
        for_first([&](int i, int, bool exists) {
            own_ranks[i] = exists ? biased(firsts[i], biases[i]) : 0;
        });
        for_further<MANY>(count, [&](int expert) {
            ranks[expert] = biased(scores[expert], router.bias[expert]);
        });
    }
    if (MANY && router.groups > 1) {
        for_first([&](int i, int expert, bool exists) {
            if (exists)
                ranks[expert] = own_ranks[i];
        });
        __syncwarp();
        close_groups(router, ranks);
        __syncwarp();
        for_first(
            [&](int i, int expert, bool exists) { own_ranks[i] = exists ? ranks[expert] : 0; });
    }
    __syncwarp();

    cuda_pick own = {count};
#pragma unroll 1
    for (int pick = 0; pick < router.chosen; pick++) {
        uint32_t best = max(max(own_ranks[0], own_ranks[1]), max(own_ranks[2], own_ranks[3]));
        uint32_t expert = lane + (best == own_ranks[0]   ? 0
                                  : best == own_ranks[1] ? 32
                                  : best == own_ranks[2] ? 64
                                                         : 96);
        for_further<MANY>(count, [&](int other) {
            if (ranks[other] > best)
                best = ranks[other], expert = other;
        });
        const bool leads = best == __reduce_max_sync(ALL_LANES, best);
        expert = __reduce_min_sync(ALL_LANES, leads ? expert : ~0u);
        for_first(
            [&](int i, int other, bool) { own_ranks[i] = other == expert ? 0 : own_ranks[i]; });
        if (MANY && expert % 32 == lane)
            ranks[expert] = 0;
        if (pick == lane)
            own.member = expert;
    }
    if (!weighs)
        return own;
    const bool routed = lane < router.chosen;
    own.weight = routed ? scores[own.member] * unit : 0;
    const float scale = routed && router.scales ? router.scales[own.member] : 1;
    if (router.normalizes)
        own.weight = __fdividef(own.weight, reduce_lanes(own.weight, sum_of()) + 1e-20f);
    own.weight = routed ? own.weight * scale : sigmoid(last_score);
    return own;
}

/* Lane i gets pick i, with its weight if `weighs`. `room` is shared memory for 8 bytes an expert.
 * Whatever the scores are, the picks are distinct experts. */
DEVICE cuda_pick route(const cuda_router &router, int token, uint8_t *room, bool weighs = true) {
    if (router.count <= ROUTE_SPAN && router.groups <= 1) /* which takes a third of the code */
        return route_among<false>(router, token, room, weighs);
    return route_among<true>(router, token, room, weighs);
}
