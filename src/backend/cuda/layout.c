/* Measures and takes the card's memory: scratch space, the cache and the ops' small constants. */
#include "backend/cuda/device.h"

#include "backend/cuda/offload.h"
#include "base/memory.h"

enum { OVERREAD_BYTES = 256 * PACKED_ROW_BYTES }; /* a matmul reads whole runs of tokens */

static size_t token_rows(const cuda *device) {
    return ROUND_UP((size_t)device->limits.tokens, 8);
}

static const void *carve_items(cuda *device, carver *space, const void *values, int32_t count,
                               size_t item_bytes) {
    if (!values)
        return NULL;
    void *part = carve(space, ROUND_UP((size_t)count, TILE_COLUMNS) * item_bytes);
    if (part)
        CARD_CALL(&device->card, cuMemcpyHtoDAsync, part, values, (size_t)count * item_bytes,
                  device->card.stream);
    return part;
}

/* Floats, or other words of 32 bits. */
static const void *carve_words(cuda *device, carver *space, const void *values, int32_t count) {
    return carve_items(device, space, values, count, sizeof(uint32_t));
}

static void carve_rope(cuda *device, carver *space, size_t index) {
    const op *ops = device->code->ops;
    op_rope rope = ops[index].rope;
    cuda_constants *constants = &device->constants[index];
    for (size_t i = 0; i < index; i++)
        if (ops[i].kind == OP_ROPE && gpu_turns_alike(&ops[i].rope, &rope)) {
            constants->rope = device->constants[i].rope;
            return;
        }
    constants->first_rope = true;
    constants->rope = (cuda_rope){.pairs = rope.pairs, .scale = rope.scale};
    constants->rope.frequencies = carve_words(device, space, rope.frequencies, rope.pairs);
    constants->axes = carve_items(device, space, rope.axes, rope.pairs, sizeof *rope.axes);
    constants->rope.turns =
        carve(space, token_rows(device) * (size_t)rope.pairs * 2 * sizeof(float));
}

static void carve_constants(cuda *device, carver *space, size_t index) {
    const program *code = device->code;
    const op *source = &code->ops[index];
    cuda_constants *own = &device->constants[index];
    if (source->kind == OP_NORM) {
        own->norm = (cuda_norm){carve_words(device, space, source->norm.gain, source->norm.slice),
                                source->norm.epsilon};
    } else if (source->kind == OP_ROPE) {
        carve_rope(device, space, index);
    } else if (source->kind == OP_LAYER_NORM || source->kind == OP_ACTIVATE) {
        gpu_affine terms = gpu_affine_of(source);
        own->affine.gain = carve_words(device, space, terms.gain, source->input.width);
        own->affine.bias = carve_words(device, space, terms.bias, source->input.width);
    } else if (source->kind == OP_NEARBY) {
        own->filters = carve_words(device, space, source->nearby.terms,
                                   source->nearby.rows * source->output.width);
    } else if (source->kind == OP_PERMUTE) {
        own->order = carve_words(device, space, source->order, source->output.width);
    } else if (source->kind == OP_ATTEND) {
        const op_attend *attend = &source->attend;
        int32_t heads = source->input.width / code->caches[attend->cache].key_size;
        own->sinks = carve_words(device, space, attend->sinks, heads);
        own->distance_bias =
            carve_words(device, space, attend->distance_bias, heads * (2 * attend->farthest + 1));
    } else if (source->kind == OP_EXPERTS) {
        const op_router *router = &source->experts.router;
        own->bias = carve_words(device, space, router->bias, router->count);
        own->scales = carve_words(device, space, router->scales, router->count);
        if (router->simulated)
            device->simulated_clock = carve(space, sizeof *device->simulated_clock);
    } else if (source->kind == OP_DELTA_NET) {
        const op_delta_net *net = &source->delta_net;
        const program_state *state = &code->states[net->state];
        own->norm =
            (cuda_norm){carve_words(device, space, net->gain, state->value_size), net->epsilon};
        own->filters =
            carve_words(device, space, net->filters, program_state_channels(state) * state->taps);
        own->rates = carve_words(device, space, net->rates, state->value_heads);
        own->rate_biases = carve_words(device, space, net->rate_biases, state->value_heads);
    }
}

