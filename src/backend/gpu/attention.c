/* The caches, and the launches that turn heads, store them and attend. If a step has too few
 * queries to fill a GPU, their keys are split as well. */
#include "backend/gpu/host.h"

enum {
    UNIT = 8,
    MAX_HEAD_SIZE = 1024,
    MAX_TURNED_SIZE = 2048,
    HEAD_THREADS = 64,
    WIDE_QUERIES = 16,
    FULL_GROUPS = 512, /* keep a large GPU busy */
    MAX_SPLITS = 32,
};

/* ---- Caches ---------------------------------------------------------------------------------- */

typedef struct entry_shape {
    uint32_t key_units, value_units, value_start, value_skip;
    uint64_t bytes;
} entry_shape;

static entry_shape entry_of(const gpu *device, const program_kv_cache *cache) {
    uint32_t keys = DIV_UP((uint32_t)cache->key_size, UNIT);
    entry_shape shape = {keys, DIV_UP((uint32_t)cache->value_size, UNIT), keys};
    if (cache->values_in_keys) {
        uint32_t start = (uint32_t)(cache->key_size - cache->value_size);
        shape = (entry_shape){keys, keys - start / UNIT, start / UNIT, start % UNIT};
    }
    uint64_t units = shape.value_start + shape.value_units;
    shape.bytes = device->int8_cache ? (units + 1) * UNIT : units * UNIT * 2;
    return shape;
}

uint64_t gpu_entry_bytes(const gpu *device, const program_kv_cache *cache) {
    return entry_of(device, cache).bytes;
}

/* Of one head, in the whole pool. */
static uint64_t head_bytes(const gpu *device, const program_kv_cache *cache) {
    return entry_of(device, cache).bytes * (uint64_t)device->limits.page_size *
           (uint64_t)step_page_count(&device->limits, cache);
}

int32_t gpu_shard_heads(const gpu *device, const program_kv_cache *cache) {
    uint64_t heads = device->driver->binding_bytes / MAX(head_bytes(device, cache), 1);
    return (int32_t)MIN(heads, (uint64_t)cache->heads);
}

void gpu_caches_take(gpu *device) {
    const program *code = device->code;
    device->shards = gpu_array(device, code->cache_count, sizeof(gpu_range *));
    for (size_t i = 0; gpu_ok(device->driver) && i < code->cache_count; i++) {
        const program_kv_cache *cache = &code->caches[i];
        int32_t each = gpu_shard_heads(device, cache);
        if (!each) {
            error_write(gpu_failure(device->driver), INGLE_ERROR_UNSUPPORTED,
                        "this GPU cannot bind a cache of so many tokens; lower the context");
            return;
        }
        gpu_range *shards = device->shards[i] =
            gpu_array(device, (size_t)DIV_UP(cache->heads, each), sizeof *shards);
        for (int32_t head = 0; shards && head < cache->heads; head += each)
            shards[head / each] = gpu_allocate(
                device, head_bytes(device, cache) * (uint64_t)MIN(each, cache->heads - head));
    }
}

/* ---- Tasks ----------------------------------------------------------------------------------- */

/* Four queries take the keys' length and a tile of scores in a group's memory, and a thread for
 * each unit of the value. */
static int32_t wide_queries(const gpu *device, entry_shape entry) {
    uint32_t quad_bytes = (entry.key_units * UNIT + GPU_ATTEND_KEYS) * 16;
    uint32_t quads = WIDE_QUERIES / 4, other_bytes = GPU_ATTEND_KEYS * 20;
    while (quads > 1 && (quads * quad_bytes + other_bytes > device->driver->shared_bytes ||
                         quads * entry.value_units > GPU_ATTEND_KEYS))
        quads /= 2;
    return (int32_t)quads * 4;
}

