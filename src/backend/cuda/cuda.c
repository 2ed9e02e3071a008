/* The CUDA back end's table. Small steps replay a CUDA graph that was made at load; large ones take
 * long enough that launching their kernels one by one costs nothing. Fetching the step and sampling
 * are outside the graphs, as those read what the host writes while earlier work still runs. */
#include "backend/cuda/device.h"

#include "backend/cuda/offload.h"
#include "base/buffer.h"
#include "base/memory.h"

#include <stdio.h>

static const int32_t graph_tokens[GRAPH_SIZES] = {1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256};

static void cuda_close(backend *base) {
    cuda *device = (cuda *)base;
    cuda_offload_stop(device);
    card_close(&device->card);
    cuda_offload_free(device);
    cuda_layout_free(device);
    free(device->events);
    free(device);
}

static backend_advice advise(const card *gpu) {
    bool large = gpu->free_bytes >= (uint64_t)30 << 30;
    return (backend_advice){.tokens = large ? 4096 : 2048,
                            .sequences = large ? 256 : 64,
                            .contexts = 1,
                            .cache_share = gpu->integrated ? 0.5 : 1,
                            .flops = gpu->multiprocessors * (gpu->hopper ? 4e12 : 1e12)};
}

static bool read_figure(const char **text, int32_t least, int32_t most, int32_t *figure) {
    char *end;
    long value = **text == '-' ? strtol(*text + 1, &end, 10) : 0;
    if (value < least || value > most)
        return false;
    *figure = (int32_t)value;
    *text = end;
    return true;
}

/* A card's number; "portable", or "like-MAJOR-MULTIPROCESSORS-KIB" with the shared memory of a
 * multiprocessor; or both, with a colon between. */
static bool read_variant(const char *variant, card_disguise *disguise, ingle_error *error) {
    size_t digits = variant ? strspn(variant, "0123456789") : 0;
    bool is_numbered = digits && digits <= 3 && (!variant[digits] || variant[digits] == ':');
    const char *mask = !is_numbered ? variant : variant[digits] ? variant + digits + 1 : NULL;
    bool portable = mask && strcmp(mask, "portable") == 0;
    disguise->major = portable ? 8 : 0;
    disguise->ordinal = is_numbered ? (int32_t)strtol(variant, NULL, 10) : 0;
    if (!mask || portable)
        return true;
    const char *rest = string_starts_with(mask, "like") ? mask + strlen("like") : "";
    return (read_figure(&rest, 8, 99, &disguise->major) &&
            read_figure(&rest, 1, 999, &disguise->multiprocessors) &&
            read_figure(&rest, 100, 999, &disguise->shared_kib) && !*rest) ||
           error_set(error, INGLE_ERROR_UNSUPPORTED,
                     "there is no device \"cuda:%.64s\"; choose cuda, cuda:1 for a second card, or "
                     "cuda:portable",
                     variant);
}

static backend *cuda_open(const backend_options *options, ingle_error *error) {
    card_disguise disguise = {.memory_cap = options->memory_cap};
    if (!read_variant(options->variant, &disguise, error))
        return NULL;
    cuda *device = mem_array(1, sizeof *device);
    if (!device) {
        (void)error_memory(error);
        return NULL;
    }
    if (!card_open(&device->card, disguise, error)) {
        (void)error_prefix(error, "cannot use CUDA");
        cuda_close(&device->base);
        return NULL;
    }
    const card *gpu = &device->card;
    device->base = (backend){.type = &backend_cuda,
                             .memory_bytes = gpu->free_bytes,
                             .memory_is_free = true,
                             .context_bytes = gpu->context_bytes,
                             .instance_bytes = CARD_INSTANCE_BYTES,
                             .is_unified = gpu->integrated,
                             .is_unproven = !card_is_hopper(gpu) || disguise.multiprocessors,
                             .advice = advise(gpu)};
    snprintf(device->base.description, sizeof device->base.description, "cuda (%.46s%s)", gpu->name,
             disguise.major ? ", portable" : "");
    snprintf(device->base.identity, sizeof device->base.identity,
             "%s, sm_%d%d, %d multiprocessors, CUDA %d.%d", gpu->name, gpu->major, gpu->minor,
             gpu->multiprocessors, gpu->driver_version / 1000, gpu->driver_version % 1000 / 10);
    device->base.can_offload_experts = device->base.can_map_experts = !gpu->integrated;
    device->threads = options->threads;
    device->int8_cache = options->int8_cache;
    return &device->base;
}

