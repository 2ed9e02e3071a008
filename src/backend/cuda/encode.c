/* Walks the stages and launches their kernels. */
#include "backend/cuda/device.h"

#include "backend/cuda/offload.h"
#include "base/memory.h"

#include <math.h>

cuda_rows cuda_view(const cuda *device, view part, const cuda_shape *shape, bool packed) {
    buffer_place place = device->places[part.buffer];
    int32_t rows = cuda_row_count(device, part, shape);
    return (cuda_rows){device->activations + place.offset + part.column,
                       packed ? ROUND_UP(rows, 8) : (int32_t)place.stride, part.width, packed};
}

/* ---- Ops on rows ----------------------------------------------------------------------------- */

/* A block for each row and each `span` of its columns. */
static void launch_rows(cuda *device, const char *kernel, view output, int32_t span,
                        const cuda_shape *shape, cuda_row_job job) {
    job.step = device->step;
    job.output = cuda_view(device, output, shape, false);
    card_grid grid = {cuda_row_count(device, output, shape), ROW_THREADS,
                      .rows = DIV_UP(output.width, span)};
    card_launch(&device->card, card_find(&device->card, "%s", kernel), grid, &job);
}

void cuda_clear(cuda *device, view part, const cuda_shape *shape) {
    launch_rows(device, "clear", part, cuda_column_span(device, part, shape), shape,
                (cuda_row_job){0});
}

static void encode_lookup(cuda *device, const op *source, const cuda_shape *shape) {
    const weight *table = source->embed.table;
    cuda_lookup job = {
        device->step, cuda_format_of(table->format), (int32_t)cuda_staged_row_bytes(table),
        cuda_view(device, source->output, shape, false), gpu_scale_of(source->embed.scale)};
    card_grid grid = {shape->rows[ROWS_TOKENS], ROW_THREADS,
                      .rows = DIV_UP(table->columns, ROW_THREADS)};
    card_launch(&device->card, card_find(&device->card, "look_up"), grid, &job);
}

/* Runs an EMBED, NORM, ROPE, GATE or GATHER as it stands. */
static void encode_rows(cuda *device, const op *source, const cuda_shape *shape) {
    static const char *const kernels[OP_KIND_COUNT] = {[OP_EMBED] = "embed",
                                                       [OP_NORM] = "normalize",
                                                       [OP_ROPE] = "rotate",
                                                       [OP_GATE] = "gate",
                                                       [OP_GATHER] = "gather"};
    cuda_constants constants = cuda_constants_of(device, source);
    cuda_row_job job = {
        .input = cuda_view(device, source->kind == OP_GATE ? source->extra : source->input, shape,
                           false),
        .table = constants.matrices[0],
        .norm = constants.norm,
        .rope = constants.rope,
    };
    int32_t span = cuda_column_span(device, source->output, shape);
    if (source->kind == OP_EMBED) {
        job.scale = gpu_scale_of(source->embed.scale);
    } else if (source->kind == OP_NORM) {
        job.slice = source->norm.slice;
        job.adds = source->norm.adds;
        job.scale = job.adds ? gpu_scale_of(source->norm.scale) : 1;
        span = job.slice * (ROW_THREADS / 32);
    } else if (source->kind == OP_ROPE) {
        job.slice = source->rope.head_size;
        span = source->output.width;
    } else if (source->kind == OP_GATE) {
        job.gate = gpu_gate_of(source->gate);
    }
    bool recalls = source->kind == OP_GATHER && source->recalls;
    launch_rows(device, recalls ? "recall" : kernels[source->kind], source->output, span, shape,
                job);
}

/* PERMUTE or ADD. */
static void encode_columns(cuda *device, const op *source, const cuda_shape *shape) {
    cuda_columns job = {cuda_view(device, source->input, shape, false),
                        cuda_view(device, source->output, shape, false),
                        cuda_view(device, source->extra, shape, false),
                        cuda_constants_of(device, source).order};
    card_grid grid = {
        cuda_row_count(device, source->output, shape), ROW_THREADS,
        .rows = DIV_UP(job.output.width, cuda_column_span(device, source->output, shape))};
    const char *kernel = source->kind == OP_PERMUTE ? "permute" : "add";
    card_launch(&device->card, card_find(&device->card, "%s", kernel), grid, &job);
}

/* ---- A step ---------------------------------------------------------------------------------- */

/* The rows are copied once the step has been waited for. */
static void encode_export(cuda *device, const stage *export, const cuda_shape *shape,
                          const step *batch) {
    bool is_wanted = false;
    for (int32_t i = 0; batch && i < batch->output_count; i++)
        is_wanted |= batch->outputs[i].hidden != NULL;
    if (is_wanted && export->norm)
        encode_rows(device, export->norm, shape);
}

