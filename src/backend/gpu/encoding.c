/* The launches of the ops of encoders, and of the one that brings in their results. */
#include "backend/gpu/host.h"

void gpu_add_supply(gpu *device, const op *source) {
    gpu_kernel_spec spec = {"supply", GPU_ROW_THREADS, 3, 1 << 2};
    gpu_rows output = gpu_rows_at(device, source->output);
    gpu_supply job = {{(uint32_t)source->supply.column, (uint32_t)device->supplied_width},
                      output.view,
                      (uint32_t)source->output.width,
                      source->supply.adds};
    gpu_launch launch = gpu_by_columns(source->output.width, ROWS_TOKENS);
    launch.extent = BY_SUPPLIED;
    GPU_ADD_LAUNCH(device, spec, launch, job, device->rooms[ROOM_SUPPLIED], output.range);
}

void gpu_write_supplied(const gpu *device, const step *batch) {
    size_t row_bytes = (size_t)device->supplied_width * sizeof(float);
    for (int32_t row = 0, count = 0; device->supplied_count && row < batch->token_count;
         row += MAX(count, 1))
        if ((count = gpu_supplied_run(batch, row, device->supplied_width)))
            device->driver->type->write(device->driver, device->rooms[ROOM_SUPPLIED].buffer,
                                        (uint64_t)row * row_bytes, batch->rows[row].supplied,
                                        (size_t)count * row_bytes);
}

void gpu_add_mapping(gpu *device, const op *source) {
    bool norms = source->kind == OP_LAYER_NORM;
    gpu_kernel_spec spec = {norms ? "layer_norm" : "activate", GPU_ROW_THREADS, 5, 1 << 4};
    gpu_rows input = gpu_rows_at(device, source->input);
    gpu_rows output = gpu_rows_at(device, source->output);
    gpu_mapping job = {input.view, output.view, (uint32_t)source->output.width};
    gpu_range read = gpu_unless_same(device, input, output, &job.same);
    if (norms)
        job.epsilon = source->layer_norm.epsilon;
    else
        job.activation = gpu_activation_of(source->activate);
    gpu_launch launch =
        gpu_by_columns(norms ? 1 : source->output.width, gpu_rows_of(device, source->output));
    gpu_affine terms = gpu_affine_of(source);
    GPU_ADD_LAUNCH(device, spec, launch, job, gpu_upload(device, terms.gain, job.width),
                   gpu_upload(device, terms.bias, job.width), read, output.range);
}

/* Rows that lie side by side are copied as heads are. */
void gpu_add_merge(gpu *device, const op *source) {
    op_merge merge = source->merge;
    gpu_rows input = gpu_rows_at(device, source->input);
    uint32_t width = (uint32_t)source->input.width;
    gpu_copy copy = {.width = width,
                     .input_step = input.view.stride,
                     .output_step = width,
                     .gathers = true,
                     .averaged = merge.averages ? (uint32_t)merge.rows : 0};
    gpu_add_copy(device, input, gpu_rows_at(device, source->output), copy,
                 merge.averages ? 1 : merge.rows, ROWS_OUTPUTS);
}
