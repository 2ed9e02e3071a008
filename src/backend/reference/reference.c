#include "backend/reference/reference.h"

#include "base/memory.h"

#include <stdio.h>

/* The sizes of a reference_room's arrays. */
typedef struct room_sizes {
    size_t scratch_bytes, columns, values, context, vocabulary;
} room_sizes;

static void fit_weight(room_sizes *sizes, const weight *matrix) {
    sizes->scratch_bytes = MAX(sizes->scratch_bytes, weight_scratch_bytes(matrix));
    sizes->columns = MAX(sizes->columns, (size_t)matrix->columns);
}

static room_sizes measure_room(const program *code, const step_limits *limits) {
    room_sizes sizes = {.context = (size_t)limits->context};
    for (const op *action = code->ops; action < code->ops + code->op_count; action++) {
        const weight *matrices[MATMUL_MAX_PARTS];
        for (int32_t i = op_weights(action, matrices); i-- > 0;)
            fit_weight(&sizes, matrices[i]);
        if (action->kind == OP_EXPERTS)
            sizes.values = MAX(sizes.values, reference_experts_floats(action));
        if (action->kind == OP_DELTA_NET)
            sizes.values = MAX(sizes.values,
                               reference_delta_net_floats(&code->states[action->delta_net.state]));
        if (action->kind == OP_SAMPLE)
            sizes.vocabulary = (size_t)action->input.width;
    }
    return sizes;
}

static size_t slot_bytes(program_kv_cache cache) {
    return (size_t)program_kv_cache_width(&cache) * sizeof(float);
}

/* Returns the places (free). */
static buffer_place *plan(const backend *base, const program *code, const step_limits *limits,
                          size_t *floats, ingle_error *error) {
    if (!backend_check(base, code, error))
        return NULL;
    int32_t rows[] = {[ROWS_TOKENS] = limits->tokens,
                      [ROWS_OUTPUTS] = step_most_rows(limits, ROWS_OUTPUTS),
                      [ROWS_LOGITS] = limits->logits};
    buffer_place *places = mem_array(code->buffer_count, sizeof *places);
    if (places ? program_plan(code, rows, places, floats, error) : error_memory(error))
        return places;
    free(places);
    return NULL;
}

static bool reference_measure(backend *base, const program *code, const step_limits *limits,
                              backend_needs *needs, ingle_error *error) {
    size_t floats;
    buffer_place *places = plan(base, code, limits, &floats, error);
    if (!places)
        return false;
    free(places);
    room_sizes sizes = measure_room(code, limits);
    uint64_t room_bytes =
        sizes.scratch_bytes + (sizes.columns + sizes.values + sizes.context) * sizeof(float) +
        sizes.vocabulary * (sizeof(float) + sizeof(int32_t) + sizeof(ingle_token_value));
    uint64_t threads = (uint64_t)thread_pool_size(((reference *)base)->workers);
    *needs = (backend_needs){.scratch_bytes = floats * sizeof(float) + threads * room_bytes};
    for (size_t i = 0; i < code->cache_count; i++) {
        needs->cache_bytes_per_token += slot_bytes(code->caches[i]);
        needs->swa_bytes_per_token +=
            code->caches[i].sliding_window ? slot_bytes(code->caches[i]) : 0;
    }
    for (size_t i = 0; i < code->state_count; i++)
        needs->state_bytes += program_state_floats(&code->states[i]) * sizeof(float);
    return true;
}

static bool make_rooms(reference *device, room_sizes sizes) {
    arena *memory = &device->memory;
    size_t threads = (size_t)thread_pool_size(device->workers);
    if (!(device->rooms = arena_array(memory, threads, sizeof *device->rooms)))
        return false;
    for (reference_room *room = device->rooms; room < device->rooms + threads; room++) {
        room->scratch = arena_array(memory, sizes.scratch_bytes, 1);
        room->weights = arena_array(memory, sizes.columns, sizeof *room->weights);
        room->values = arena_array(memory, sizes.values, sizeof *room->values);
        room->scores = arena_array(memory, sizes.context, sizeof *room->scores);
        room->adjusted = arena_array(memory, sizes.vocabulary, sizeof *room->adjusted);
        room->counts = arena_array(memory, sizes.vocabulary, sizeof *room->counts);
        room->ranked = arena_array(memory, sizes.vocabulary, sizeof *room->ranked);
        if (!room->scratch || !room->weights || !room->values || !room->scores || !room->adjusted ||
            !room->counts || !room->ranked)
            return false;
    }
    return true;
}

static bool reserve(reference_cache *cache, size_t slots, size_t bytes) {
    return size_multiply(slots, bytes, &cache->bytes) &&
           (cache->slots = mem_reserve(cache->bytes, false));
}