/* The most that any op needs of each part of the scratch space. */
typedef struct scratch_sizes {
    size_t packed_bytes, prepared_bytes, moe_rows, logit_pitch;
} scratch_sizes;

static size_t packed_bytes(size_t rows, const weight *matrix) {
    return rows * DIV_UP((size_t)matrix->columns, TILE_COLUMNS) * PACKED_ROW_BYTES;
}

static scratch_sizes op_scratch(const cuda *device, size_t index) {
    const op *source = &device->code->ops[index];
    const weight *matrices[MATMUL_MAX_PARTS];
    op_weights(source, matrices);
    size_t rows = token_rows(device);
    size_t ungated = (size_t)sections_ungated_floats(source) * sizeof(float);
    switch (source->kind) {
    case OP_MATMUL:
        if (device->code->buffers[source->output.buffer].rows == ROWS_OUTPUTS)
            rows = ROUND_UP((size_t)step_most_rows(&device->limits, ROWS_OUTPUTS), 8);
        return (scratch_sizes){packed_bytes(rows, matrices[0]), rows * ungated};
    case OP_HEADS:
    case OP_EXPERTS:
        rows = cuda_moe_rows(device, source, device->limits.tokens);
        return (scratch_sizes){packed_bytes(rows, matrices[0]),
                               source->kind == OP_EXPERTS
                                   ? packed_bytes(rows, matrices[EXPERT_DOWN]) + rows * ungated
                                   : 0,
                               rows};
    case OP_ATTEND: {
        const cuda_attention_kind *kind = &device->kinds[device->constants[index].kind];
        return (scratch_sizes){0,
                               rows * (size_t)kind->heads * (size_t)(kind->group * kind->size) * 2};
    }
    case OP_DELTA_NET:
        return (scratch_sizes){
            0, rows * (size_t)cuda_mixed_floats(&device->code->states[source->delta_net.state]) *
                   sizeof(float)};
    case OP_SAMPLE:
        return (scratch_sizes){.logit_pitch = device->places[source->input.buffer].stride};
    case OP_LORA:
        return (scratch_sizes){0, rows * lora_inner_floats(&source->lora) * sizeof(float)};
    case OP_EMBED:
    case OP_NORM:
    case OP_ROPE:
    case OP_KV_WRITE:
    case OP_GATHER:
    case OP_EXPORT:
    case OP_GATE:
    case OP_PERMUTE:
    case OP_ADD:
    case OP_INPUT:
    case OP_OUTPUT:
    case OP_SUPPLY:
    case OP_LAYER_NORM:
    case OP_ACTIVATE:
    case OP_MERGE:
    case OP_NEARBY:
    case OP_KIND_COUNT:
        break;
    }
    return (scratch_sizes){0};
}

/* A run has at least one row, and all but a member's last have at least 8. */
static void carve_sorting(cuda_sorting *lists, carver *space, size_t rows) {
    lists->choices = carve(space, rows * sizeof *lists->choices);
    lists->targets = carve(space, rows * sizeof *lists->targets);
    lists->runs = carve(space, rows / 4 * sizeof *lists->runs);
    lists->counts = carve(space, (ROUTER_MAX_EXPERTS + 2) * sizeof *lists->counts);
    lists->starts = carve(space, (ROUTER_MAX_EXPERTS + 1) * sizeof *lists->starts);
    lists->run_count = carve(space, sizeof *lists->run_count);
}