/* Returns how many kinds of task an op has: one for a few queries, and perhaps one for more. */
static int kinds_of(const gpu *device, const op *source, gpu_task_kind kinds[2]) {
    const program_kv_cache *cache = &device->code->caches[source->attend.cache];
    int32_t wide = wide_queries(device, entry_of(device, cache));
    kinds[0] = (gpu_task_kind){cache->heads, source->input.width / cache->key_size / cache->heads,
                               source->attend.sliding_window, GPU_NARROW_QUERIES};
    if (source->attend.mask != MASK_CAUSAL) {
        kinds[0].chunked = source->attend.chunked;
        kinds[0].mask = (int32_t)source->attend.mask;
        kinds[0].radius = source->attend.radius;
    }
    if (wide == GPU_NARROW_QUERIES)
        return 1;
    kinds[1] = kinds[0];
    kinds[1].queries = wide;
    kinds[1].fewer = kinds[0].most = 2 * GPU_NARROW_QUERIES;
    return 2;
}

static int32_t find_kind(const gpu *device, const gpu_task_kind *kind) {
    int32_t index = 0;
    while (index < device->task_kind_count &&
           memcmp(&device->task_kinds[index], kind, sizeof *kind) != 0)
        index++;
    return index;
}

uint32_t gpu_tasks_write(const gpu_task_kind *kind, const step *batch, gpu_task *tasks,
                         uint32_t *splits) {
    int32_t count = 0, keys = 1;
    for (int32_t index = 0; index < batch->sequence_count; index++) {
        const step_sequence *run = &batch->sequences[index];
        int32_t queries = run->row_count * kind->group;
        if (queries <= kind->fewer || (kind->most && queries > kind->most))
            continue;
        keys = MAX(keys, run->position + run->row_count);
        /* Those with the most keys start first. */
        for (int32_t task = DIV_UP(queries, kind->queries); task-- > 0;)
            tasks[count++] = (gpu_task){(uint32_t)index, (uint32_t)(task * kind->queries)};
    }
    keys = kind->sliding_window ? MIN(keys, kind->sliding_window) : keys;
    int32_t wanted = FULL_GROUPS / MAX(count * kind->heads, 1);
    *splits = (uint32_t)MAX(MIN(MIN(wanted, MAX_SPLITS), DIV_UP(keys, GPU_ATTEND_KEYS)), 1);
    return (uint32_t)count;
}

/* ---- Planning -------------------------------------------------------------------------------- */

static int32_t find_rope(const gpu *device, const op_rope *rope) {
    int32_t index = 0;
    while (index < device->rope_count && !gpu_turns_alike(&device->ropes[index], rope))
        index++;
    return index;
}

static bool refuse(const char *what, int most, ingle_error *error) {
    return error_set(error, INGLE_ERROR_UNSUPPORTED,
                     "this GPU's kernels take at most %d %s; use --device cpu", most, what);
}

static bool plan_rope(gpu *device, const op_rope *rope, ingle_error *error) {
    int32_t index = find_rope(device, rope);
    if (rope->head_size > MAX_TURNED_SIZE)
        return refuse("columns in a head", MAX_TURNED_SIZE, error);
    if (index == GPU_MAX_ROPES)
        return refuse("kinds of rotation", GPU_MAX_ROPES, error);
    device->ropes[index] = *rope;
    device->rope_count = MAX(device->rope_count, index + 1);
    return true;
}

static bool plan_attend(gpu *device, const op *source, ingle_error *error) {
    entry_shape entry = entry_of(device, &device->code->caches[source->attend.cache]);
    gpu_task_kind kinds[2];
    for (int i = 0, count = kinds_of(device, source, kinds); i < count; i++) {
        int32_t index = find_kind(device, &kinds[i]);
        if (index == GPU_MAX_TASK_LISTS)
            return refuse("kinds of attention", GPU_MAX_TASK_LISTS / 2, error);
        if (!device->is_encoder &&
            (int64_t)device->limits.tokens * DIV_UP(kinds[i].group, 4) > GPU_MAX_GRID)
            return refuse("tokens in a step of this model",
                          GPU_MAX_GRID / DIV_UP(kinds[i].group, 4), error);
        device->task_kinds[index] = kinds[i];
        device->task_kind_count = MAX(device->task_kind_count, index + 1);
        uint64_t floats = (uint64_t)kinds[i].queries * (entry.value_units * UNIT + 2);
        gpu_need(device, ROOM_PARTIALS, FULL_GROUPS * floats * sizeof(float));
    }
    return true;
}

