/* The CPU back end's table: choosing kernels, laying out memory and walking the op list. */
#include "backend/cpu/cpu.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "base/ranges.h"
#include "base/system.h"

#include <stdio.h>

enum { ALIGNMENT = 128 };

static const cpu_kernels *choose_kernels(const char *name, ingle_error *error) {
    buffer names = {0};
    const cpu_kernels *kernels;
    for (int32_t i = 0; (kernels = cpu_kernels_available(i)); i++) {
        if (!name || strcmp(name, kernels->name) == 0)
            break;
        buffer_add_format(&names, "%scpu:%s", i ? ", " : "", kernels->name);
    }
    if (!kernels)
        error_write(error, INGLE_ERROR_UNSUPPORTED,
                    "this processor cannot run \"cpu:%.64s\"; it can run %s", name,
                    buffer_string(&names));
    buffer_free(&names);
    return kernels;
}

static backend *cpu_open(const backend_options *options, ingle_error *error) {
    const cpu_kernels *kernels = choose_kernels(options->variant, error);
    if (!kernels)
        return NULL;
    cpu *device = mem_array(1, sizeof *device);
    if (!device) {
        (void)error_memory(error);
        return NULL;
    }
    device->base = backend_on_host(&backend_cpu, 100e9 * options->threads);
    snprintf(device->base.description, sizeof device->base.description, "cpu (%s, %d thread%s)",
             kernels->name, options->threads, options->threads == 1 ? "" : "s");
    device->base.can_map_experts = !RANGES_ARE_COPIED;
#if defined(__wasm__)
    device->base.advice.tokens = 32; /* a request can be stopped only between steps */
#endif
    device->kernels = kernels;
    device->threads = options->threads;
    device->int8_cache = options->int8_cache;
    device->workers = thread_pool_new(options->threads, error);
    if (!device->workers) {
        free(device);
        return NULL;
    }
    return &device->base;
}

static void cpu_close(backend *base) {
    cpu *device = (cpu *)base;
    thread_pool_free(device->workers);
    for (int pool = 0; pool < 2; pool++)
        mem_release(device->pools[pool], device->pool_bytes[pool]);
    mem_release(device->states, device->states_bytes);
    arena_free(&device->constants);
    mem_release(device->scratch, device->scratch_bytes);
    cpu_matrices_free(&device->matrices);
    free(device->caches);
    free(device->places);
    free(device->ops);
    free(device);
}

/* ---- Memory ---------------------------------------------------------------------------------- */

cpu_matrix cpu_plan_matrix(const cpu *device, const op *source, const weight *matrix) {
    cpu_matrix planned = cpu_matrix_plan(matrix, cpu_packed_format(device, source, matrix),
                                         cpu_moe_members(source), device->kernels);
    planned.mapped = source->kind == OP_EXPERTS && device->base.maps_experts;
    return planned;
}

static void plan_pool(cpu *device, bool is_swa) {
    size_t bytes = 0, chunk_bytes = 0;
    for (size_t i = 0; i < device->code->cache_count; i++) {
        const program_kv_cache *cache = &device->code->caches[i];
        if ((cache->sliding_window > 0) != is_swa)
            continue;
        device->caches[i] =
            (cpu_kv_cache){cpu_attention_shape(cache, device->int8_cache), cache, bytes};
        chunk_bytes = device->caches[i].shape.bytes;
        bytes += (size_t)cache->heads * chunk_bytes;
    }
    /* An odd count of chunks spreads one head's over all the sets of the processor's caches. */
    bool crowds = chunk_bytes && bytes % (2 * chunk_bytes) == 0 && bytes >= 32 * chunk_bytes;
    device->block_bytes[is_swa] = bytes + (crowds ? chunk_bytes : 0);
}

