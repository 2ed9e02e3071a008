/* Walks the stages and launches their kernels. */
#include "backend/cuda/device.h"

#include "base/memory.h"

cuda_rows cuda_view(const cuda *device, view part, const cuda_shape *shape, bool packed) {
    buffer_place place = device->places[part.buffer];
    int32_t rows = cuda_row_count(device, part, shape);
    return (cuda_rows){device->activations + place.offset + part.column,
                       packed ? ROUND_UP(rows, 8) : (int32_t)place.stride, part.width, packed};
}

/* Runs an EMBED, NORM, ROPE or GATHER as it stands. */
static void encode_rows(cuda *device, const op *source, const cuda_shape *shape) {
    static const char *const kernels[OP_KIND_COUNT] = {[OP_EMBED] = "embed",
                                                       [OP_NORM] = "normalize",
                                                       [OP_ROPE] = "rotate",
                                                       [OP_GATHER] = "gather"};
    cuda_constants constants = cuda_constants_of(device, source);
    cuda_row_job job = {
        .step = device->step,
        .input = cuda_view(device, source->input, shape, false),
        .output = cuda_view(device, source->output, shape, false),
        .table = constants.matrix,
        .norm = constants.norm,
        .rope = constants.rope,
        .slice = source->kind == OP_NORM   ? source->norm.slice
                 : source->kind == OP_ROPE ? source->rope.head_size
                                           : 0,
    };
    card_grid grid = {cuda_row_count(device, source->output, shape), ROW_THREADS};
    if (!job.slice)
        grid.rows = DIV_UP(job.output.width, ROW_THREADS);
    card_launch(&device->card, card_find(&device->card, "%s", kernels[source->kind]), grid, &job);
}

static void copy_out(cuda *device, float *target, cuda_rows rows, int32_t row) {
    const float *source = (const float *)rows.data + (size_t)row * (size_t)rows.pitch;
    if (target)
        CARD_CALL(&device->card, cuMemcpyDtoHAsync, target, source,
                  (size_t)rows.width * sizeof *target, device->card.stream);
}

static void encode_export(cuda *device, const stage *export, const cuda_shape *shape,
                          const step *batch) {
    const op *norm = export->norm;
    for (int32_t i = 0; batch && i < batch->output_count; i++) {
        if (batch->outputs[i].hidden && norm) {
            encode_rows(device, norm, shape);
            norm = NULL;
        }
        copy_out(device, batch->outputs[i].hidden,
                 cuda_view(device, export->source->input, shape, false), i);
    }
}

static void encode_sample(cuda *device, const op *source, const cuda_shape *shape,
                          const step *batch) {
    cuda_sample job = {device->step, cuda_view(device, source->input, shape, false),
                       device->adjusted, device->seen, device->pinned_results};
    card_launch(&device->card, card_find(&device->card, "sample"),
                (card_grid){shape->rows[ROWS_LOGITS], SAMPLE_THREADS}, &job);
    for (int32_t i = 0; batch && i < batch->logits_count; i++)
        copy_out(device, batch->outputs[i].logits, job.logits, i);
}

static void encode_stage(cuda *device, const stage *next, const cuda_shape *shape,
                         const step *batch) {
    switch (next->source->kind) {
    case OP_MATMUL:
        cuda_product_encode(device, next, shape);
        break;
    case OP_KV_WRITE:
    case OP_ATTEND:
        cuda_attention_encode(device, next, shape);
        break;
    case OP_EXPORT:
        encode_export(device, next, shape, batch);
        break;
    case OP_SAMPLE:
        encode_sample(device, next->source, shape, batch);
        break;
    default:
        encode_rows(device, next->source, shape);
    }
}

/* Kernels read the step before they wait for the one before them, so it must be whole by the time
 * that the first starts. */
static void encode_start(cuda *device, const cuda_shape *shape) {
    card *gpu = &device->card;
    int32_t rows = shape->rows[ROWS_TOKENS];
    card_order_next(gpu);
    card_launch(gpu, card_find(gpu, "fetch_step"),
                (card_grid){MIN(rows + 1, FETCH_MAX_BLOCKS), ROW_THREADS},
                &(cuda_fetch){device->pinned_step, device->step});
    card_order_next(gpu);
    for (size_t i = 0; i < device->code->op_count; i++)
        if (device->constants[i].first_rope)
            card_launch(gpu, card_find(gpu, "find_turns"), (card_grid){rows, TURN_THREADS},
                        &(cuda_row_job){.step = device->step, .rope = device->constants[i].rope});
}

void cuda_encode(cuda *device, const cuda_shape *shape, const step *batch) {
    card *gpu = &device->card;
    bool timed = batch && batch->op_seconds;
    if (timed)
        CARD_CALL(gpu, cuEventRecord, device->events[device->code->op_count], gpu->stream);
    encode_start(device, shape);
    for (size_t i = 0; i < device->code->op_count; i++) {
        if (device->stages[i].absorbed)
            continue;
        encode_stage(device, &device->stages[i], shape, batch);
        if (timed)
            CARD_CALL(gpu, cuEventRecord, device->events[i], gpu->stream);
    }
}
