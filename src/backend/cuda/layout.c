/* Measures and takes the card's memory: scratch space, the cache and the ops' small constants. */
#include "backend/cuda/device.h"

#include "base/memory.h"

enum {
    ALIGNMENT = 256,
    OVERREAD_BYTES = 256 * PACKED_ROW_BYTES, /* a product reads whole runs of tokens */
};

/* Hands out parts of one allocation, or only counts them while there is none. */
typedef struct carver {
    uint8_t *memory;
    size_t bytes;
} carver;

static void *carve(carver *self, size_t bytes) {
    void *part = self->memory ? self->memory + self->bytes : NULL;
    self->bytes += ROUND_UP(bytes, ALIGNMENT);
    return part;
}

static size_t token_rows(const cuda *device) {
    return ROUND_UP((size_t)device->limits.tokens, 8);
}

static const float *carve_floats(cuda *device, carver *space, const float *values, int32_t count) {
    float *part = carve(space, ROUND_UP((size_t)count, TILE_COLUMNS) * sizeof *values);
    if (part)
        CARD_CALL(&device->card, cuMemcpyHtoDAsync, part, values, (size_t)count * sizeof *values,
                  device->card.stream);
    return part;
}

static void carve_rope(cuda *device, carver *space, size_t index) {
    const op *ops = device->code->ops;
    op_rope rope = ops[index].rope;
    cuda_constants *constants = &device->constants[index];
    for (size_t i = 0; i < index; i++)
        if (ops[i].kind == OP_ROPE && ops[i].rope.frequencies == rope.frequencies &&
            ops[i].rope.pairs == rope.pairs && ops[i].rope.scale == rope.scale) {
            constants->rope = device->constants[i].rope;
            return;
        }
    constants->first_rope = true;
    constants->rope = (cuda_rope){.pairs = rope.pairs, .scale = rope.scale};
    constants->rope.frequencies = carve_floats(device, space, rope.frequencies, rope.pairs);
    constants->rope.turns =
        carve(space, token_rows(device) * (size_t)rope.pairs * 2 * sizeof(float));
}

static size_t carve_scratch(cuda *device, uint8_t *memory) {
    carver space = {memory};
    size_t packed_columns = 0, query_items = 0, logit_pitch = 0;
    for (size_t i = 0; i < device->code->op_count; i++) {
        const op *source = &device->code->ops[i];
        if (source->kind == OP_NORM)
            device->constants[i].norm =
                (cuda_norm){carve_floats(device, &space, source->norm.gain, source->norm.slice),
                            source->norm.epsilon};
        if (source->kind == OP_ROPE)
            carve_rope(device, &space, i);
        if (source->kind == OP_MATMUL)
            packed_columns =
                MAX(packed_columns, ROUND_UP((size_t)source->input.width, TILE_COLUMNS));
        if (source->kind == OP_SAMPLE)
            logit_pitch = MAX(logit_pitch, device->places[source->input.buffer].stride);
    }
    for (const cuda_attention_kind *kind = device->kinds; kind < device->kinds + device->kind_count;
         kind++)
        query_items = MAX(query_items, (size_t)kind->heads * (size_t)(kind->group * kind->size));
    size_t logits = (size_t)device->limits.logits;
    device->activations = carve(&space, device->activation_floats * sizeof(float) + OVERREAD_BYTES);
    device->packed = carve(&space, token_rows(device) * packed_columns * 2 + OVERREAD_BYTES);
    device->prepared = carve(&space, token_rows(device) * query_items * 2);
    device->partials = carve(&space, PARTIALS_BYTES);
    device->arrivals = carve(&space, ARRIVAL_COUNT * sizeof(uint32_t));
    device->adjusted = carve(&space, logits * logit_pitch * sizeof(float));
    device->seen = carve(&space, logits * DIV_UP(logit_pitch, 32) * sizeof(uint32_t));
    device->step = carve(&space, cuda_step_capacity(device));
    return space.bytes;
}

static size_t block_bytes(const cuda *device, const program_cache *cache) {
    return (size_t)cache->heads * (size_t)cuda_chunk_bytes(device, cache);
}

void cuda_layout_free(cuda *device) {
    free(device->stages);
    free(device->constants);
    free(device->places);
    free(device->caches);
}

bool cuda_layout_plan(cuda *device, const program *code, const step_limits *limits,
                      backend_needs *needs, ingle_error *error) {
    if (!program_refuse_extensions(code, "CUDA", error))
        return false;
    cuda_layout_free(device);
    device->code = code;
    device->limits = *limits;
    device->stages = mem_array(code->op_count, sizeof *device->stages);
    device->constants = mem_array(code->op_count, sizeof *device->constants);
    device->places = mem_array(code->buffer_count, sizeof *device->places);
    device->caches = mem_array(code->cache_count, sizeof *device->caches);
    if (!device->stages || !device->constants || !device->places || !device->caches)
        return error_memory(error);
    int32_t rows = (int32_t)token_rows(device);
    const int32_t max_rows[] = {rows, rows, ROUND_UP(limits->logits, 8)};
    if (!stages_fuse(code, device->stages, error) || !cuda_attention_classify(device, error) ||
        !stages_plan(code, device->stages, max_rows, device->places, &device->activation_floats,
                     error))
        return false;
    if (cuda_step_capacity(device) > INT32_MAX)
        return error_set(error, INGLE_ERROR_LIMIT,
                         "the page tables of %d sequences of %d tokens would pass 2 GiB; lower "
                         "--max-num-seqs or --max-model-len",
                         limits->sequences, limits->context);
    *needs = (backend_needs){carve_scratch(device, NULL) + cuda_weights_overhead(code)};
    for (size_t i = 0; i < code->cache_count; i++)
        needs->cache_bytes_per_token += block_bytes(device, &code->caches[i]) / CHUNK_KEYS;
    return true;
}

static size_t carve_caches(cuda *device, uint8_t *memory) {
    const step_limits *limits = &device->limits;
    size_t blocks = (size_t)limits->pages * (size_t)(limits->page_size / CHUNK_KEYS);
    carver space = {memory};
    for (size_t i = 0; i < device->code->cache_count; i++)
        device->caches[i] = carve(&space, blocks * block_bytes(device, &device->code->caches[i]));
    return space.bytes;
}

void cuda_layout_take(cuda *device) {
    card *gpu = &device->card;
    carve_scratch(device, card_zeros(gpu, carve_scratch(device, NULL), "scratch space"));
    carve_caches(device, card_memory(gpu, carve_caches(device, NULL), "cache"));
    device->pinned_step = card_pinned(gpu, cuda_step_capacity(device));
    device->pinned_results =
        card_pinned(gpu, (size_t)device->limits.logits * sizeof *device->pinned_results);
}
