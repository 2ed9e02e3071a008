/* Paged attention with an online softmax. Both kernels have four simdgroups, and read each key and
 * value once for all the query heads that share it. No slot is read that the task does not see. */

constant constexpr uint ATTEND_THREADS = 128;
constant constexpr uint MAX_VALUE_SIZE = 1024;

/* A threadgroup's share of the work. */
struct portion {
    uint head;                  /* of the shard */
    uint first_query, count;    /* of the sequence's queries */
    uint first_row, position;   /* of the sequence */
    uint pages;                 /* in the step */
    uint first_key, end_key;    /* positions */
    uint splits, first_partial; /* the second counts queries */
};

inline uint first_seen(constant gpu_attend &job, uint position) {
    if (job.chunked != 0)
        return position - position % job.sliding_window;
    uint reach = job.sliding_window;
    return reach != 0 && position >= reach ? position + 1 - reach : 0u;
}

/* Of one of the task's queries. Those past its end repeat the last. */
inline uint token_of(constant gpu_attend &job, const thread portion &work, uint query) {
    return (work.first_query + min(query, work.count - 1)) / job.group;
}

inline uint head_of(constant gpu_attend &job, const thread portion &work, uint query) {
    return (job.first_head + work.head) * job.group +
           (work.first_query + min(query, work.count - 1)) % job.group;
}

inline gpu_reach reach_of(const device gpu_step &step, constant gpu_attend &job,
                          const thread portion &work, uint query) {
    uint token = token_of(job, work, query), reaches = step.reaches[job.list];
    gpu_reach seen;
    seen.first = first_seen(job, work.position + token);
    seen.last = work.position + token;
    if (reaches != 0) {
        const device uint *own = step_words(step, reaches + 2 * (work.first_row + token));
        seen.first = own[0];
        seen.last = own[1];
    }
    return seen;
}

inline portion find_portion(const device gpu_step &step, constant gpu_attend &job, uint head,
                            uint y, uint split) {
    uint task_index = in_whole(step, y);
    const device gpu_task *task =
        (const device gpu_task *)step_words(step, step.tasks[job.list].offset) + task_index;
    const device gpu_sequence *sequence = step_sequence(step, task->sequence);
    portion work;
    work.head = head;
    work.first_query = task->first_query;
    work.count = min(QUERIES, sequence->row_count * job.group - work.first_query);
    work.first_row = sequence->first_row;
    work.position = sequence->position;
    work.pages = sequence->pages[job.pool];
    work.splits = step.tasks[job.list].splits;
    work.first_partial = ((task_index * job.heads + head) * work.splits + split) * QUERIES;
    uint first = reach_of(step, job, work, 0).first;
    uint end = reach_of(step, job, work, QUERIES).last + 1;
    uint each = divide_up(end - first, work.splits * LANES) * LANES;
    work.first_key = min(first + split * each, end);
    work.end_key = min(work.first_key + each, end);
    return work;
}

inline uint entry_units() {
    return max(KEY_UNITS, VALUE_START + VALUE_UNITS);
}

/* Positions past the portion's end repeat its last. */
inline uint find_entry(const device gpu_step &step, constant gpu_attend &job,
                       const thread portion &work, uint position) {
    uint seen = min(position, work.end_key - 1);
    uint slot = step_words(step, work.pages)[seen / job.page_size] * job.page_size +
                seen % job.page_size;
    return (slot * job.heads + work.head) * (entry_units() + INT8) * unit_words();
}

/* `which` is 0 for the key, and 1 for the value. */
inline float entry_scale(const device uint *entry, uint which) {
    return INT8 != 0 ? as_type<float>(entry[entry_units() * unit_words() + which]) : 1.0f;
}

