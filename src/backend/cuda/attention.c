/* Paged attention: the size of the KV cache, and the kernels that write and read it. */
#include "backend/cuda/device.h"

#include "base/memory.h"

#define LOG2_E 1.44269504f

int32_t cuda_head_size(const program_kv_cache *cache) {
    int32_t size = MAX(cache->key_size, cache->value_size);
    if (cache->values_in_keys)
        return LATENT_SIZE;
    return size <= 64                ? 64
           : size <= 128             ? 128
           : size <= MAX_NARROW_SIZE ? MAX_NARROW_SIZE
                                     : WIDE_SIZE;
}

int32_t cuda_chunk_bytes(const cuda *device, const program_kv_cache *cache) {
    int32_t size = cuda_head_size(cache);
    return CHUNK_KINDS(size) * CHUNK_KEYS *
           (device->int8_cache ? size + (int32_t)sizeof(float) : 2 * size);
}

size_t cuda_block_bytes(const cuda *device, const program_kv_cache *cache) {
    return (size_t)cache->heads * (size_t)cuda_chunk_bytes(device, cache);
}

static bool classify(cuda *device, const op *source, int32_t *index, ingle_error *error) {
    const program_kv_cache *cache = &device->code->caches[source->attend.cache];
    cuda_attention_kind kind = {cache->heads,
                                source->input.width / cache->key_size / cache->heads,
                                source->attend.sliding_window,
                                source->attend.chunked,
                                step_in_swa_pool(&device->limits, cache),
                                cuda_head_size(cache),
                                (int32_t)source->attend.mask,
                                source->attend.radius};
    if (source->attend.distance_bias && (kind.size != BIASED_SIZE || device->int8_cache))
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "the CUDA back end lacks ATTEND with distance_bias for heads over %d or "
                         "an 8-bit cache; use --device cpu",
                         BIASED_SIZE);
    for (*index = 0; *index < device->kind_count; ++*index)
        if (memcmp(&device->kinds[*index], &kind, sizeof kind) == 0)
            return true;
    if (device->kind_count == MAX_ATTENTION_KINDS)
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "the CUDA back end lacks ATTEND in more than %d shapes; use --device cpu",
                         MAX_ATTENTION_KINDS);
    device->kinds[device->kind_count++] = kind;
    return true;
}

bool cuda_attention_classify(cuda *device, ingle_error *error) {
    const program *code = device->code;
    device->kind_count = 0;
    for (const program_kv_cache *cache = code->caches; cache < code->caches + code->cache_count;
         cache++) {
        int32_t size = MAX(cache->key_size, cache->value_size);
        if (size > cuda_head_size(cache) ||
            (cache->values_in_keys && (size - cache->value_size) % 2))
            return error_set(error, INGLE_ERROR_UNSUPPORTED,
                             "the CUDA back end lacks ATTEND for heads of %d, as its widest are "
                             "%d; use --device cpu",
                             size, cuda_head_size(cache));
    }
    for (size_t i = 0; i < code->op_count; i++)
        if (code->ops[i].kind == OP_ATTEND &&
            !classify(device, &code->ops[i], &device->constants[i].kind, error))
            return false;
    return true;
}

/* ---- Launches -------------------------------------------------------------------------------- */

static void prepare(card *gpu, const cuda_attention *job, int32_t size, int32_t rows) {
    int32_t heads = job->heads * (job->group + 2);
    card_launch(gpu, card_find(gpu, "prepare_%d", size),
                (card_grid){rows, ROW_THREADS, .rows = DIV_UP(heads, ROW_THREADS / 32)}, job);
}

static void attend_short(card *gpu, cuda_attention job, int32_t size, int32_t rows) {
    /* More warps, each with a shorter ring, end sooner while the card is far from full. */
    bool are_few = job.unprepared && job.group <= INT8_QUERIES && !job.distance_bias &&
                   2 * rows * job.heads <= gpu->multiprocessors;
    int32_t warps = job.int8 || are_few ? INT8_WARPS(size) : SHORT_WARPS;
    int32_t stage_bytes = warps * job.chunk_bytes;
    int32_t line_bytes = (2 + SHORT_QUERIES) * (size + 8) * 2;
    int32_t stages = (card_shared_bytes(gpu, 2) - line_bytes) / stage_bytes;
    job.stages = MAX(MIN(stages, job.int8 ? INT8_STAGES : SHORT_MAX_STAGES), 1);
    int32_t blocks = MAX(rows * job.heads, gpu->multiprocessors * (rows > 2 ? 2 : 1));
    card_launch(gpu,
                card_find(gpu, "attend_short_%s_%d",
                          job.int8  ? "int8"
                          : are_few ? "few"
                                    : "f16",
                          size),
                (card_grid){blocks, warps * 32, job.stages * stage_bytes + line_bytes}, &job);
    gpu->even = blocks == gpu->multiprocessors;
}

