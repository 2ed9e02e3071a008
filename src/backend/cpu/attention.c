/* Paged attention: what goes into the KV cache, and how the work on it is shared out.
 *
 * A tile is a few tokens of one sequence, with all the query heads that share one head of the
 * cache, so that its keys and values are read once for them all. */
#include "backend/cpu/cpu.h"

#include "base/memory.h"

#include <math.h>

#define LOG2_E 1.44269504f

enum {
    TILE_ROWS = 48,
    SPLIT_CHUNKS = SPLIT_KEYS / CHUNK_SLOTS,
    TILES_A_THREAD = 4, /* with fewer, each tile's splits are shared out too */
    SPLIT_ROOM_BYTES = 32 << 20,
};

typedef struct attention_job {
    cpu *device;
    const op *source;
    const program_kv_cache *sizes;
    const cpu_kv_cache *cache;
    int32_t group; /* query heads for each head of the KV cache */
    int32_t tile_tokens;
    int32_t *first_tiles; /* [sequence], and then the count of tiles */
    /* When splits are shared out */
    int32_t max_splits;
    int32_t max_rows;
    void *partials; /* [tile][max_splits][max_rows] */
} attention_job;

typedef struct query_tile {
    const step_sequence *sequence;
    int32_t head;
    int32_t first_row; /* in the step */
    int32_t tokens;
    int32_t position; /* of the first token */
    step_reach reach; /* of all its tokens */
    int32_t first_split;
    int32_t split_count;
} query_tile;

/* A thread's room. */
typedef struct tile_room {
    uint8_t *values;
    void *totals;
    void *partials;
    float *queries;
    float *scratch;
    float *padded; /* one query */
    int32_t *begins;
    int32_t *ends;
} tile_room;

cpu_chunk_shape cpu_attention_shape(const program_kv_cache *cache, bool int8) {
    cpu_chunk_shape shape = {ROUND_UP(cache->key_size, 16), ROUND_UP(cache->value_size, 16), int8};
    shape.values_in_keys = cache->values_in_keys && (cache->key_size - cache->value_size) % 16 == 0;
    size_t items =
        (size_t)(shape.key_size + (shape.values_in_keys ? 0 : shape.value_size)) * CHUNK_SLOTS;
    shape.bytes = int8 ? items + sizeof(float) * 2 * CHUNK_SLOTS : 2 * items;
    return shape;
}

static const float *pad(const float *values, int32_t size, int32_t padded_size, float *room) {
    if (size == padded_size)
        return values;
    memcpy(room, values, (size_t)size * sizeof *room);
    memset(room + size, 0, (size_t)(padded_size - size) * sizeof *room);
    return room;
}

void cpu_attention_store(const cpu *device, const op *source, int32_t row, void *room) {
    const program_kv_cache *sizes = &device->code->caches[source->cache];
    const cpu_kv_cache *cache = &device->caches[source->cache];
    const cpu_chunk_shape *shape = &cache->shape;
    const step_sequence *sequence = &device->batch->sequences[device->row_sequences[row]];
    int32_t position = sequence->position + row - sequence->first_row;
    uint8_t *chunk = cpu_chunk(device, cache, 0, sequence, position);
    const float *key = cpu_row(device, source->input, row);
    const float *value = key + (size_t)sizes->heads * sizes->key_size;
    for (int32_t head = 0; head < sizes->heads; head++, chunk += shape->bytes) {
        if (sizes->values_in_keys)
            value = key + sizes->key_size - sizes->value_size;
        device->kernels->store(
            shape, chunk, position % CHUNK_SLOTS, pad(key, sizes->key_size, shape->key_size, room),
            pad(value, sizes->value_size, shape->value_size, (float *)room + shape->key_size));
        key += sizes->key_size;
        value += sizes->value_size;
    }
}

/* ---- Room ------------------------------------------------------------------------------------ */