static cpu_room op_room(const cpu *device, const op *source) {
    switch (source->kind) {
    case OP_MATMUL:
        return cpu_matmul_room(device, source);
    case OP_ATTEND:
        return cpu_attention_room(device, source);
    case OP_HEADS:
    case OP_EXPERTS:
        return cpu_moe_room(device, source);
    case OP_DELTA_NET:
        return cpu_delta_net_room(device, source);
    case OP_SAMPLE:
        return cpu_sample_room(source);
    case OP_LORA:
        return cpu_lora_room(device, source);
    case OP_EMBED:
    case OP_NORM:
    case OP_ROPE:
    case OP_KV_WRITE:
    case OP_GATHER:
    case OP_EXPORT:
    case OP_GATE:
    case OP_PERMUTE:
    case OP_ADD:
    case OP_SUPPLY:
    case OP_LAYER_NORM:
    case OP_ACTIVATE:
    case OP_MERGE:
        return cpu_rows_room(device, source);
    case OP_INPUT:
    case OP_OUTPUT:
    case OP_NEARBY:
    case OP_KIND_COUNT:
        break;
    }
    return (cpu_room){0};
}

static void plan_rooms(cpu *device) {
    device->room = (cpu_room){0};
    for (size_t i = 0; i < device->code->op_count; i++) {
        const op *source = &device->code->ops[i];
        cpu_room room = op_room(device, source);
        device->room.shared_bytes = MAX(device->room.shared_bytes, room.shared_bytes);
        device->room.thread_bytes = MAX(device->room.thread_bytes, room.thread_bytes);
        if (source->kind == OP_ROPE)
            device->max_pairs = MAX(device->max_pairs, (size_t)source->rope.pairs);
        if (source->kind == OP_SAMPLE)
            device->max_vocab = MAX(device->max_vocab, (size_t)source->input.width);
    }
    device->room.thread_bytes = ROUND_UP(device->room.thread_bytes, ALIGNMENT);
}

static void *carve(cpu *device, size_t bytes) {
    void *part = device->scratch ? device->scratch + device->scratch_bytes : NULL;
    device->scratch_bytes += ROUND_UP(bytes, ALIGNMENT);
    return part;
}

/* Divides the scratch memory, or only counts it if there is none yet. */
static void carve_scratch(cpu *device) {
    size_t rows = (size_t)device->limits.tokens, threads = (size_t)device->threads;
    device->scratch_bytes = 0;
    device->row_sequences = carve(device, rows * sizeof(int32_t));
    device->row_loras = carve(device, 2 * rows * sizeof(int32_t));
    size_t chunk_bytes = 0;
    for (size_t i = 0; i < device->code->cache_count; i++)
        chunk_bytes = MAX(chunk_bytes, device->caches[i].shape.bytes);
    device->empty_chunk = carve(device, chunk_bytes);
    device->turns = carve(device, rows * 2 * device->max_pairs * sizeof(float));
    device->shared_room = carve(device, device->room.shared_bytes);
    device->activations = carve(device, device->activation_floats * sizeof(float));
    device->thread_rooms = carve(device, threads * device->room.thread_bytes);
    device->token_counts = carve(device, threads * device->max_vocab * sizeof(int32_t));
}

static bool plan(cpu *device, const program *code, const step_limits *limits, ingle_error *error) {
    if (!backend_check(&device->base, code, error))
        return false;
    device->code = code;
    device->limits = *limits;
    free(device->places);
    free(device->caches);
    device->places = mem_array(code->buffer_count, sizeof *device->places);
    device->caches = mem_array(code->cache_count, sizeof *device->caches);
    if (!device->places || !device->caches)
        return error_memory(error);
    const int32_t max_rows[] = {limits->tokens, step_most_rows(limits, ROWS_OUTPUTS),
                                limits->logits};
    if (!program_plan(code, max_rows, device->places, &device->activation_floats, error))
        return false;
    plan_pool(device, false);
    plan_pool(device, true);
    device->slot_floats = 0;
    for (size_t i = 0; i < code->state_count; i++)
        device->slot_floats += cpu_state_floats(&code->states[i]);
    plan_rooms(device);
    carve_scratch(device);
    return true;
}

