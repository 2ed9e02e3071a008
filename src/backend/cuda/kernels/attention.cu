/* Attention on any card: preparing heads, short runs of tokens such as decode's, and long ones. */
#include "backend/cuda/kernels/ahead.cuh"
#include "backend/cuda/kernels/attend_few.cuh"
#include "backend/cuda/kernels/attend_int8.cuh"
#include "backend/cuda/kernels/attend_long.cuh"

/* A warp for each head of a row. Queries go to `prepared`, and keys and values to the cache. */
template <int SIZE> DEVICE void prepare(const cuda_attention &job) {
    release_next();
    const int row = blockIdx.x, warps = blockDim.x / 32;
    const cuda_list tokens = job.step->tokens;
    const cuda_token *token = step_array<cuda_token>(job.step, tokens.offset) + row;
    const int slot = row < tokens.count ? token->slots[job.pool] : -1;
    const int position = row < tokens.count ? token->position : 0;
    const int queries = job.queries.data ? job.heads * job.group : 0;
    const int index = blockIdx.y * warps + warp_id();
    if (slot < 0 || index >= queries + (job.entries.data ? CHUNK_KINDS(SIZE) * job.heads : 0))
        return await_earlier();
    incoming_head<SIZE> head;
    head.kind = index < queries ? HEAD_QUERY : index < queries + job.heads ? HEAD_KEY : HEAD_VALUE;
    head.head = index < queries ? index : index - queries - head.kind * job.heads;
    head.plan(job, row, position);
    await_earlier();
    head.load(job);
    head.finish(job);
    if (head.kind == HEAD_QUERY)
        head.store((half *)job.prepared + ((size_t)row * queries + index) * SIZE);
    else
        head.store_in_cache(job, slot);
}

/* What few_attention does, for 16 queries of any tokens. */
template <int SIZE> struct f16_attention : warp_attention<SIZE, CHUNK_KEYS>, f16_stages<SIZE> {
    static constexpr int QUERIES = SHORT_QUERIES, WARPS = SHORT_WARPS;

    DEVICE void store_partials(int count, float *set) const {
        UNROLLED
        for (int side = 0, query = lane_id() / 4; side < 2; side++, query += 8)
            this->store_partial(side, query < count, set + query * (SIZE + PARTIAL_EXTRA));
    }
};

/* One head of one short task. Warps share the queries and take turns at the chunks, each through a
 * ring of its own. Shared memory holds the rings, and then the lines of a token's own heads. */