static bool make_caches(reference *device, const step_limits *limits) {
    const program *code = device->code;
    device->caches = arena_array(&device->memory, code->cache_count, sizeof *device->caches);
    device->states = arena_array(&device->memory, code->state_count, sizeof *device->states);
    bool ok = device->caches && device->states;
    for (size_t i = 0; ok && i < code->cache_count; i++) {
        size_t pages = (size_t)step_page_count(limits, &code->caches[i]);
        ok = reserve(&device->caches[i], pages * (size_t)limits->page_size,
                     slot_bytes(code->caches[i]));
    }
    for (size_t i = 0; ok && i < code->state_count; i++)
        ok = reserve(&device->states[i], (size_t)limits->state_slots,
                     program_state_floats(&code->states[i]) * sizeof(float));
    return ok;
}

static bool reference_compile(backend *base, const program *code, const step_limits *limits,
                              ingle_error *error) {
    reference *device = (reference *)base;
    device->code = code;
    device->limits = *limits;
    size_t floats;
    if (!(device->places = plan(base, code, limits, &floats, error)))
        return false;
    device->activations = arena_array(&device->memory, floats, sizeof(float));
    return (device->activations && make_rooms(device, measure_room(code, limits)) &&
            make_caches(device, limits)) ||
           error_memory(error);
}

static void reference_submit(void *self, step *batch) {
    const reference *device = self;
    size_t end = program_part_end(device->code, batch->part);
    for (size_t i = program_part_start(device->code, batch->part); i < end && step_goes_on(batch);
         i++)
        reference_run_op(device, &device->code->ops[i], batch);
}

static bool reference_transfer(void *self, const step_transfer *copy,
                               __attribute__((unused)) ingle_error *error) {
    const reference *device = self;
    const program *code = device->code;
    uint8_t *host = copy->bytes;
    for (int32_t at = 0; at < copy->count; at++) {
        size_t number = (size_t)copy->numbers[at];
        for (size_t i = 0; copy->pool == POOL_STATES && i < code->state_count; i++)
            step_transfer_part(copy, &host, device->states[i].slots, number,
                               program_state_floats(&code->states[i]) * sizeof(float));
        for (size_t i = 0; i < code->cache_count; i++)
            if (step_pool_of(&device->limits, &code->caches[i]) == copy->pool)
                step_transfer_part(copy, &host, device->caches[i].slots, number,
                                   slot_bytes(code->caches[i]) * (size_t)device->limits.page_size);
    }
    return true;
}

static void reference_close(backend *base) {
    reference *device = (reference *)base;
    for (size_t i = 0; device->caches && i < device->code->cache_count; i++)
        mem_release(device->caches[i].slots, device->caches[i].bytes);
    for (size_t i = 0; device->states && i < device->code->state_count; i++)
        mem_release(device->states[i].slots, device->states[i].bytes);
    thread_pool_free(device->workers);
    arena_free(&device->memory);
    free(device->places);
    free(device);
}

static backend *reference_open(const backend_options *options, ingle_error *error) {
    thread_pool *workers = thread_pool_new(options->threads, error);
    if (!workers)
        return NULL;
    reference *device = mem_array(1, sizeof *device);
    if (!device) {
        thread_pool_free(workers);
        (void)error_memory(error);
        return NULL;
    }
    device->workers = workers;
    device->base = backend_on_host(&backend_reference, 2e9 * thread_pool_size(workers));
    snprintf(device->base.description, sizeof device->base.description, "reference (%d thread%s)",
             thread_pool_size(workers), thread_pool_size(workers) == 1 ? "" : "s");
    return &device->base;
}

#define GATES "GATE_SILU GATE_GELU GATE_SIGMOID GATE_CLAMPED"
static const backend_features features = {
    .ops = {[OP_EMBED] = "scale stays_mapped",
            [OP_NORM] = "adds scale",
            [OP_MATMUL] = ("bias MATMUL_STORE MATMUL_ADD MATMUL_SWIGLU " GATES),
            [OP_ROPE] = "axes",
            [OP_KV_WRITE] = "sliding_window values_in_keys",
            [OP_ATTEND] = ("sliding_window values_in_keys chunked sinks growth " EVERY_MASK),
            [OP_GATHER] = "recalls",
            [OP_EXPORT] = "",
            [OP_SAMPLE] = "soft_cap",
            [OP_GATE] = GATES,
            [OP_HEADS] = "kept",
            [OP_EXPERTS] = ("sigmoid normalizes router.bias scales groups SHARED_NONE SHARED_PLAIN "
                            "SHARED_GATED bias weighs_input adds adapters " GATES),
            [OP_DELTA_NET] = "",
            [OP_PERMUTE] = "",
            [OP_ADD] = "",
            [OP_LORA] = "",
            [OP_SUPPLY] = "adds",
            [OP_LAYER_NORM] = "",
            [OP_ACTIVATE] = EVERY_ACTIVATION,
            [OP_MERGE] = "averages",
            [OP_NEARBY] = "head_size",
            [OP_INPUT] = "",
            [OP_OUTPUT] = ""},
    .has_every_format = true,
};

const backend_type backend_reference = {
    .name = "reference",
    .open = reference_open,
    .measure = reference_measure,
    .compile = reference_compile,
    .submit = reference_submit,
    .wait = backend_wait_on_host,
    .close = reference_close,
    .features = &features,
    .transfer = reference_transfer,
};