static bool cpu_measure(backend *base, const program *code, const step_limits *limits,
                        backend_needs *needs, ingle_error *error) {
    cpu *device = (cpu *)base;
    if (!plan(device, code, limits, error))
        return false;
    *needs = (backend_needs){
        device->scratch_bytes, (device->block_bytes[0] + device->block_bytes[1]) / CHUNK_SLOTS,
        device->block_bytes[1] / CHUNK_SLOTS, device->slot_floats * sizeof(float)};
    return true;
}

/* ---- Compiling ------------------------------------------------------------------------------- */

static bool list_matrices(cpu *device) {
    for (size_t i = 0; i < device->code->op_count; i++) {
        const op *source = &device->code->ops[i];
        const weight *matrices[MATMUL_MAX_PARTS];
        int32_t count = source->kind == OP_EMBED ? 0 : op_weights(source, matrices);
        for (int32_t part = 0; part < count; part++)
            if (!cpu_matrices_add(&device->matrices,
                                  cpu_plan_matrix(device, source, matrices[part])))
                return false;
    }
    return true;
}

static bool bind_ops(cpu *device) {
    const op_rope *turns = NULL;
    for (size_t i = 0; i < device->code->op_count; i++) {
        cpu_op *item = &device->ops[i];
        const op *source = item->source = &device->code->ops[i];
        if (i > 0 && source->part != source[-1].part)
            turns = NULL;
        const weight *matrices[MATMUL_MAX_PARTS];
        for (int32_t part = op_weights(source, matrices); part-- > 0;)
            item->matrices[part] = cpu_matrices_find(&device->matrices, matrices[part]);
        if (source->kind == OP_DELTA_NET && !cpu_delta_net_bind(device, item))
            return false;
        if (source->kind == OP_ROPE) {
            const op_rope *rope = &source->rope;
            item->new_turns = !turns || turns->frequencies != rope->frequencies ||
                              turns->pairs != rope->pairs || turns->scale != rope->scale ||
                              turns->axes != rope->axes;
            turns = rope;
        }
    }
    return true;
}

static bool reads_files(const cpu *device) {
    for (size_t i = 0; i < device->code->op_count; i++)
        if (device->ops[i].source->kind == OP_EMBED && !device->ops[i].matrices[0])
            return true;
    return device->base.maps_experts;
}

static bool reserve_cache(cpu *device) {
    const step_limits *limits = &device->limits;
    for (int pool = 0; pool < 2; pool++) {
        size_t pages = (size_t)step_page_count(limits, &(program_kv_cache){.sliding_window = pool});
        size_t blocks = pages * (size_t)(limits->page_size / CHUNK_SLOTS);
        if (!size_multiply(blocks, device->block_bytes[pool], &device->pool_bytes[pool]) ||
            !(device->pools[pool] = mem_reserve(device->pool_bytes[pool], true)))
            return false;
    }
    return size_multiply((size_t)limits->state_slots, device->slot_floats * sizeof(float),
                         &device->states_bytes) &&
           (device->states = mem_reserve(device->states_bytes, true));
}

static bool cpu_compile(backend *base, const program *code, const step_limits *limits,
                        ingle_error *error) {
    cpu *device = (cpu *)base;
    if (!plan(device, code, limits, error))
        return false;
    device->scratch = mem_reserve(device->scratch_bytes, true);
    device->ops = mem_array(code->op_count, sizeof *device->ops);
    if (!reserve_cache(device) || !device->scratch || !device->ops || !list_matrices(device) ||
        !bind_ops(device))
        return error_memory(error);
    carve_scratch(device);
    base->needs_no_files = !reads_files(device);
    return cpu_matrices_pack(&device->matrices, device->workers, error);
}

/* ---- Running --------------------------------------------------------------------------------- */

/* Gives the time since the last call to an op, if the step is being profiled. */
static void charge(cpu *device, const cpu_op *item) {
    if (!device->batch->op_seconds)
        return;
    double now = system_seconds();
    device->batch->op_seconds[item - device->ops] += now - device->charged_until;
    device->charged_until = now;
}

static void copy_port(const cpu *device, const op *source) {
    buffer_place place = device->places[op_port_view(source).buffer];
    step_copy_port(device->batch, device->code, source, device->activations + place.offset,
                   place.stride);
}

