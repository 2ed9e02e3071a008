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

/* Lane i gets pick i. `room` is shared memory for 8 bytes an expert. Whatever the scores are, the
 * picks are distinct experts. */
DEVICE cuda_pick route(const cuda_router &router, int token, uint8_t *room) {
    const int lane = lane_id(), count = router.count;
    const float *source = float_row(router.scores, token);
    float *scores = (float *)room, top = -INFINITY, total = 0;
    uint32_t *ranks = (uint32_t *)room + count; /* 0: taken */
    const float last_score = router.shared_is_gated ? __ldcg(source + count) : INFINITY;
#pragma unroll 4
    for (int i = lane; i < count; i += 32)
        top = fmaxf(top, scores[i] = __ldcg(source + i));
    top = value_of(__reduce_max_sync(ALL_LANES, rank_of(top)));
#pragma unroll 4
    for (int i = lane; i < count; i += 32) {
        const float score = scores[i];
        total += scores[i] = router.sigmoid ? sigmoid(score) : __expf(score - top);
        ranks[i] = max(rank_of(score), 1);
    }
    const float unit = router.sigmoid ? 1 : __fdividef(1, reduce_lanes(total, sum_of()));
#pragma unroll 4
    for (int i = lane; router.bias && i < count; i += 32)
        ranks[i] = max(rank_of(scores[i] * unit + router.bias[i]), 1);
    __syncwarp();
    if (router.groups > 1)
        close_groups(router, ranks);
    __syncwarp();

    cuda_pick own = {count};
    for (int pick = 0; pick < router.chosen; pick++) {
        uint32_t best = 0, expert = 0;
#pragma unroll 4
        for (int i = lane; i < count; i += 32)
            if (ranks[i] > best)
                best = ranks[i], expert = i;
        const bool leads = best == __reduce_max_sync(ALL_LANES, best);
        expert = __reduce_min_sync(ALL_LANES, leads ? expert : ~0u);
        if (expert % 32 == lane)
            ranks[expert] = 0;
        if (pick == lane)
            own.member = expert;
    }
    const bool routed = lane < router.chosen;
    own.weight = routed ? scores[own.member] * unit : 0;
    const float scale = routed && router.scales ? router.scales[own.member] : 1;
    if (router.normalizes)
        own.weight = __fdividef(own.weight, reduce_lanes(own.weight, sum_of()) + 1e-20f);
    own.weight = routed ? own.weight * scale : sigmoid(last_score);
    return own;
}