template <int SIZE, class Warp> struct short_attention {
    static constexpr int STAGE_BYTES = Warp::STAGE_BYTES, PARTIAL_FLOATS = SIZE + PARTIAL_EXTRA;
    static constexpr int SET_FLOATS = Warp::QUERIES * PARTIAL_FLOATS;
    static constexpr int EARLY_TURNS = 2; /* past the ring, which are fetched as far as L2 */
    static constexpr int WARPS = Warp::WARPS, LINE_ITEMS = SIZE + 8;

    const cuda_attention &job;
    const cuda_attention_task task;
    const int index, head, warp;

    DEVICE half *line(int number) const { /* the key, the value, then the queries */
        return (half *)(shared_bytes + WARPS * job.stages * STAGE_BYTES) + number * LINE_ITEMS;
    }

    DEVICE int block_of(int chunk) const {
        return step_array<int32_t>(job.step, task.blocks)[min(chunk, task.end_chunk - 1)];
    }

    DEVICE void fetch(int chunk, int block, uint8_t *stage) const {
        if (chunk < task.end_chunk)
            Warp::fetch(chunk_at(job, block, head), task.keys - job.unprepared - chunk * CHUNK_KEYS,
                        stage);
        commit_copies();
    }

    DEVICE bool holds_own_key() const {
        return task.split == task.splits - 1;
    }

    DEVICE incoming_head<SIZE> plan_line(int number) const {
        incoming_head<SIZE> own;
        own.kind = min(number, +HEAD_QUERY);
        own.head =
            number < HEAD_QUERY ? head : head * job.group + task.first_query + number - HEAD_QUERY;
        own.plan(job, task.first_row, task.position);
        return own;
    }

    /* Awaits the token's heads. Each warp prepares two at a time, to wait for memory only once. */
    DEVICE void prepare_lines(int slot) const {
        const int end = HEAD_QUERY + task.query_count;
#pragma unroll 1
        for (int first = WARPS - 1 - warp; first < end; first += 2 * WARPS) {
            const bool has_second = first + WARPS < end;
            incoming_head<SIZE> own = plan_line(first),
                                second = plan_line(min(first + WARPS, end - 1));
            await_earlier();
            own.load(job);
            if (has_second) {
                second.load(job);
                second.finish(job);
                second.store(line(first + WARPS));
            }
            own.finish(job);
            if (first >= HEAD_QUERY) {
                own.store(line(first));
            } else if (holds_own_key()) {
                Warp::store_line(own, line(first));
                if (task.first_query == 0)
                    own.store_in_cache(job, slot);
            }
        }
        await_earlier();
        __syncthreads();
    }

    /* The token's own key and value were not in the cache when its chunk was fetched. */
    DEVICE void insert_own(uint8_t *stage) const {
        UNROLLED
        for (int kind = HEAD_KEY; kind <= HEAD_VALUE; kind++)
            Warp::insert(line(kind), kind, task.position % CHUNK_KEYS, stage);
        __syncwarp();
    }

    DEVICE void await_stage() const {
        static_assert(SHORT_MAX_STAGES == 3);
        if (job.stages == 3)
            await_copies<2>();
        else if (job.stages == 2)
            await_copies<1>();
        else
            await_copies<0>();
        __syncwarp();
    }

    /* From one warp's partial results to the next's. They replace its own ring, if they fit. */
    static constexpr bool SETS_FIT = SET_FLOATS * sizeof(float) <= STAGE_BYTES;

    DEVICE int set_stride() const {
        return SETS_FIT ? job.stages * STAGE_BYTES / sizeof(float) : SET_FLOATS;
    }

    /* Leaves each warp's partial results in shared memory. */
    DEVICE void attend() const {
        uint8_t *const ring = shared_bytes + warp * job.stages * STAGE_BYTES;
        const int first = task.first_chunk + warp, ahead = job.stages * WARPS;
        const int slot = block_of(task.end_chunk) * CHUNK_KEYS + task.position % CHUNK_KEYS;
        const int blocks = block_of(first + lane_id() * WARPS); /* of the first turns */
        if (!job.unprepared)
            await_earlier();
#pragma unroll 1
        for (int i = 0; i < job.stages; i++)
            fetch(first + i * WARPS, __shfl_sync(ALL_LANES, blocks, i), ring + i * STAGE_BYTES);
        if (const int turn = lane_id(); job.unprepared && turn >= job.stages &&
                                        turn < job.stages + EARLY_TURNS &&
                                        first + turn * WARPS < task.end_chunk)
            prefetch_run(chunk_at(job, blocks, head), job.chunk_bytes);
        int block = block_of(first + ahead);
        const int query = lane_id() / 4;
        const query_place first_place(job, task, head, query);
        const int2 seen = first_place.seen(job, task);
        if (job.unprepared)
            prepare_lines(slot);

        auto query_of = [&](int number, const query_place &place) {
            return job.unprepared ? line(HEAD_QUERY + min(number, task.query_count - 1))
                                  : place.prepared<SIZE>(job);
        };
        Warp state;
        if constexpr (Warp::QUERIES == INT8_QUERIES) {
            state.start(seen, query_of(query, first_place));
        } else {
            const query_place second_place(job, task, head, query + 8);
            state.start(job, task, 0, first_place, query_of(query, first_place));
            state.start(job, task, 1, second_place, query_of(query + 8, second_place));
        }
        for (int chunk = first, turn = 0; chunk < task.end_chunk; chunk += WARPS) {
            uint8_t *stage = ring + turn * STAGE_BYTES;
            await_stage();
            if (job.unprepared && chunk == task.position / CHUNK_KEYS)
                insert_own(stage);
            state.attend(stage, chunk * CHUNK_KEYS);
            __syncwarp();
            fetch(chunk + ahead, block, stage);
            block = block_of(chunk + ahead + WARPS);
            turn = turn + 1 == job.stages ? 0 : turn + 1;
        }
        if (!SETS_FIT)
            __syncthreads();
        state.store_partials(task.query_count, (float *)shared_bytes + warp * set_stride());
        __syncthreads();
    }

    /* Merges `count` sets of partial results, BATCH at a time, into `merged` or else the output. */
    template <int BATCH>
    DEVICE void merge(const float *sets, int count, int stride, float *merged) const {
        for (int at = threadIdx.x; at < task.query_count * SIZE / 4; at += WARPS * 32) {
            const int query = at / (SIZE / 4), column = at % (SIZE / 4) * 4;
            merged_columns four;
            four.add<BATCH>(sets + query * PARTIAL_FLOATS, count, stride, column, SIZE);
            if (merged) {
                *(float4 *)(merged + query * PARTIAL_FLOATS + column) = four.total;
                if (column == 0)
                    *(float2 *)(merged + query * PARTIAL_FLOATS + SIZE) = {four.top, four.sum};
            } else {
                four.store(job, query_place(job, task, head, query), column);
            }
        }
    }

    DEVICE void run() const {
        attend();
        const int first = (index - task.split) * job.heads + head, stride = job.heads * SET_FLOATS;
        float *sets = job.partials + (size_t)first * SET_FLOATS;
        merge<WARPS>((const float *)shared_bytes, WARPS, set_stride(),
                     task.splits > 1 ? sets + task.split * stride : nullptr);
        __syncthreads();
        if (task.splits > 1 &&
            __syncthreads_or(threadIdx.x == 0 && arrives_last(job.arrivals + first, task.splits)))
            merge<16>(sets, task.splits, stride, nullptr);
    }
};