static int32_t group_size(const cpu *device, const op *source) {
    const program_kv_cache *sizes = &device->code->caches[source->attend.cache];
    return source->input.width / (sizes->heads * sizes->key_size);
}

static size_t first_tiles_bytes(const cpu *device) {
    return ROUND_UP(((size_t)device->limits.sequences + 1) * sizeof(int32_t), 64);
}

static size_t round_values_bytes(const cpu_chunk_shape *shape) {
    return shape->values_in_keys ? (size_t)ROUND_KEYS * shape->value_size * sizeof(uint16_t) : 0;
}

cpu_room cpu_attention_room(const cpu *device, const op *source) {
    const cpu_chunk_shape *shape = &device->caches[source->attend.cache].shape;
    size_t rows = (size_t)MAX(TILE_ROWS, group_size(device, source));
    size_t row_floats = (size_t)shape->key_size + ATTENTION_ROW_FLOATS + 2;
    size_t splits = (size_t)DIV_UP(device->limits.context, SPLIT_KEYS);
    size_t split_rows = (size_t)device->threads * TILES_A_THREAD * splits * rows;
    return (cpu_room){
        .shared_bytes =
            first_tiles_bytes(device) + MIN(split_rows * partial_bytes(shape), SPLIT_ROOM_BYTES),
        .thread_bytes = round_values_bytes(shape) + 2 * rows * partial_bytes(shape) +
                        (rows * row_floats + (size_t)shape->key_size) * sizeof(float),
    };
}

static tile_room open_room(const attention_job *job, int32_t thread, size_t rows) {
    const cpu_chunk_shape *shape = &job->cache->shape;
    tile_room room = {.values = cpu_thread_room(job->device, thread)};
    room.totals = room.values + round_values_bytes(shape);
    room.partials = partial_at(room.totals, shape, rows);
    room.queries = (float *)partial_at(room.partials, shape, rows);
    room.scratch = room.queries + rows * (size_t)shape->key_size;
    room.padded = room.scratch + rows * ATTENTION_ROW_FLOATS;
    room.begins = (int32_t *)(room.padded + shape->key_size);
    room.ends = room.begins + rows;
    return room;
}

/* ---- Tiles ----------------------------------------------------------------------------------- */

static step_reach token_reach(const attention_job *job, const query_tile *tile, int32_t token) {
    return step_reach_of(job->device->batch, &job->source->attend, tile->sequence,
                         tile->first_row + token);
}

static int32_t tile_count(const attention_job *job) {
    return job->first_tiles[job->device->batch->sequence_count];
}

static query_tile find_tile(const attention_job *job, int32_t index) {
    int32_t low = 0;
    for (int32_t high = job->device->batch->sequence_count; high - low > 1;) {
        int32_t middle = (low + high) / 2;
        *(job->first_tiles[middle] <= index ? &low : &high) = middle;
    }
    const step_sequence *sequence = &job->device->batch->sequences[low];
    int32_t head_tiles = DIV_UP(sequence->row_count, job->tile_tokens);
    index -= job->first_tiles[low];
    int32_t token = index % head_tiles * job->tile_tokens;
    query_tile tile = {
        .sequence = sequence,
        .head = index / head_tiles,
        .first_row = sequence->first_row + token,
        .tokens = MIN(job->tile_tokens, sequence->row_count - token),
        .position = sequence->position + token,
    };
    tile.reach.first = token_reach(job, &tile, 0).first;
    tile.reach.last = token_reach(job, &tile, tile.tokens - 1).last;
    tile.first_split = tile.reach.first / SPLIT_KEYS;
    tile.split_count = DIV_UP(tile.reach.last + 1, SPLIT_KEYS) - tile.first_split;
    return tile;
}

/* The columns of a row's query head, in a buffer whose heads are `size` wide. */
static float *head_columns(const attention_job *job, const query_tile *tile, view heads,
                           int32_t size, int32_t row) {
    size_t head = (size_t)tile->head * job->group + row % job->group;
    return cpu_row(job->device, heads, tile->first_row + row / job->group) + head * size;
}

