/* Choosing experts, ordering the work by expert, and summing what they give. */

constant constexpr uint MAX_EXPERTS = 1024;

/* A rank of 0 marks an expert that cannot be chosen. Each lane judges one group. */
inline void close_groups(constant gpu_route &job, threadgroup uint *ranks, threadgroup uint *merits,
                         uint lane) {
    uint size = job.count / job.groups, best = 0, second = 0;
    for (uint i = 0; lane < job.groups && i < size; i++) {
        second = max(second, min(best, ranks[lane * size + i]));
        best = max(best, ranks[lane * size + i]);
    }
    uint merit = rank_of(value_of_rank(best) + (size > 1 ? value_of_rank(second) : 0.0f));
    merits[lane] = merit;
    simdgroup_barrier(mem_flags::mem_threadgroup);
    uint better = 0;
    for (uint other = 0; other < job.groups; other++)
        better += merits[other] > merit || (merits[other] == merit && other < lane) ? 1u : 0u;
    for (uint i = 0; lane < job.groups && better >= job.kept_groups && i < size; i++)
        ranks[lane * size + i] = 0;
    simdgroup_barrier(mem_flags::mem_threadgroup);
}

/* The first of the highest. A lane touches only its own ranks. */
inline uint take_best(threadgroup uint *ranks, uint count, uint lane) {
    uint best = 0, place = 0;
    for (uint i = lane; i < count; i += LANES) {
        place = ranks[i] > best ? i : place;
        best = max(best, ranks[i]);
    }
    uint highest = simd_max(best);
    uint taken = simd_min(best == highest ? place : NOBODY);
    if (taken % LANES == lane)
        ranks[taken] = 0;
    return taken;
}

inline float share_of(constant gpu_route &job, float score, float highest, float total) {
    return job.sigmoid != 0 ? sigmoid(score) : fade(score - highest) / total;
}

/* One simdgroup. Lane i ends up with pick i. */
kernel void route(const device float *bias [[buffer(1)]],
                  const device float *scales [[buffer(2)]],
                  const device float *rows [[buffer(3)]],
                  device gpu_pair *routing [[buffer(4)]],
                  constant gpu_route &job [[buffer(8)]],
                  uint3 group [[threadgroup_position_in_grid]],
                  uint lane [[thread_index_in_simdgroup]]) {
    threadgroup uint ranks[MAX_EXPERTS];
    threadgroup uint merits[LANES];
    const device float *scores = rows + row_start(job.scores, group.y);
    float highest = GPU_BANNED, total = 0.0f;
    for (uint i = lane; i < job.count; i += LANES)
        highest = max(highest, scores[i]);
    highest = simd_max(highest);
    for (uint i = lane; i < job.count; i += LANES)
        total += fade(scores[i] - highest);
    total = simd_sum(total);
    for (uint i = lane; i < job.count; i += LANES) {
        float share = share_of(job, scores[i], highest, total);
        ranks[i] = max(rank_of(job.has_bias != 0 ? share + bias[i] : scores[i]), 1u);
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    if (job.groups > 1)
        close_groups(job, ranks, merits, lane);

    uint expert = job.count;
    for (uint pick = 0; pick < job.chosen; pick++) {
        uint taken = take_best(ranks, job.count, lane);
        expert = pick == lane ? taken : expert;
    }
    float weight = lane < job.chosen ? share_of(job, scores[expert], highest, total) : 0.0f;
    if (job.normalizes != 0)
        weight /= simd_sum(weight) + 1e-20f;
    uint picks = job.chosen + min(job.shared_expert, 1u);
    if (lane >= picks)
        return;
    if (lane == job.chosen)
        weight = job.shared_expert == 2 ? sigmoid(scores[job.count]) : 1.0f; /* SHARED_GATED */
    else if (job.has_scales != 0)
        weight *= scales[expert];
    routing[group.y * picks + lane].expert = expert;
    routing[group.y * picks + lane].weight = weight;
}

/* One simdgroup turns each expert's count into its first place, and lists the tasks. */
inline void list_tasks(constant gpu_sort &job, threadgroup atomic_uint *places, device uint *tasks,
                       uint lane) {
    uint earlier_pairs = 0, earlier_tasks = 0;
    for (uint base = 0; base < job.experts; base += LANES) {
        uint expert = base + lane, count = 0;
        if (expert < job.experts)
            count = atomic_load_explicit(places + expert, memory_order_relaxed);
        uint own_tasks = divide_up(count, job.tokens);
        uint first = earlier_pairs + simd_prefix_exclusive_sum(count);
        device uint *task = tasks + 1 + 3 * (earlier_tasks + simd_prefix_exclusive_sum(own_tasks));
        if (expert < job.experts)
            atomic_store_explicit(places + expert, first, memory_order_relaxed);
        for (uint i = 0; i < own_tasks; i++) {
            task[3 * i] = expert;
            task[3 * i + 1] = first + i * job.tokens;
            task[3 * i + 2] = min(job.tokens, count - i * job.tokens);
        }
        earlier_pairs += simd_sum(count);
        earlier_tasks += simd_sum(own_tasks);
    }
    if (lane == 0)
        tasks[0] = earlier_tasks;
}

/* An expert's pairs come in any order, on which no result depends. */
kernel void sort(const device gpu_step &step [[buffer(0)]],
                 device gpu_pair *routing [[buffer(1)]],
                 constant gpu_sort &job [[buffer(8)]],
                 uint3 threads [[threads_per_threadgroup]],
                 uint index [[thread_index_in_threadgroup]],
                 uint simdgroup [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
    threadgroup atomic_uint places[MAX_EXPERTS + 1];
    uint pairs = step.rows[job.row_kind] * job.picks;
    for (uint expert = index; expert < job.experts; expert += threads.x)
        atomic_store_explicit(places + expert, 0u, memory_order_relaxed);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint pair = index; pair < pairs; pair += threads.x)
        atomic_fetch_add_explicit(places + routing[pair].expert, 1u, memory_order_relaxed);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (simdgroup == 0)
        list_tasks(job, places, (device uint *)routing + job.tasks, lane);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint pair = index; pair < pairs; pair += threads.x) {
        threadgroup atomic_uint *next = places + routing[pair].expert;
        routing[atomic_fetch_add_explicit(next, 1u, memory_order_relaxed)].sorted = pair;
    }
}

kernel void combine(const device gpu_pair *routing [[buffer(1)]],
                    const device float *pairs [[buffer(2)]],
                    device float *output [[buffer(3)]],
                    constant gpu_combine &job [[buffer(8)]],
                    uint3 at [[thread_position_in_grid]]) {
    if (at.x >= job.width)
        return;
    device float *target = output + row_start(job.output, at.y) + at.x;
    float sum = job.adds != 0 ? *target : 0.0f;
    for (uint pair = at.y * job.picks; pair < (at.y + 1) * job.picks; pair++) {
        float weight = job.weighs != 0 ? routing[pair].weight : 1.0f;
        sum = fma(weight, pairs[row_start(job.pairs, pair) + at.x], sum);
    }
    *target = sum;
}