/* Returns how many ops it ran. */
static size_t run_ops(cpu *device, const cpu_op *ops, size_t left) {
    size_t count = 1;
    switch (ops->source->kind) {
    case OP_ATTEND:
        cpu_attention_run(device, ops->source);
        break;
    case OP_SAMPLE:
        cpu_sample_run(device, ops->source);
        break;
    case OP_HEADS:
    case OP_EXPERTS:
        cpu_moe_run(device, ops);
        break;
    case OP_DELTA_NET:
        cpu_delta_net_run(device, ops);
        break;
    case OP_LORA:
        cpu_lora_run(device, ops->source);
        break;
    case OP_NEARBY:
        cpu_nearby_run(device, ops->source);
        break;
    case OP_EMBED:
    case OP_NORM:
    case OP_MATMUL:
    case OP_ROPE:
    case OP_KV_WRITE:
    case OP_GATHER:
    case OP_EXPORT:
    case OP_GATE:
    case OP_PERMUTE:
    case OP_ADD:
    case OP_SUPPLY:
    case OP_LAYER_NORM:
    case OP_ACTIVATE:
    case OP_MERGE:
        count = cpu_rows_run(device, ops, left);
        break;
    case OP_INPUT:
    case OP_OUTPUT:
        copy_port(device, ops->source);
        break;
    case OP_KIND_COUNT:
        break;
    }
    charge(device, ops);
    const cpu_op *last = &ops[count - 1];
    if (last->source->kind == OP_MATMUL) {
        cpu_matmul_run(device, last);
        charge(device, last);
    }
    return count;
}

static void cpu_submit(void *self, step *batch) {
    cpu *device = self;
    device->batch = batch;
    device->charged_until = system_seconds();
    for (int32_t i = 0; i < batch->sequence_count; i++)
        for (int32_t row = 0; row < batch->sequences[i].row_count; row++)
            device->row_sequences[batch->sequences[i].first_row + row] = i;
    step_list_loras(batch, device->row_loras);
    device->is_abandoned = false;
    size_t end = program_part_end(device->code, batch->part);
    for (size_t at = program_part_start(device->code, batch->part);
         at < end && !device->is_abandoned;)
        at += run_ops(device, device->ops + at, end - at);
    device->clock += routing_ticks(batch);
}

static bool cpu_transfer(void *self, const step_transfer *copy,
                         __attribute__((unused)) ingle_error *error) {
    const cpu *device = self;
    size_t blocks = (size_t)(device->limits.page_size / CHUNK_SLOTS);
    uint8_t *host = copy->bytes;
    for (int32_t at = 0; at < copy->count; at++) {
        size_t number = (size_t)copy->numbers[at];
        if (copy->pool == POOL_STATES)
            step_transfer_part(copy, &host, device->states, number,
                               device->slot_floats * sizeof(float));
        for (int pool = 0; pool < 2; pool++)
            if (step_pool_of(&device->limits, &(program_kv_cache){.sliding_window = pool}) ==
                copy->pool)
                step_transfer_part(copy, &host, device->pools[pool], number,
                                   blocks * device->block_bytes[pool]);
    }
    return true;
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
                            "SHARED_GATED bias weighs_input adds adapters simulated " GATES),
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
    .formats = "f32, f16, bf16, 2-bit affine, 3-bit affine, 4-bit affine, 5-bit affine, "
               "6-bit affine, 8-bit affine, mxfp4, mxfp8, nvfp4, scaled-nvfp4, fp8, 4-bit "
               "symmetric, 5-bit symmetric, 8-bit symmetric, IQ4_NL, IQ4_XS, Q2_K, Q3_K, Q4_K, "
               "Q5_K, Q6_K, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S",
};

const backend_type backend_cpu = {
    .name = "cpu",
    .open = cpu_open,
    .measure = cpu_measure,
    .compile = cpu_compile,
    .submit = cpu_submit,
    .wait = backend_wait_on_host,
    .close = cpu_close,
    .features = &features,
    .transfer = cpu_transfer,
};