/* An encoder's attention can take seconds, so it is launched some whole waves at a time. */
static void launch_in_pieces(cuda *device, void *kernel, card_grid grid, cuda_attention job) {
    const cuda_list list = device->pinned_step->long_tasks[job.kind];
    const cuda_attention_task *tasks =
        (const void *)((const uint8_t *)device->pinned_step + list.offset);
    int32_t chunks = 1, wave = device->card.multiprocessors;
    for (int32_t i = 0; i < list.count; i++)
        chunks = MAX(chunks, tasks[i].end_chunk - tasks[i].first_chunk);
    double block_flops = 4.0 * job.long_queries * job.size * chunks * CHUNK_KEYS;
    double most = fmax(floor(cuda_piece_flops(device) / (block_flops * wave)), 1) * wave;
    for (int32_t all = grid.blocks; job.first_block < all; job.first_block += grid.blocks) {
        grid.blocks = (int32_t)fmin(all - job.first_block, most);
        if (cuda_make_way(device, block_flops * grid.blocks))
            card_launch(&device->card, kernel, grid, &job);
    }
}

static void attend_long(cuda *device, cuda_attention job, const cuda_shape *shape) {
    card *gpu = &device->card;
    bool hopper = cuda_long_on_hopper(device, job.size);
    int32_t threads = LONG_WARPS(job.size, hopper) * 32;
    int32_t score_bytes = job.size > MAX_NARROW_SIZE ? threads * LONG_KEYS(job.size) * 2 : 0;
    card_grid grid = {shape->long_tasks[job.kind] * job.heads, threads,
                      LONG_STAGES(job.size) * LONG_STAGE_BYTES(job.size) + score_bytes +
                          SWIZZLE_BYTES};
    job.long_queries = LONG_QUERIES(job.size, hopper);
    void *kernel = card_find(gpu, "%sattend_long_%d", hopper ? "hopper_" : "", job.size);
    if (device->is_encoder && job.size <= MAX_NARROW_SIZE)
        launch_in_pieces(device, kernel, grid, job);
    else
        card_launch(gpu, kernel, grid, &job);
    if (shape->long_splits[job.kind])
        card_launch(gpu, card_find(gpu, "merge_long"), (card_grid){grid.blocks, ROW_THREADS}, &job);
}

/* The stage is an ATTEND, or a KV_WRITE that none absorbed. */
void cuda_attention_encode(cuda *device, const stage *attention, const cuda_shape *shape) {
    const op *source = attention->source;
    bool attends = source->kind == OP_ATTEND;
    const op *write = attends ? attention->write : source;
    int32_t index = attends ? source->attend.cache : source->cache;
    const program_kv_cache *cache = &device->code->caches[index];
    int32_t size = cuda_head_size(cache), rows = shape->rows[ROWS_TOKENS];
    cuda_attention job = {
        .step = device->step,
        .cache = device->caches[index],
        .chunk_bytes = cuda_chunk_bytes(device, cache),
        .int8 = device->int8_cache,
        .heads = cache->heads,
        .key_size = cache->key_size,
        .value_size = cache->value_size,
        .value_start = cache->values_in_keys ? cache->key_size - cache->value_size : 0,
        .pool = step_in_swa_pool(&device->limits, cache),
        .size = size,
        .entries = write ? cuda_view(device, write->input, shape, false) : (cuda_rows){0},
        .query_norm = cuda_constants_of(device, attention->query_norm).norm,
        .key_norm = cuda_constants_of(device, attention->key_norm).norm,
        .rope = cuda_constants_of(device, attention->rope).rope,
        .prepared = device->prepared,
        .unprepared = attends && write && shape->single_tokens && size <= MAX_NARROW_SIZE,
        .partials = device->partials,
        .arrivals = device->arrivals,
    };
    if (attends) {
        job.kind = cuda_constants_of(device, source).kind;
        job.group = device->kinds[job.kind].group;
        job.sliding_window = source->attend.sliding_window;
        job.chunked = source->attend.chunked;
        job.sinks = cuda_constants_of(device, source).sinks;
        job.distance_bias = cuda_constants_of(device, source).distance_bias;
        job.farthest = source->attend.farthest;
        job.growth = source->attend.growth;
        job.period = source->attend.period;
        job.lead = source->attend.lead;
        job.scale = source->attend.scale * LOG2_E;
        job.queries = cuda_view(device, source->input, shape, false);
        job.output = cuda_view(device, source->output, shape, attention->packs_output);
    }
    if (!job.unprepared)
        prepare(&device->card, &job, size, rows);
    if (attends && shape->short_runs && size <= MAX_NARROW_SIZE)
        attend_short(&device->card, job, size, MIN(rows, device->limits.sequences));
    if (attends)
        attend_long(device, job, shape);
}