template <int SIZE, class Warp> DEVICE void attend_short(const cuda_attention &job) {
    release_next();
    const cuda_list list = job.step->short_tasks[job.kind];
    const cuda_attention_task *tasks = step_array<cuda_attention_task>(job.step, list.offset);
    for (int at = blockIdx.x; at < list.count * job.heads; at += gridDim.x) {
        const int index = at / job.heads;
        short_attention<SIZE, Warp>{job, tasks[index], index, at % job.heads, warp_id()}.run();
    }
    await_earlier();
}

/* Merges the long tasks that were split. Each split's blocks take a share of the queries. */
KERNEL(ROW_THREADS) merge_long(const __grid_constant__ cuda_attention job) {
    release_next();
    const cuda_list list = job.step->long_tasks[job.kind];
    const int floats = job.size + PARTIAL_EXTRA, set_floats = job.long_queries * floats;
    const int fours = job.size / 4;
    const int all = list.count * job.heads, each = max(gridDim.x / max(all, 1), 1);
    for (int block = blockIdx.x; block < all * each; block += gridDim.x) {
        const int at = block / each, index = at / job.heads, head = at % job.heads;
        const cuda_attention_task task =
            step_array<cuda_attention_task>(job.step, list.offset)[index];
        if (task.splits == 1)
            break;
        const float *sets = job.partials + (size_t)(at - task.split * job.heads) * set_floats;
        const int items = div_up(task.query_count * fours, task.splits * each);
        const int first = (task.split * each + block % each) * items;
        const int end = min(first + items, task.query_count * fours);
        await_earlier();
        for (int item = first + threadIdx.x; item < end; item += ROW_THREADS) {
            const int query = item / fours, column = item % fours * 4;
            merged_columns four;
            four.add<16>(sets + query * floats, task.splits, job.heads * set_floats, column,
                         job.size);
            four.store(job, query_place(job, task, head, query), column);
        }
    }
    await_earlier();
}

#define DEFINE_LONG(size)                                                            \
    KERNEL(ROW_THREADS) prepare_##size(const __grid_constant__ cuda_attention job) { \
        prepare<size>(job);                                                          \
    }                                                                                \
    KERNEL(LONG_WARPS(size, false) * 32, 1)                                          \
    attend_long_##size(const __grid_constant__ cuda_attention job) {                 \
        attend_long<size, warp_attention<size, LONG_KEYS(size)>>(job);               \
    }
#define DEFINE_SHORT_FOR(type, size, blocks)                                   \
    KERNEL(type##_attention<size>::WARPS * 32, size <= 128 ? blocks : 1)       \
    attend_short_##type##_##size(const __grid_constant__ cuda_attention job) { \
        attend_short<size, type##_attention<size>>(job);                       \
    }
#define DEFINE_SHORT(size) \
    DEFINE_SHORT_FOR(f16, size, 3) DEFINE_SHORT_FOR(few, size, 2) DEFINE_SHORT_FOR(int8, size, 2)
FOR_EACH_HEAD_SIZE(DEFINE_SHORT)
FOR_EACH_HEAD_SIZE(DEFINE_LONG)
FOR_EACH_WIDE_SIZE(DEFINE_LONG)
