/* Attention on any card: preparing heads, short runs of tokens such as decode's, and long ones. */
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
    await_earlier();
    const int queries = job.queries.data ? job.heads * job.group : 0;
    const int count =
        slot < 0 ? 0 : queries + (job.entries.data ? CHUNK_KINDS(SIZE) * job.heads : 0);
    for (int index = blockIdx.y * warps + warp_id(); index < count; index += gridDim.y * warps) {
        incoming_head<SIZE> head;
        head.kind = index < queries               ? HEAD_QUERY
                    : index < queries + job.heads ? HEAD_KEY
                                                  : HEAD_VALUE;
        head.head = index < queries ? index : index - queries - head.kind * job.heads;
        head.load(job, row);
        head.finish(job, position);
        if (head.kind == HEAD_QUERY)
            head.store((half *)job.prepared + ((size_t)row * queries + index) * SIZE);
        else
            head.store_in_cache(job, slot);
    }
}

/* What int8_attention does, for a 16-bit cache. */
template <int SIZE> struct f16_attention : warp_attention<SIZE, CHUNK_KEYS> {
    using tile = key_tile<SIZE, CHUNK_KEYS>;
    static constexpr int STAGE_BYTES = 2 * tile::BYTES;
    static constexpr int QUERIES = SHORT_QUERIES, WARPS = SHORT_WARPS;

    static DEVICE void fetch(const uint8_t *chunk, int valid, uint8_t *stage) {
        tile::fetch(chunk, HEAD_KEY, valid, stage);
        tile::fetch(chunk, HEAD_VALUE, valid, stage + tile::BYTES);
    }

    static DEVICE void store_line(const warp_head<SIZE> &head, half *line) {
        head.store(line);
    }

    static DEVICE void insert(const half *line, int kind, int key, uint8_t *stage) {
        if (lane_id() < tile::PIECES)
            *(uint4 *)(stage + kind * tile::BYTES + tile::offset(key, lane_id())) =
                ((const uint4 *)line)[lane_id()];
    }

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

    /* Each warp prepares two heads at a time, to wait for memory only once. */
    DEVICE void prepare_lines(int slot) const {
        const int end = HEAD_QUERY + task.query_count;
        for (int first = warp; first < end; first += 2 * WARPS) {
            incoming_head<SIZE> heads[2];
            UNROLLED
            for (int i = 0; i < 2; i++) {
                const int number = min(first + i * WARPS, end - 1);
                heads[i].kind = min(number, +HEAD_QUERY);
                heads[i].head = number < HEAD_QUERY
                                    ? head
                                    : head * job.group + task.first_query + number - HEAD_QUERY;
                heads[i].load(job, task.first_row);
            }
            UNROLLED
            for (int i = 0; i < 2; i++) {
                heads[i].finish(job, task.position);
                if (i == 0 && first < HEAD_QUERY)
                    Warp::store_line(heads[i], line(first));
                else if (first + i * WARPS < end)
                    heads[i].store(line(first + i * WARPS));
            }
            if (first < HEAD_QUERY && holds_own_key() && task.first_query == 0)
                heads[0].store_in_cache(job, slot);
        }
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

    /* Leaves each warp's partial results at the start of shared memory. */
    DEVICE void attend() const {
        uint8_t *const ring = shared_bytes + warp * job.stages * STAGE_BYTES;
        const int first = task.first_chunk + warp, ahead = job.stages * WARPS;
        const int slot = block_of(task.end_chunk) * CHUNK_KEYS + task.position % CHUNK_KEYS;
        const int blocks = block_of(first + lane_id() * WARPS); /* of the first turns */
        prefetch_gain(job.query_norm, job.key_size);
        prefetch_gain(job.key_norm, job.key_size);
        if (!job.unprepared)
            await_earlier();
#pragma unroll 1
        for (int i = 0; i < job.stages; i++)
            fetch(first + i * WARPS, __shfl_sync(ALL_LANES, blocks, i), ring + i * STAGE_BYTES);
        await_earlier();
        if (job.unprepared)
            prepare_lines(slot);

        const int query = lane_id() / 4;
        Warp state;
        UNROLLED
        for (int side = 0; side < Warp::QUERIES / 8; side++) {
            const query_place place(job, task, head, query + 8 * side);
            const half *own = line(HEAD_QUERY + min(query + 8 * side, task.query_count - 1));
            state.start(job, task, side, place, job.unprepared ? own : place.prepared<SIZE>(job));
        }
        for (int chunk = first, turn = 0; chunk < task.end_chunk; chunk += WARPS) {
            uint8_t *stage = ring + turn * STAGE_BYTES;
            const int block = block_of(chunk + ahead);
            await_stage();
            if (job.unprepared && chunk == task.position / CHUNK_KEYS)
                insert_own(stage);
            state.attend(stage, chunk * CHUNK_KEYS);
            __syncwarp();
            fetch(chunk + ahead, block, stage);
            turn = turn + 1 == job.stages ? 0 : turn + 1;
        }
        __syncthreads();
        state.store_partials(task.query_count, (float *)shared_bytes + warp * SET_FLOATS);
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
        merge<WARPS>((const float *)shared_bytes, WARPS, SET_FLOATS,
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

/* Merges the long tasks that were split. Each split's block takes a share of the queries. */
KERNEL(ROW_THREADS) merge_long(const __grid_constant__ cuda_attention job) {
    start_in_turn();
    const cuda_list list = job.step->long_tasks[job.kind];
    const int floats = job.size + PARTIAL_EXTRA, set_floats = job.long_queries * floats;
    const int fours = job.size / 4;
    for (int at = blockIdx.x; at < list.count * job.heads; at += gridDim.x) {
        const int index = at / job.heads, head = at % job.heads;
        const cuda_attention_task task =
            step_array<cuda_attention_task>(job.step, list.offset)[index];
        if (task.splits == 1)
            return;
        const float *sets = job.partials + (size_t)(at - task.split * job.heads) * set_floats;
        const int items = div_up(task.query_count * fours, task.splits);
        const int end = min((task.split + 1) * items, task.query_count * fours);
        for (int item = task.split * items + threadIdx.x; item < end; item += ROW_THREADS) {
            const int query = item / fours, column = item % fours * 4;
            merged_columns four;
            four.add<16>(sets + query * floats, task.splits, job.heads * set_floats, column,
                         job.size);
            four.store(job, query_place(job, task, head, query), column);
        }
    }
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
#define DEFINE_SHORT(size) DEFINE_SHORT_FOR(f16, size, 3) DEFINE_SHORT_FOR(int8, size, 2)
FOR_EACH_HEAD_SIZE(DEFINE_SHORT)
FOR_EACH_HEAD_SIZE(DEFINE_LONG)
FOR_EACH_WIDE_SIZE(DEFINE_LONG)