/* Scaled, and padded with zeros. Column i of query q goes to q * query_step + i * column_step. */
inline void load_queries(constant gpu_attend &job, const thread portion &work,
                         const device float *queries, threadgroup float *room, uint query_step,
                         uint column_step, uint simdgroup, uint lane) {
    for (uint query = simdgroup; query < QUERIES; query += 4) {
        uint token = token_of(job, work, query);
        const device float *source = queries + row_start(job.queries, work.first_row + token) +
                                     head_of(job, work, query) * job.key_size;
        float scale = job.scale;
        if (job.growth != 0.0f) {
            uint periods = (work.position + token + job.lead) / job.period;
            scale *= 1.0f + job.growth * precise::log(float(1 + periods));
        }
        for (uint i = lane; i < 8 * KEY_UNITS; i += LANES)
            room[query * query_step + i * column_step] =
                i < job.key_size ? source[i] * scale : 0.0f;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
}

/* What a query adds to the score of the key at a position. */
inline float distance_bias(constant gpu_attend &job, const thread portion &work,
                           const device float *biases, uint query, uint position) {
    if (job.farthest == 0)
        return 0.0f;
    uint own = work.position + token_of(job, work, query), width = 2 * job.farthest + 1;
    uint index = min(max(position + job.farthest, own) - own, width - 1);
    return biases[head_of(job, work, query) * width + index];
}

inline uint partial_floats() {
    return 2 + 8 * VALUE_UNITS;
}

/* `column` counts from the start of the value's first unit. */
inline void store_output(constant gpu_attend &job, const thread portion &work,
                         const device float *sinks, device float *output, uint query, uint column,
                         float highest, float total, float sum) {
    if (column < job.value_skip || column - job.value_skip >= job.value_size)
        return;
    uint head = head_of(job, work, query), row = work.first_row + token_of(job, work, query);
    if (job.has_sinks != 0) {
        float top = max(highest, sinks[head]), shrink = fade(highest - top);
        total = total * shrink + fade(sinks[head] - top);
        sum *= shrink;
    }
    output[row_start(job.output, row) + head * job.value_size + column - job.value_skip] =
        sum / total;
}

inline void deliver(constant gpu_attend &job, const thread portion &work, const device float *sinks,
                    device float *output, device float *partials, uint query, uint column,
                    float highest, float total, float sum) {
    if (query >= work.count || column >= 8 * VALUE_UNITS)
        return;
    if (work.splits == 1) {
        store_output(job, work, sinks, output, query, column, highest, total, sum);
        return;
    }
    device float *partial = partials + (work.first_partial + query) * partial_floats();
    partial[2 + column] = sum;
    if (column == 0) {
        partial[0] = highest;
        partial[1] = total;
    }
}

constant constexpr uint FEW_QUERIES = 4;
constant constexpr uint LANE_QUADS = MAX_VALUE_SIZE / 4 / LANES;
static_assert(FEW_QUERIES == uint(GPU_NARROW_QUERIES), "a float4 holds one number for each query");

/* `columns` is [column][query]. */
inline float4 score_key(const threadgroup float4 *columns, const device uint *entry) {
    float4 scores = float4(0.0f);
    for (uint quad = 0; quad < 2 * KEY_UNITS; quad++) {
        float4 key = load_quad(entry, quad);
        UNROLLED for (uint i = 0; i < 4; i++)
            scores = fma(columns[4 * quad + i], float4(key[i]), scores);
    }
    return scores * entry_scale(entry, 0);
}

/* For decoding. Each simdgroup takes 32 keys at a time, with a softmax of its own: a lane scores
 * one key, and then sums its own columns of all 32 values. `columns` has a float4 for each column
 * of a key or a value. */
kernel void attend_few(const device gpu_step &step [[buffer(0)]],
                       const device float *sinks [[buffer(1)]],
                       const device uint *cache [[buffer(2)]],
                       const device float *queries [[buffer(3)]],
                       device float *output [[buffer(4)]],
                       device float *partials [[buffer(5)]],
                       constant gpu_attend &job [[buffer(8)]],
                       threadgroup float4 *columns [[threadgroup(0)]],
                       uint3 group [[threadgroup_position_in_grid]],
                       uint simdgroup [[simdgroup_index_in_threadgroup]],
                       uint lane [[thread_index_in_simdgroup]]) {
    threadgroup float4 weights[4][LANES];
    threadgroup uint entries[4][LANES];
    threadgroup float4 highs[4];
    threadgroup float4 totals[4];
    portion work = find_portion(step, job, group.x, group.y, group.z);
    load_queries(job, work, queries, (threadgroup float *)columns, 1, FEW_QUERIES, simdgroup, lane);

    uint firsts[FEW_QUERIES], ends[FEW_QUERIES];
    UNROLLED for (uint q = 0; q < FEW_QUERIES; q++) {
        gpu_reach seen = reach_of(step, job, work, q);
        firsts[q] = seen.first;
        ends[q] = min(seen.last + 1, work.end_key);
    }
    float4 highest = float4(GPU_BANNED), total = float4(0.0f);
    float4 sums[4 * LANE_QUADS]; /* [one of the lane's columns][query] */
    UNROLLED for (uint i = 0; i < 4 * LANE_QUADS; i++)
        sums[i] = float4(0.0f);

    uint start = work.first_key + simdgroup * LANES;
    for (uint base = start; base < work.end_key; base += ATTEND_THREADS) {
        uint key = base + lane, entry = find_entry(step, job, work, key);
        float4 scores = score_key(columns, cache + entry);
        float4 shrink = float4(0.0f), weight = float4(0.0f);
        UNROLLED for (uint q = 0; q < FEW_QUERIES; q++) {
            scores[q] += distance_bias(job, work, sinks, q, key);
            bool seen = key >= firsts[q] && key < ends[q];
            float top = max(highest[q], simd_max(seen ? scores[q] : GPU_BANNED));
            shrink[q] = fade(highest[q] - top);
            weight[q] = seen ? fade(scores[q] - top) : 0.0f;
            highest[q] = top;
        }
        total = fma(total, shrink, weight);
        simdgroup_barrier(mem_flags::mem_threadgroup);
        weights[simdgroup][lane] = weight * entry_scale(cache + entry, 1);
        entries[simdgroup][lane] = entry + VALUE_START * unit_words();
        simdgroup_barrier(mem_flags::mem_threadgroup);
        uint count = min(LANES, work.end_key - base);
        UNROLLED for (uint n = 0; n < LANE_QUADS; n++) {
            if (n * LANES >= 2 * VALUE_UNITS || n * LANES + lane >= 2 * VALUE_UNITS)
                continue;
            UNROLLED for (uint i = 0; i < 4; i++)
                sums[4 * n + i] *= shrink;
            for (uint j = 0; j < count; j++) {
                float4 value = load_quad(cache + entries[simdgroup][j], n * LANES + lane);
                float4 share = weights[simdgroup][j];
                UNROLLED for (uint i = 0; i < 4; i++)
                    sums[4 * n + i] = fma(share, float4(value[i]), sums[4 * n + i]);
            }
        }
    }

    /* The simdgroups agree on the highest scores, and add up in turn where the queries were. */
    if (lane == 0)
        highs[simdgroup] = highest;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    float4 top = max(max(highs[0], highs[1]), max(highs[2], highs[3])), shrink = float4(0.0f);
    UNROLLED for (uint q = 0; q < FEW_QUERIES; q++) {
        shrink[q] = fade(highest[q] - top[q]);
        total[q] = simd_sum(total[q]) * shrink[q];
    }
    if (lane == 0)
        totals[simdgroup] = total;
    for (uint turn = 0; turn < 4; turn++) {
        UNROLLED for (uint i = 0; i < 4 * LANE_QUADS; i++) {
            uint column = 4 * (i / 4 * LANES + lane) + i % 4;
            if (i / 4 * LANES < 2 * VALUE_UNITS && column < 8 * VALUE_UNITS && turn == simdgroup)
                columns[column] = fma(sums[i], shrink, turn == 0 ? float4(0.0f) : columns[column]);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }
    total = (totals[0] + totals[1]) + (totals[2] + totals[3]);
    uint index = simdgroup * LANES + lane;
    for (uint column = index; column < 8 * VALUE_UNITS; column += ATTEND_THREADS) {
        float4 sum = columns[column];
        UNROLLED for (uint q = 0; q < FEW_QUERIES; q++)
            deliver(job, work, sinks, output, partials, q, column, top[q], total[q], sum[q]);
    }
}

/* One simdgroup. */
kernel void merge(const device gpu_step &step [[buffer(0)]],
                  const device float *sinks [[buffer(1)]],
                  const device float *partials [[buffer(2)]],
                  device float *output [[buffer(3)]],
                  constant gpu_attend &job [[buffer(8)]],
                  uint3 group [[threadgroup_position_in_grid]],
                  uint lane [[thread_index_in_simdgroup]]) {
    portion work = find_portion(step, job, group.x, group.y, 0);
    if (group.z >= work.count)
        return;
    const device float *first = partials + (work.first_partial + group.z) * partial_floats();
    uint pitch = QUERIES * partial_floats();
    float highest = GPU_BANNED, total = 0.0f;
    for (uint split = lane; split < work.splits; split += LANES)
        highest = max(highest, first[split * pitch]);
    highest = simd_max(highest);
    for (uint split = lane; split < work.splits; split += LANES)
        total = fma(fade(first[split * pitch] - highest), first[split * pitch + 1], total);
    total = simd_sum(total);
    for (uint column = lane; column < 8 * VALUE_UNITS; column += LANES) {
        float sum = 0.0f;
        for (uint split = 0; split < work.splits; split++)
            sum = fma(fade(first[split * pitch] - highest), first[split * pitch + 2 + column], sum);
        store_output(job, work, sinks, output, group.z, column, highest, total, sum);
    }
}