static bool cuda_measure(backend *base, const program *code, const step_limits *limits,
                         backend_needs *needs, ingle_error *error) {
    return cuda_layout_plan((cuda *)base, code, limits, needs, error);
}

/* ---- CUDA graphs ----------------------------------------------------------------------------- */

static void *make_graph(cuda *device, program_part part, int32_t tokens, bool single_tokens,
                        bool adapts) {
    card *gpu = &device->card;
    tokens = MIN(tokens, device->limits.tokens);
    cuda_shape shape = {{tokens, MIN(tokens, step_most_rows(&device->limits, ROWS_OUTPUTS)),
                         MIN(tokens, device->limits.logits)},
                        single_tokens,
                        true,
                        .sequences = MIN(tokens, device->limits.sequences),
                        .adapts = adapts,
                        .part = part};
    for (int32_t i = 0; i < device->kind_count; i++)
        if ((shape.long_splits[i] = device->kinds[i].size > MAX_NARROW_SIZE))
            shape.long_tasks[i] = MAX(gpu->multiprocessors / device->kinds[i].heads, 1);
    void *graph = NULL, *ready = NULL;
    CARD_CALL(gpu, cuStreamBeginCapture, gpu->stream, DRIVER_CAPTURE_RELAXED);
    if (!card_ok(gpu))
        return NULL;
    cuda_encode(device, &shape, NULL);
    card_check(gpu, "cuStreamEndCapture", gpu->driver.cuStreamEndCapture(gpu->stream, &graph));
    CARD_CALL(gpu, cuGraphInstantiateWithFlags, &ready, graph, 0);
    if (graph)
        gpu->driver.cuGraphDestroy(graph);
    card_hold(gpu, ready, gpu->driver.cuGraphExecDestroy);
    CARD_CALL(gpu, cuGraphLaunch, ready, gpu->stream);
    return ready;
}

/* Each also runs once, on a step with no tokens. An encoder's steps are too long for any, and so
 * nothing is captured while its model runs on another thread. */
static void make_graphs(cuda *device, program_part part) {
    if (!card_ok(&device->card) || device->is_encoder)
        return;
    for (int adapts = device->loras.serves_all; adapts <= (device->loras.words > 0); adapts++)
        for (int32_t size = 0; size < GRAPH_SIZES; size++) {
            int32_t tokens = graph_tokens[size], smaller = size ? graph_tokens[size - 1] : 0;
            if (smaller < device->limits.sequences)
                device->graphs[part][size][true][adapts] =
                    make_graph(device, part, tokens, true, adapts);
            if (smaller && smaller < device->limits.tokens)
                device->graphs[part][size][false][adapts] =
                    make_graph(device, part, tokens, false, adapts);
        }
}

/* NULL if the step must be launched kernel by kernel. */
static void *find_graph(const cuda *device, const step *batch, const cuda_shape *shape) {
    for (int32_t i = 0; i < batch->output_count; i++)
        if (batch->outputs[i].hidden || (i < batch->logits_count && batch->outputs[i].logits))
            return NULL;
    if (shape->long_runs || shape->supplied || batch->op_seconds)
        return NULL;
    for (int32_t size = 0; size < GRAPH_SIZES; size++)
        if (batch->token_count <= graph_tokens[size])
            return device->graphs[shape->part][size][shape->single_tokens][shape->adapts];
    return NULL;
}

