/* The ops of encoders, the one that brings in their results, and the pauses of their steps. */
#include "backend/cuda/device.h"

#include "backend/cuda/kernels/encoding_arguments.h"
#include "backend/cuda/kernels/nearby_arguments.h"

#define PIECE_SECONDS 0.02

/* A copy from memory that is not pinned has left it by the time that the call returns, and comes
 * after the kernels of the step before. */
void cuda_send_supplied(cuda *device, const step *batch) {
    size_t width = (size_t)device->supplied_width;
    for (int32_t row = 0, count = 0; device->shape.supplied && row < batch->token_count;
         row += MAX(count, 1))
        if ((count = gpu_supplied_run(batch, row, device->supplied_width)))
            CARD_CALL(&device->card, cuMemcpyHtoDAsync, device->supplied + (size_t)row * width,
                      batch->rows[row].supplied, (size_t)count * width * sizeof(float),
                      device->card.stream);
}

void cuda_encoding_encode(cuda *device, const op *source, const cuda_shape *shape) {
    static const char *const kernels[OP_KIND_COUNT] = {[OP_SUPPLY] = "supply",
                                                       [OP_LAYER_NORM] = "layer_norm",
                                                       [OP_ACTIVATE] = "activate",
                                                       [OP_MERGE] = "merge_rows"};
    gpu_affine terms = cuda_constants_of(device, source).affine;
    cuda_encoding job = {device->step, cuda_view(device, source->input, shape, false),
                         cuda_view(device, source->output, shape, false), terms.gain, terms.bias};
    card_grid grid = {cuda_row_count(device, source->output, shape), ROW_THREADS};
    if (source->kind == OP_SUPPLY) {
        job.input = (cuda_rows){device->supplied + source->supply.column, device->supplied_width,
                                source->output.width};
        job.adds = source->supply.adds;
        grid.blocks = shape->supplied;
    } else if (source->kind == OP_ACTIVATE) {
        job.activation = gpu_activation_of(source->activate);
    } else if (source->kind == OP_MERGE) {
        job.merged = source->merge.rows;
        job.averages = source->merge.averages;
    }
    if (source->kind == OP_LAYER_NORM)
        job.epsilon = source->layer_norm.epsilon;
    else
        grid.rows = DIV_UP(job.input.width, cuda_column_span(device, source->output, shape));
    if (grid.blocks)
        card_launch(&device->card, card_find(&device->card, "%s", kernels[source->kind]), grid,
                    &job);
}

void cuda_nearby_encode(cuda *device, const op *source, const cuda_shape *shape) {
    op_nearby nearby = source->nearby;
    cuda_nearby job = {device->step,
                       cuda_view(device, source->input, shape, false),
                       cuda_view(device, source->output, shape, false),
                       cuda_constants_of(device, source).filters,
                       nearby.rows,
                       nearby.head_size,
                       nearby.soft_cap};
    card_launch(&device->card,
                card_find(&device->card, "%s_nearby", nearby.head_size ? "attend" : "filter"),
                (card_grid){cuda_row_count(device, source->output, shape), ROW_THREADS}, &job);
}

double cuda_piece_flops(const cuda *device) {
    return device->base.advice.flops * PIECE_SECONDS;
}

bool cuda_make_way(cuda *device, double flops) {
    cuda_pacing *pace = &device->pacing;
    if (!pace->batch || pace->is_abandoned)
        return !pace->is_abandoned;
    if (pace->queued_flops > 0 && pace->queued_flops + flops > cuda_piece_flops(device)) {
        CARD_CALL(&device->card, cuStreamSynchronize, device->card.stream);
        pace->is_abandoned = !card_ok(&device->card) || !step_goes_on(pace->batch);
        pace->queued_flops = 0;
    }
    pace->queued_flops += flops;
    return !pace->is_abandoned;
}
