/* Works out what a program needs of a device, and refuses what the kernels cannot do. */
#include "backend/gpu/host.h"

#include "base/buffer.h"

enum {
    MAX_STEP_TOKENS = 8192,
    MAX_NORM_SLICE = 32768,
    SLACK_BYTES = 128, /* a matmul reads whole units */
};

void gpu_plan_free(gpu *device) {
    free(device->stages);
    free(device->holder_of);
    free(device->holders);
    device->stages = NULL;
    device->holder_of = NULL;
    device->holders = NULL;
}

static bool is_reachable(const program *code, const op *source) {
    if (source->kind == OP_HEADS)
        return view_is_aligned(source->input) && source->heads.kept % 4 == 0 &&
               source->heads.matrix->columns % 4 == 0;
    if (source->kind == OP_EMBED && source->embed.stays_mapped)
        return source->output.width == code->buffers[source->output.buffer].width;
    return (source->kind != OP_MATMUL && source->kind != OP_EXPERTS) ||
           view_is_aligned(source->input);
}

/* ---- Activations ----------------------------------------------------------------------------- */

typedef struct life {
    size_t first_op, last_op;
    bool named;
} life;

static void live_at(life *lives, view part, size_t index) {
    life *known = &lives[part.buffer];
    if (part.width)
        *known = (life){known->named ? MIN(known->first_op, index) : index,
                        MAX(known->last_op, index), true};
}

/* The host writes before the first launch and reads after the last, and what attention absorbs
 * happens when it does. */
static void find_lives(const gpu *device, life *lives) {
    const program *code = device->code;
    for (size_t i = 0; i < code->op_count; i++) {
        const op *source = &code->ops[i];
        live_at(lives, source->input, i);
        live_at(lives, source->extra, i);
        live_at(lives, source->output, i);
        if (source->kind == OP_INPUT || (source->kind == OP_EMBED && source->embed.stays_mapped))
            live_at(lives, source->output, 0);
        if (source->kind == OP_EXPORT || source->kind == OP_SAMPLE ||
            (source->kind == OP_GATHER && source->recalls))
            live_at(lives, source->input, code->op_count);
    }
}

static uint64_t distance(uint64_t a, uint64_t b) {
    return a > b ? a - b : b - a;
}

/* Takes the free holder that is nearest in size. */
static void hold(gpu *device, int32_t index, life span) {
    program_buffer shape = device->code->buffers[index];
    uint64_t rows = (uint64_t)gpu_most_rows(device, (view){index});
    uint64_t bytes = rows * gpu_stride(shape.width) * sizeof(float) + SLACK_BYTES;
    gpu_holder *end = device->holders + device->holder_count, *best = end;
    for (gpu_holder *holder = device->holders; holder < end; holder++)
        if (holder->last_op < span.first_op &&
            (best == end || distance(holder->bytes, bytes) < distance(best->bytes, bytes)))
            best = holder;
    device->holder_count += best == end;
    *best = (gpu_holder){MAX(best->bytes, bytes), span.last_op};
    device->holder_of[index] = (int32_t)(best - device->holders);
}

static bool plan_holders(gpu *device, ingle_error *error) {
    const program *code = device->code;
    life *lives = mem_array(code->buffer_count, sizeof *lives);
    if (!lives)
        return error_memory(error);
    find_lives(device, lives);
    for (size_t at = 0; at < code->op_count; at++)
        for (size_t i = 0; i < code->buffer_count; i++)
            if (lives[i].named && lives[i].first_op == at)
                hold(device, (int32_t)i, lives[i]);
    free(lives);
    return true;
}

/* ---- The whole ------------------------------------------------------------------------------- */