static void gather_queries(const attention_job *job, const query_tile *tile, tile_room *room) {
    typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));
    int32_t rows = tile->tokens * job->group, size = job->sizes->key_size;
    const op_attend *attend = &job->source->attend;
    for (int32_t row = 0; row < rows; row++) {
        float scale = attend->scale * LOG2_E;
        if (attend->growth != 0) {
            int32_t periods = (tile->position + row / job->group + attend->lead) / attend->period;
            scale *= 1 + attend->growth * log1pf((float)periods);
        }
        const float *query = pad(head_columns(job, tile, job->source->input, size, row), size,
                                 job->cache->shape.key_size, room->padded);
        for (int32_t at = 0; at < size; at += 16) {
            quad *scaled = (quad *)(room->queries + (size_t)at * rows + (size_t)row * 16);
            for (int32_t i = 0; i < 4; i++)
                scaled[i] = ((const quad *)(query + at))[i] * scale;
        }
    }
}

/* Lists the chunks from `position` on, repeating the tile's last when they run out. Those
 * before its sliding window may have been given back. */
static void list_chunks(const attention_job *job, const query_tile *tile, int32_t position,
                        int32_t count, const uint8_t **chunks) {
    for (int32_t i = 0; i < count; i++, position += CHUNK_SLOTS)
        chunks[i] = position + CHUNK_SLOTS <= tile->reach.first
                        ? job->device->empty_chunk
                        : cpu_chunk(job->device, job->cache, tile->head, tile->sequence,
                                    MIN(position, tile->reach.last));
}

/* `split` counts from the tile's first. */
static void attend_split(const attention_job *job, int32_t index, const query_tile *tile,
                         int32_t split, const tile_room *room, void *partials) {
    int32_t start = (tile->first_split + split) * SPLIT_KEYS;
    const uint8_t *chunks[SPLIT_CHUNKS + ROUND_CHUNKS];
    cpu_attention work = {
        .shape = &job->cache->shape,
        .chunks = chunks,
        .keys = MIN(tile->reach.last + 1 - start, SPLIT_KEYS),
        .rows = tile->tokens * job->group,
        .queries = room->queries,
        .begins = room->begins,
        .ends = room->ends,
        .scratch = room->scratch,
        .values = room->values,
        .partials = partials,
        .farthest = job->source->attend.farthest,
        .group = job->group,
        .position = tile->position - start,
    };
    if (job->source->attend.distance_bias)
        work.distance_bias = job->source->attend.distance_bias +
                             (size_t)tile->head * job->group * (2 * work.farthest + 1);
    for (int32_t row = 0; row < work.rows; row++) {
        step_reach seen = token_reach(job, tile, row / job->group);
        room->begins[row] = seen.first - start;
        room->ends[row] = seen.last + 1 - start;
    }
    int32_t listed = DIV_UP(work.keys, ROUND_KEYS) * ROUND_CHUNKS;
    list_chunks(job, tile, start, listed + ROUND_CHUNKS, chunks);
    if (split == tile->split_count - 1 && index + 1 < tile_count(job)) {
        query_tile next = find_tile(job, index + 1);
        list_chunks(job, &next, next.first_split * SPLIT_KEYS, ROUND_CHUNKS, chunks + listed);
    }
    job->device->kernels->attend(&work);
}

static void merge_rows(const attention_job *job, int32_t rows, void *totals, void *partials) {
    const cpu_chunk_shape *shape = &job->cache->shape;
    for (size_t row = 0; row < (size_t)rows; row++)
        job->device->kernels->merge(shape, partial_at(totals, shape, row),
                                    partial_at(partials, shape, row));
}