static void encode_sample(cuda *device, const op *source, const cuda_shape *shape) {
    card *gpu = &device->card;
    int32_t rows = shape->rows[ROWS_LOGITS];
    cuda_sample job = {device->pinned_draws, cuda_view(device, source->input, shape, false),
                       device->adjusted, device->seen, device->pinned_results};
    bool may_scout = rows <= SCOUT_MOST_ROWS && job.logits.width >= SCOUT_LEAST_WIDTH;
    bool needs_masses = false;
    for (const cuda_draw *draw = job.draws; may_scout && draw < job.draws + rows; draw++) {
        job.is_scouted |= draw->is_plain;
        needs_masses |=
            draw->is_plain && draw->settings.temperature != 0 && draw->settings.top_p < 1;
    }
    if (source->soft_cap != 0)
        launch_rows(device, "soft_cap", source->input, 8 * ROW_THREADS, shape,
                    (cuda_row_job){.scale = source->soft_cap});
    card_grid slices = {rows, SAMPLE_THREADS, .rows = SCOUT_SLICES};
    if (job.is_scouted)
        card_launch(gpu, card_find(gpu, "scout_winners"), slices, &job);
    if (needs_masses)
        card_launch(gpu, card_find(gpu, "scout_masses"), slices, &job);
    card_launch(gpu, card_find(gpu, "sample"), (card_grid){rows, SAMPLE_THREADS}, &job);
}

static void encode_stage(cuda *device, const stage *next, const cuda_shape *shape,
                         const step *batch) {
    switch (next->source->kind) {
    case OP_MATMUL:
        cuda_matmul_encode(device, next, shape);
        break;
    case OP_KV_WRITE:
    case OP_ATTEND:
        cuda_attention_encode(device, next, shape);
        break;
    case OP_HEADS:
        cuda_moe_encode(device, next, shape);
        break;
    case OP_EXPERTS:
        cuda_experts_encode(device, next, shape);
        break;
    case OP_DELTA_NET:
        cuda_delta_net_encode(device, next->source, shape);
        break;
    case OP_EXPORT:
        encode_export(device, next, shape, batch);
        break;
    case OP_SAMPLE:
        encode_sample(device, next->source, shape);
        break;
    case OP_EMBED:
        if (next->source->embed.table == device->host_table)
            encode_lookup(device, next->source, shape);
        else
            encode_rows(device, next->source, shape);
        break;
    case OP_NORM:
    case OP_ROPE:
    case OP_GATE:
    case OP_GATHER:
        encode_rows(device, next->source, shape);
        break;
    case OP_PERMUTE:
    case OP_ADD:
        encode_columns(device, next->source, shape);
        break;
    case OP_LORA:
        cuda_lora_encode(device, next->source, shape);
        break;
    case OP_SUPPLY:
    case OP_LAYER_NORM:
    case OP_ACTIVATE:
    case OP_MERGE:
        cuda_encoding_encode(device, next->source, shape);
        break;
    case OP_NEARBY:
        cuda_nearby_encode(device, next->source, shape);
        break;
    case OP_INPUT: /* these are copies, before and after the kernels */
    case OP_OUTPUT:
    case OP_KIND_COUNT:
        break;
    }
}

void cuda_encode_fetch(cuda *device) {
    card *gpu = &device->card;
    const cuda_step *header = device->pinned_step;
    card_order_next(gpu);
    card_launch(
        gpu, card_find(gpu, "load_step"),
        (card_grid){DIV_UP(header->bytes, ROW_THREADS * 16), ROW_THREADS},
        &(cuda_load){header, device->step, header->bytes, header->tokens, device->pinned_results});
}

static void encode_ops(cuda *device, size_t first, size_t end, const cuda_shape *shape,
                       const step *batch) {
    for (size_t i = first; i < end && !device->pacing.is_abandoned; i++) {
        if (device->stages[i].absorbed)
            continue;
        encode_stage(device, &device->stages[i], shape, batch);
        if (batch && batch->op_seconds)
            CARD_CALL(&device->card, cuEventRecord, device->events[i], device->card.stream);
    }
}

/* Whether an op of the part has the same turns as that ROPE. */
static bool needs_turns(const cuda *device, size_t rope, program_part part) {
    size_t end = program_part_end(device->code, part);
    for (size_t i = program_part_start(device->code, part); i < end; i++)
        if (device->constants[i].rope.turns == device->constants[rope].rope.turns)
            return true;
    return false;
}

/* Kernels read the step before they wait for the one before them, so it must be whole by the time
 * that the first starts. */
void cuda_encode(cuda *device, const cuda_shape *shape, const step *batch) {
    card *gpu = &device->card;
    card_order_next(gpu);
    for (size_t i = 0; i < device->code->op_count; i++)
        if (device->constants[i].first_rope && needs_turns(device, i, shape->part))
            card_launch(gpu, card_find(gpu, "find_turns"),
                        (card_grid){shape->rows[ROWS_TOKENS], TURN_THREADS},
                        &(cuda_row_job){.step = device->step,
                                        .rope = device->constants[i].rope,
                                        .axes = device->constants[i].axes});
    device->pacing.batch = batch && batch->pause ? batch : NULL;
    encode_ops(device, program_part_start(device->code, shape->part),
               device->sample_at[shape->part], shape, batch);
    device->pacing = (cuda_pacing){0};
}

void cuda_encode_sampling(cuda *device, const cuda_shape *shape, const step *batch) {
    card_order_next(&device->card);
    encode_ops(device, device->sample_at[shape->part], program_part_end(device->code, shape->part),
               shape, batch);
}