static bool cuda_compile(backend *base, const program *code, const step_limits *limits,
                         ingle_error *error) {
    cuda *device = (cuda *)base;
    backend_needs needs;
    if (!cuda_layout_plan(device, code, limits, &needs, error))
        return false;
    card_enter(&device->card);
    cuda_weights_load(device);
    cuda_lora_load(device);
    cuda_layout_take(device);
    cuda_offload_load(device);
    for (program_part part = PART_MODEL; part < PART_COUNT; part++) {
        size_t start = program_part_start(code, part), end = program_part_end(code, part), at;
        for (at = start; at < end && code->ops[at].kind != OP_SAMPLE; at++)
            device->fill_attends |= part == PART_FILL && code->ops[at].kind == OP_ATTEND;
        device->sample_at[part] = at;
        if (start < end)
            make_graphs(device, part);
    }
    /* A thread that spun while it waited would take a core from the experts. */
    CARD_CALL(&device->card, cuEventCreate, &device->earlier_end,
              DRIVER_EVENT_UNTIMED | (device->offload ? DRIVER_EVENT_BLOCKING : 0));
    card_hold(&device->card, device->earlier_end, device->card.driver.cuEventDestroy);
    base->overlaps = !device->host_table; /* whose rows the host looks up, by their tokens */
    base->needs_no_files = !device->host_table && !base->maps_experts;
    CARD_CALL(&device->card, cuStreamSynchronize, device->card.stream);
    return card_leave(&device->card, error);
}

/* ---- Steps ----------------------------------------------------------------------------------- */

static void make_events(cuda *device) {
    device->events = mem_array(device->code->op_count + 1, sizeof *device->events);
    if (!device->events)
        (void)error_memory(&device->card.failure);
    for (size_t i = 0; device->events && i <= device->code->op_count; i++)
        device->events[i] = card_event(&device->card);
}

static void read_events(cuda *device, double *op_seconds) {
    void *earlier = device->events[device->code->op_count];
    for (size_t i = 0, end = program_part_end(device->code, PART_MODEL); i < end; i++) {
        float milliseconds = 0;
        if (device->stages[i].absorbed)
            continue;
        CARD_CALL(&device->card, cuEventElapsedTime, &milliseconds, earlier, device->events[i]);
        op_seconds[i] += milliseconds / 1e3;
        earlier = device->events[i];
    }
}

/* Between a port and the pinned copy of its buffer. */
static void copy_port(const cuda *device, const op *source, const step *batch) {
    if (card_ok(&device->card))
        step_copy_port(batch, device->code, source, cuda_constants_of(device, source).port_rows,
                       device->places[op_port_view(source).buffer].stride);
}

/* Between that copy and the card. */
static void transfer_port(cuda *device, const op *source, const step *batch) {
    card *gpu = &device->card;
    int32_t index = op_port_view(source).buffer;
    buffer_place place = device->places[index];
    float *pinned = cuda_constants_of(device, source).port_rows,
          *rows = device->activations + place.offset;
    size_t bytes = (size_t)step_row_count(batch, device->code->buffers[index].rows) * place.stride *
                   sizeof *rows;
    if (bytes && source->kind == OP_INPUT)
        CARD_CALL(gpu, cuMemcpyHtoDAsync, rows, pinned, bytes, gpu->stream);
    else if (bytes)
        CARD_CALL(gpu, cuMemcpyDtoHAsync, pinned, rows, bytes, gpu->stream);
}

static void launch_step(cuda *device, const step *batch, const cuda_shape *shape) {
    card *gpu = &device->card;
    cuda_encode_fetch(device);
    void *graph = find_graph(device, batch, shape);
    if (graph)
        CARD_CALL(gpu, cuGraphLaunch, graph, gpu->stream);
    else if (card_ok(gpu))
        cuda_encode(device, shape, batch);
}

/* It leaves all that belongs to the steps in flight as it was. */
static void submit_fill(cuda *device, const step *batch) {
    cuda_step *usual = device->pinned_step;
    device->pinned_step = device->fill_steps[1];
    device->fill_steps[1] = device->fill_steps[0];
    device->fill_steps[0] = device->pinned_step;
    cuda_shape shape = cuda_describe(device, batch);
    launch_step(device, batch, &shape);
    device->pinned_step = usual;
}

static void cuda_submit(void *self, step *batch) {
    cuda *device = self;
    card *gpu = &device->card;
    card_enter(gpu);
    if (batch->part == PART_FILL) {
        submit_fill(device, batch);
        card_leave(gpu, NULL);
        return;
    }
    if (batch->op_seconds && !device->events)
        make_events(device);
    if (device->in_flight++ > 0)
        CARD_CALL(gpu, cuEventRecord, device->earlier_end, gpu->stream);
    const op *ops = device->code->ops + program_part_start(device->code, batch->part);
    const op *end = device->code->ops + program_part_end(device->code, batch->part);
    for (const op *source = ops; source < end && source->kind == OP_INPUT; source++) {
        copy_port(device, source, batch);
        transfer_port(device, source, batch);
    }
    cuda_step *spare = device->earlier_step;
    device->earlier_step = device->pinned_step;
    device->pinned_step = spare;
    device->shape = cuda_describe(device, batch);
    cuda_send_supplied(device, batch);
    cuda_offload_begin(device, batch);
    if (batch->op_seconds)
        CARD_CALL(gpu, cuEventRecord, device->events[device->code->op_count], gpu->stream);
    launch_step(device, batch, &device->shape);
    card_leave(gpu, NULL);
}