static bool plan_op(gpu *device, const op *source, backend_needs *needs, ingle_error *error) {
    if (source->kind == OP_EXPERTS)
        gpu_experts_plan(device, source);
    if (source->kind == OP_SAMPLE) {
        uint64_t rows = (uint64_t)device->limits.logits;
        uint32_t stride = gpu_stride(device->code->buffers[source->input.buffer].width);
        device->vocab_size = source->input.width;
        gpu_need(device, ROOM_ADJUSTED, rows * stride * sizeof(float));
        gpu_need(device, ROOM_RESULTS, rows * sizeof(gpu_result));
    }
    if (source->kind == OP_NORM && source->norm.slice > MAX_NORM_SLICE)
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "this GPU's kernels lack a norm of more than %d columns; use --device cpu",
                         MAX_NORM_SLICE);
    return gpu_weights_plan(device, source, &needs->scratch_bytes, error);
}

static bool add_buffer(const gpu *device, uint64_t bytes, backend_needs *needs,
                       ingle_error *error) {
    needs->scratch_bytes += bytes;
    if (device->is_encoder && bytes > device->driver->binding_bytes)
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "an image of %d patches needs a buffer of %s, and this GPU allows %s; "
                         "send a smaller image, or use --device cpu",
                         device->limits.tokens, string_bytes(bytes).text,
                         string_bytes(device->driver->binding_bytes).text);
    return bytes <= device->driver->binding_bytes ||
           error_set(error, INGLE_ERROR_UNSUPPORTED,
                     "a step of %d tokens and %d sequences needs a buffer of %s, and this GPU "
                     "allows %s; lower --max-num-batched-tokens or --max-num-seqs",
                     device->limits.tokens, device->limits.sequences, string_bytes(bytes).text,
                     string_bytes(device->driver->binding_bytes).text);
}

static bool add_buffers(gpu *device, backend_needs *needs, ingle_error *error) {
    gpu_need(device, ROOM_STEP, gpu_step_bytes(device));
    gpu_need(device, ROOM_SUPPLIED,
             (uint64_t)device->limits.tokens * (uint64_t)device->supplied_width * sizeof(float));
    bool ok = true;
    for (gpu_room room = 0; ok && room < ROOM_COUNT; room++) {
        device->room_bytes[room] += SLACK_BYTES;
        ok = add_buffer(device, device->room_bytes[room], needs, error);
    }
    for (int32_t i = 0; ok && i < device->holder_count; i++)
        ok = add_buffer(device, device->holders[i].bytes, needs, error);
    return ok;
}

bool gpu_plan(gpu *device, const program *code, const step_limits *limits, backend_needs *needs,
              ingle_error *error) {
    if (!backend_check(&device->base, code, error))
        return false;
    gpu_plan_free(device);
    device->code = code;
    device->limits = *limits;
    device->holder_count = device->rope_count = device->task_kind_count = device->vocab_size = 0;
    memset(device->room_bytes, 0, sizeof device->room_bytes);
    *needs = (backend_needs){0};
    device->supplied_width = gpu_supplied_width(code);
    device->is_encoder = gpu_is_encoder(code);
    if (limits->tokens > MAX_STEP_TOKENS && !device->is_encoder)
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "this GPU takes at most %d tokens in a step; lower "
                         "--max-num-batched-tokens",
                         MAX_STEP_TOKENS);
    device->stages = mem_array(code->op_count, sizeof *device->stages);
    device->holder_of = mem_array(code->buffer_count, sizeof *device->holder_of);
    device->holders = mem_array(code->buffer_count, sizeof *device->holders);
    if (!device->stages || !device->holder_of || !device->holders)
        return error_memory(error);
    const stage_rules rules = {device->base.type->name, is_reachable};
    bool ok = stages_fuse(code, rules, device->stages, error) && plan_holders(device, error);
    for (size_t i = 0; ok && i < code->op_count; i++)
        ok = plan_op(device, &code->ops[i], needs, error);
    return ok && gpu_attention_plan(device, needs, error) &&
           gpu_delta_net_plan(device, needs, error) && gpu_lora_plan(device, error) &&
           add_buffers(device, needs, error);
}