static void write_rows(const attention_job *job, const query_tile *tile, void *totals) {
    int32_t size = job->sizes->value_size;
    const float *sinks = job->source->attend.sinks;
    for (int32_t row = 0; row < tile->tokens * job->group; row++) {
        cpu_partial *total = partial_at(totals, &job->cache->shape, (size_t)row);
        if (sinks)
            total->sum +=
                exp2f(sinks[tile->head * job->group + row % job->group] * LOG2_E - total->top);
        job->device->kernels->finish(total, size,
                                     head_columns(job, tile, job->source->output, size, row));
    }
}

static void run_tile(void *context, int32_t index, int32_t thread) {
    const attention_job *job = context;
    query_tile tile = find_tile(job, index);
    int32_t rows = tile.tokens * job->group;
    tile_room room = open_room(job, thread, (size_t)rows);
    gather_queries(job, &tile, &room);
    attend_split(job, index, &tile, 0, &room, room.totals);
    for (int32_t split = 1; split < tile.split_count; split++) {
        attend_split(job, index, &tile, split, &room, room.partials);
        merge_rows(job, rows, room.totals, room.partials);
    }
    write_rows(job, &tile, room.totals);
}

/* ---- Few tiles: the same sums, by several threads -------------------------------------------- */

static void *split_partials(const attention_job *job, int32_t index, int32_t split) {
    size_t slot = (size_t)index * job->max_splits + split;
    return partial_at(job->partials, &job->cache->shape, slot * job->max_rows);
}

static void run_split(void *context, int32_t task, int32_t thread) {
    const attention_job *job = context;
    int32_t index = task / job->max_splits, split = task % job->max_splits;
    query_tile tile = find_tile(job, index);
    if (split >= tile.split_count)
        return;
    tile_room room = open_room(job, thread, (size_t)tile.tokens * job->group);
    gather_queries(job, &tile, &room);
    attend_split(job, index, &tile, split, &room, split_partials(job, index, split));
}

static void join_splits(void *context, int32_t index, __attribute__((unused)) int32_t thread) {
    const attention_job *job = context;
    query_tile tile = find_tile(job, index);
    void *totals = split_partials(job, index, 0);
    for (int32_t split = 1; split < tile.split_count; split++)
        merge_rows(job, tile.tokens * job->group, totals, split_partials(job, index, split));
    write_rows(job, &tile, totals);
}

static bool plan_splits(attention_job *job) {
    const cpu *device = job->device;
    int32_t tiles = tile_count(job);
    if (device->threads == 1 || tiles >= device->threads * TILES_A_THREAD)
        return false;
    for (int32_t index = 0; index < tiles; index++) {
        query_tile tile = find_tile(job, index);
        job->max_splits = MAX(job->max_splits, tile.split_count);
        job->max_rows = MAX(job->max_rows, tile.tokens * job->group);
    }
    size_t rows = (size_t)tiles * job->max_splits * job->max_rows;
    job->partials = device->shared_room + first_tiles_bytes(device);
    return job->max_splits > 1 && rows * partial_bytes(&job->cache->shape) <= SPLIT_ROOM_BYTES;
}

void cpu_attention_run(cpu *device, const op *source) {
    attention_job job = {
        .device = device,
        .source = source,
        .sizes = &device->code->caches[source->attend.cache],
        .cache = &device->caches[source->attend.cache],
        .group = group_size(device, source),
        .first_tiles = (int32_t *)device->shared_room,
    };
    job.tile_tokens = MAX(TILE_ROWS / job.group, 1);
    job.first_tiles[0] = 0;
    for (int32_t i = 0; i < device->batch->sequence_count; i++) {
        int32_t head_tiles = DIV_UP(device->batch->sequences[i].row_count, job.tile_tokens);
        job.first_tiles[i + 1] = job.first_tiles[i] + head_tiles * job.sizes->heads;
    }
    if (plan_splits(&job)) {
        thread_pool_for(device->workers, tile_count(&job) * job.max_splits, run_split, &job);
        thread_pool_for(device->workers, tile_count(&job), join_splits, &job);
    } else {
        cpu_share_out(device, tile_count(&job), run_tile, &job);
    }
}