static void cuda_start_sampling(void *self, step *batch) {
    cuda *device = self;
    if (batch->part == PART_FILL)
        return;
    card_enter(&device->card);
    cuda_describe_draws(device, batch);
    if (card_ok(&device->card))
        cuda_encode_sampling(device, &device->shape, batch);
    card_leave(&device->card, NULL);
}

static void copy_out(cuda *device, view part, int32_t row, float *target) {
    buffer_place place = device->places[part.buffer];
    if (target)
        CARD_CALL(&device->card, cuMemcpyDtoHAsync, target,
                  device->activations + place.offset + (size_t)row * place.stride + part.column,
                  (size_t)part.width * sizeof *target, device->card.stream);
}

/* A copy to memory that is not pinned waits for the card, so these are not submitted. */
static void copy_rows_out(cuda *device, const op *source, const step *batch) {
    for (int32_t i = 0; source->kind == OP_EXPORT && i < batch->output_count; i++)
        copy_out(device, source->input, i, batch->outputs[i].hidden);
    for (int32_t i = 0; source->kind == OP_SAMPLE && i < batch->logits_count; i++)
        copy_out(device, source->input, i, batch->outputs[i].logits);
}

static bool cuda_wait(void *self, step *batch, ingle_error *error) {
    cuda *device = self;
    card *gpu = &device->card;
    const op *ops = device->code->ops + program_part_start(device->code, batch->part);
    const op *end = device->code->ops + program_part_end(device->code, batch->part);
    bool samples = device->code->ops + device->sample_at[batch->part] < end;
    bool is_last = batch->part == PART_FILL || --device->in_flight == 0;
    card_enter(gpu);
    if (is_last && device->offload) {
        CARD_CALL(gpu, cuEventRecord, device->earlier_end, gpu->stream);
        CARD_CALL(gpu, cuEventSynchronize, device->earlier_end);
    }
    for (const op *source = ops; source < end; source++) {
        copy_rows_out(device, source, batch);
        if (source->kind == OP_OUTPUT)
            transfer_port(device, source, batch);
    }
    /* Even after a failure, as kernels that were launched before it may still run. */
    if (is_last)
        card_check(gpu, "cuStreamSynchronize", gpu->driver.cuStreamSynchronize(gpu->stream));
    else
        CARD_CALL(gpu, cuEventSynchronize, device->earlier_end);
    if (batch->part != PART_FILL)
        cuda_offload_end(device, batch);
    for (const op *source = end; source > ops && source[-1].kind == OP_OUTPUT; source--)
        copy_port(device, source - 1, batch);
    if (card_ok(gpu) && batch->op_seconds)
        read_events(device, batch->op_seconds);
    for (int32_t i = 0; samples && card_ok(gpu) && i < batch->logits_count; i++)
        gpu_collect(&device->pinned_results[i], &batch->outputs[i]);
    return card_leave(gpu, error);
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
                            "SHARED_GATED bias weighs_input adds simulated " GATES),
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
               "6-bit affine, 8-bit affine, mxfp4, mxfp8, nvfp4, scaled-nvfp4, fp8, "
               "4-bit symmetric, 5-bit symmetric, 8-bit symmetric, IQ4_NL, IQ4_XS, Q2_K, Q3_K, "
               "Q4_K, Q5_K, Q6_K, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S",
};

const backend_type backend_cuda = {
    .name = "cuda",
    .open = cuda_open,
    .measure = cuda_measure,
    .compile = cuda_compile,
    .submit = cuda_submit,
    .wait = cuda_wait,
    .sample = cuda_start_sampling,
    .close = cuda_close,
    .features = &features,
    .has_adapters = true,
    .transfer = cuda_transfer,
};