bool gpu_attention_plan(gpu *device, backend_needs *needs, ingle_error *error) {
    const program *code = device->code;
    for (const program_kv_cache *cache = code->caches; cache < code->caches + code->cache_count;
         cache++) {
        uint32_t others = GPU_ATTEND_KEYS * (16 + 20);
        int32_t most = MIN(MAX_HEAD_SIZE, (int32_t)((device->driver->shared_bytes - others) / 16));
        if (MAX(cache->key_size, cache->value_size) > most - most % UNIT)
            return refuse("columns in a head", most - most % UNIT, error);
        uint64_t bytes = entry_of(device, cache).bytes;
        uint64_t tokens = MIN(device->driver->binding_bytes / bytes, INT32_MAX);
        needs->cache_bytes_per_token += bytes * (uint64_t)cache->heads;
        needs->swa_bytes_per_token += cache->sliding_window ? bytes * (uint64_t)cache->heads : 0;
        if (!needs->most_tokens || (int32_t)tokens < needs->most_tokens)
            needs->most_tokens = (int32_t)tokens;
    }
    bool ok = true;
    for (const op *source = code->ops; ok && source < code->ops + code->op_count; source++)
        ok = source->kind == OP_ROPE
                 ? plan_rope(device, &source->rope, error)
                 : source->kind != OP_ATTEND || plan_attend(device, source, error);
    return ok;
}

/* ---- Launches -------------------------------------------------------------------------------- */

static gpu_range gain_of(gpu *device, const op *norm) {
    return gpu_upload(device, norm ? norm->norm.gain : NULL, norm ? (size_t)norm->norm.slice : 0);
}

static void add_heads(gpu *device, const stage *fused, gpu_heads job, gpu_range rows,
                      gpu_range cache) {
    gpu_kernel_spec spec = {
        "heads",
        HEAD_THREADS,
        5,
        3 << 3,
        {{"SIZE", MAX(job.key_size, job.value_size)}, {"INT8", device->int8_cache}}};
    if (fused->rope) {
        job.rope = (uint32_t)find_rope(device, &fused->rope->rope);
        job.pairs = (uint32_t)fused->rope->rope.pairs;
    }
    if ((job.norms_queries = fused->query_norm != NULL))
        job.query_epsilon = fused->query_norm->norm.epsilon;
    if ((job.norms_keys = fused->key_norm != NULL)) {
        job.key_epsilon = fused->key_norm->norm.epsilon;
        job.key_norm_start = job.key_size - (uint32_t)fused->key_norm->norm.slice;
    }
    gpu_launch launch = {job.query_heads + job.cache_heads * (job.value_size ? 2 : 1), 1};
    GPU_ADD_LAUNCH(device, spec, launch, job, gain_of(device, fused->query_norm),
                   gain_of(device, fused->key_norm), rows, cache);
}

static void add_rope(gpu *device, const op *source) {
    gpu_rows rows = gpu_rows_at(device, source->input);
    gpu_heads job = {rows.view,
                     .query_heads = (uint32_t)(source->input.width / source->rope.head_size),
                     .key_size = (uint32_t)source->rope.head_size};
    add_heads(device, &(stage){.rope = source}, job, rows.range, device->rooms[ROOM_UNUSED]);
}

/* The first shard's launch also turns the queries. */
static void add_write(gpu *device, const stage *fused) {
    const op *write = fused->write;
    const program_kv_cache *cache = &device->code->caches[write->cache];
    gpu_rows rows = gpu_rows_at(device, fused->source->input);
    for (int32_t head = 0, each = gpu_shard_heads(device, cache); head < cache->heads;
         head += each) {
        int32_t values = write->input.column + cache->heads * cache->key_size;
        int32_t queries = fused->rope && !head ? fused->source->input.width / cache->key_size : 0;
        gpu_heads job = {rows.view,
                         (uint32_t)(write->input.column + head * cache->key_size),
                         (uint32_t)(values + head * cache->value_size),
                         (uint32_t)queries,
                         (uint32_t)MIN(each, cache->heads - head),
                         (uint32_t)cache->key_size,
                         cache->values_in_keys ? 0 : (uint32_t)cache->value_size,
                         step_in_swa_pool(&device->limits, cache)};
        add_heads(device, fused, job, rows.range, device->shards[write->cache][head / each]);
    }
}