static size_t carve_scratch(cuda *device, uint8_t *memory) {
    carver space = {memory};
    scratch_sizes most = {0};
    for (size_t i = 0; i < device->code->op_count; i++) {
        carve_constants(device, &space, i);
        scratch_sizes own = op_scratch(device, i);
        most = (scratch_sizes){
            MAX(most.packed_bytes, own.packed_bytes), MAX(most.prepared_bytes, own.prepared_bytes),
            MAX(most.moe_rows, own.moe_rows), MAX(most.logit_pitch, own.logit_pitch)};
    }
    carve_sorting(&device->sorting, &space, most.moe_rows);
    size_t logits = (size_t)device->limits.logits;
    device->activations = carve(&space, device->activation_floats * sizeof(float) + OVERREAD_BYTES);
    device->packed = carve(&space, most.packed_bytes + OVERREAD_BYTES);
    device->prepared = carve(&space, most.prepared_bytes + OVERREAD_BYTES);
    device->partials = carve(&space, PARTIALS_BYTES);
    device->arrivals = carve(&space, ARRIVAL_COUNT * sizeof(uint32_t));
    device->supplied =
        carve(&space, token_rows(device) * (size_t)device->supplied_width * sizeof(float));
    device->adjusted = carve(&space, logits * most.logit_pitch * sizeof(float));
    device->seen = carve(&space, logits * DIV_UP(most.logit_pitch, 32) * sizeof(uint32_t));
    device->step = carve(&space, cuda_step_capacity(device));
    return space.bytes;
}

void cuda_layout_free(cuda *device) {
    free(device->stages);
    free(device->constants);
    free(device->places);
    free(device->caches);
    free(device->states);
    free(device->table_scratch);
}

/* Only the first table that asks to can stay on the host. */
static bool choose_host_table(cuda *device) {
    const program *code = device->code;
    device->host_table = NULL;
    for (const op *source = code->ops; source < code->ops + code->op_count && !device->host_table;
         source++)
        if (source->kind == OP_EMBED && source->embed.stays_mapped)
            device->host_table = source->embed.table;
    device->table_scratch =
        mem_array(device->host_table ? weight_scratch_bytes(device->host_table) : 0, 1);
    return device->table_scratch != NULL;
}

/* Matmuls write pairs of columns, so an odd one must be followed by padding. */
static bool is_reachable(const program *code, const op *source) {
    view output = source->output;
    if (source->kind == OP_SAMPLE)
        return view_is_aligned(source->input);
    if (source->kind == OP_HEADS)
        return view_is_aligned(source->input) && source->heads.kept % 4 == 0 &&
               source->heads.matrix->columns % 4 == 0 && output.column % 2 == 0 &&
               source->heads.matrix->rows / source->heads.heads % 2 == 0;
    return (source->kind != OP_MATMUL && source->kind != OP_EXPERTS) ||
           (view_is_aligned(source->input) && output.column % 2 == 0 &&
            (output.width % 2 == 0 ||
             output.column + output.width == code->buffers[output.buffer].width));
}