static gpu_attend attend_job(const gpu *device, const op *source) {
    const op_attend *attend = &source->attend;
    const program_kv_cache *cache = &device->code->caches[attend->cache];
    return (gpu_attend){gpu_rows_at(device, source->input).view,
                        gpu_rows_at(device, source->output).view,
                        .key_size = (uint32_t)cache->key_size,
                        .value_size = (uint32_t)cache->value_size,
                        .value_skip = entry_of(device, cache).value_skip,
                        .pool = step_in_swa_pool(&device->limits, cache),
                        .page_size = (uint32_t)device->limits.page_size,
                        .sliding_window = (uint32_t)attend->sliding_window,
                        .chunked = attend->chunked,
                        .has_sinks = attend->sinks != NULL,
                        .period = (uint32_t)MAX(attend->period, 1),
                        .lead = (uint32_t)attend->lead,
                        .scale = attend->scale,
                        .growth = attend->growth,
                        .farthest = attend->distance_bias ? (uint32_t)attend->farthest : 0};
}

static void add_attend(gpu *device, const op *source, const gpu_task_kind *kind, gpu_range sinks) {
    const program_kv_cache *cache = &device->code->caches[source->attend.cache];
    entry_shape entry = entry_of(device, cache);
    gpu_kernel_spec attend = {"attend",
                              GPU_ATTEND_KEYS,
                              6,
                              3 << 4,
                              {{"QUERIES", (uint32_t)kind->queries},
                               {"KEY_UNITS", entry.key_units},
                               {"VALUE_UNITS", entry.value_units},
                               {"VALUE_START", entry.value_start},
                               {"INT8", device->int8_cache}}};
    gpu_kernel_spec merge = {"merge", GPU_ATTEND_KEYS, 4, 1 << 3};
    memcpy(merge.constants, attend.constants, sizeof merge.constants);
    gpu_range output = gpu_rows_at(device, source->output).range;
    gpu_attend job = attend_job(device, source);
    job.list = (uint32_t)find_kind(device, kind);
    job.group = (uint32_t)kind->group;
    for (int32_t head = 0, each = gpu_shard_heads(device, cache); head < cache->heads;
         head += each) {
        job.first_head = (uint32_t)head;
        job.heads = (uint32_t)MIN(each, cache->heads - head);
        gpu_launch launch = {job.heads, (uint32_t)kind->queries, BY_TASKS, (int32_t)job.list};
        launch.flops = 2.0 * job.heads * kind->queries * (job.key_size + job.value_size);
        GPU_ADD_LAUNCH(
            device, attend, launch, job, sinks, device->shards[source->attend.cache][head / each],
            gpu_rows_at(device, source->input).range, output, device->rooms[ROOM_PARTIALS]);
        launch.extent = BY_SPLIT_TASKS;
        launch.flops = 0;
        GPU_ADD_LAUNCH(device, merge, launch, job, sinks, device->rooms[ROOM_PARTIALS], output);
    }
}

void gpu_add_attention(gpu *device, const stage *fused) {
    const op *source = fused->source;
    if (source->kind == OP_ROPE)
        add_rope(device, source);
    if (source->kind == OP_KV_WRITE)
        add_write(device, &(stage){source, .write = source});
    if (source->kind != OP_ATTEND)
        return;
    if (fused->write)
        add_write(device, fused);
    gpu_task_kind kinds[2];
    int count = kinds_of(device, source, kinds);
    const op_attend *attend = &source->attend;
    size_t heads = (size_t)kinds->heads * (size_t)kinds->group;
    gpu_range sinks = attend->distance_bias ? gpu_upload(device, attend->distance_bias,
                                                         heads * (2 * (size_t)attend->farthest + 1))
                                            : gpu_upload(device, attend->sinks, heads);
    for (int i = 0; i < count; i++)
        if ((int64_t)device->limits.tokens * kinds[i].group > kinds[i].fewer)
            add_attend(device, source, &kinds[i], sinks);
}