bool cuda_layout_plan(cuda *device, const program *code, const step_limits *limits,
                      backend_needs *needs, ingle_error *error) {
    if (!backend_check(&device->base, code, error))
        return false;
    cuda_layout_free(device);
    device->code = code;
    device->limits = *limits;
    device->supplied_width = gpu_supplied_width(code);
    device->is_encoder = gpu_is_encoder(code);
    device->has_axes = false;
    for (const op *source = code->ops; source < code->ops + code->op_count; source++)
        device->has_axes |= source->kind == OP_ROPE && source->rope.axes;
    device->stages = mem_array(code->op_count, sizeof *device->stages);
    device->constants = mem_array(code->op_count, sizeof *device->constants);
    device->places = mem_array(code->buffer_count, sizeof *device->places);
    device->caches = mem_array(code->cache_count, sizeof *device->caches);
    device->states = mem_array(code->state_count, sizeof *device->states);
    if (!choose_host_table(device) || !device->stages || !device->constants || !device->places ||
        !device->caches || !device->states)
        return error_memory(error);
    int32_t max_rows[3];
    for (row_kind rows = ROWS_TOKENS; rows <= ROWS_LOGITS; rows++)
        max_rows[rows] = ROUND_UP(step_most_rows(limits, rows), 8);
    const stage_rules rules = {"CUDA", is_reachable, true, TILE_COLUMNS};
    if (!cuda_delta_net_check(code, error) || !cuda_lora_plan(device, error) ||
        !stages_fuse(code, rules, device->stages, error) ||
        !cuda_attention_classify(device, error) ||
        !stages_plan(code, device->stages, max_rows, device->places, &device->activation_floats,
                     error))
        return false;
    if (device->activation_floats > UINT32_MAX)
        return error_set(
            error, INGLE_ERROR_LIMIT, "a step of %d tokens would pass 16 GiB; %s", limits->tokens,
            device->is_encoder ? "send a smaller image" : "lower --max-num-batched-tokens");
    if (cuda_step_capacity(device) > INT32_MAX)
        return error_set(error, INGLE_ERROR_LIMIT,
                         "the page tables of %d sequences of %d tokens would pass 2 GiB; lower "
                         "--max-num-seqs or --max-model-len",
                         limits->sequences, limits->context);
    *needs = (backend_needs){carve_scratch(device, NULL) + cuda_weights_overhead(device)};
    for (const program_kv_cache *cache = code->caches; cache < code->caches + code->cache_count;
         cache++) {
        needs->cache_bytes_per_token += cuda_block_bytes(device, cache) / CHUNK_KEYS;
        needs->swa_bytes_per_token +=
            cache->sliding_window ? cuda_block_bytes(device, cache) / CHUNK_KEYS : 0;
    }
    for (size_t i = 0; i < code->state_count; i++)
        needs->state_bytes += cuda_state_floats(&code->states[i]) * sizeof(float);
    return cuda_offload_plan(device, needs, error);
}

static size_t carve_caches(cuda *device, uint8_t *memory) {
    const program *code = device->code;
    const step_limits *limits = &device->limits;
    carver space = {memory};
    for (size_t i = 0; i < code->cache_count; i++) {
        size_t pages = (size_t)step_page_count(limits, &code->caches[i]);
        size_t blocks = pages * (size_t)(limits->page_size / CHUNK_KEYS);
        device->caches[i] = carve(&space, blocks * cuda_block_bytes(device, &code->caches[i]));
    }
    for (size_t i = 0; i < code->state_count; i++)
        device->states[i] = carve(&space, (size_t)limits->state_slots *
                                              cuda_state_floats(&code->states[i]) * sizeof(float));
    return space.bytes;
}

void cuda_layout_take(cuda *device) {
    card *gpu = &device->card;
    carve_scratch(device, card_zeros(gpu, carve_scratch(device, NULL), "scratch space"));
    carve_caches(device, card_memory(gpu, carve_caches(device, NULL), "cache"));
    device->pinned_step = card_pinned(gpu, cuda_step_capacity(device));
    device->earlier_step = card_pinned(gpu, cuda_step_capacity(device));
    for (int i = 0; i < 2 && program_part_start(device->code, PART_FILL) <
                                 program_part_end(device->code, PART_FILL);
         i++)
        device->fill_steps[i] = card_pinned(gpu, cuda_step_capacity(device));
    device->pinned_draws =
        card_pinned(gpu, (size_t)device->limits.logits * sizeof *device->pinned_draws);
    device->pinned_results =
        card_pinned(gpu, (size_t)device->limits.logits * sizeof *device->pinned_results);
    for (size_t i = 0; i < device->code->op_count; i++) {
        const op *source = &device->code->ops[i];
        int32_t index = op_port_view(source).buffer;
        int32_t rows = step_most_rows(&device->limits, device->code->buffers[index].rows);
        if (op_is_port(source))
            device->constants[i].port_rows =
                card_pinned(gpu, (size_t)rows * device->places[index].stride * sizeof(float));
    }
}
