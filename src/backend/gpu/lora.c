/* LORA: one launch down to each row's rank, and one up. */
#include "backend/gpu/host.h"

#include "base/buffer.h"

enum { SHRINK_THREADS = 64, MAX_RANK_GROUPS = 32 };

bool gpu_lora_plan(gpu *device, ingle_error *error) {
    device->loras = factors_survey_of(device->code);
    gpu_need(device, ROOM_INNER,
             (uint64_t)device->limits.tokens * device->loras.inner_floats * sizeof(float));
    uint64_t bytes = device->loras.words * sizeof(uint32_t);
    return bytes <= device->driver->binding_bytes ||
           error_set(error, INGLE_ERROR_UNSUPPORTED,
                     "the adapters of one matrix need a buffer of %s, and this GPU allows %s; load "
                     "fewer, or use --device cpu",
                     string_bytes(bytes).text, string_bytes(device->driver->binding_bytes).text);
}

/* Finishing lets the driver's own copy go. */
static gpu_range upload_factors(gpu *device, const op_lora *lora) {
    size_t count = (size_t)factors_write(lora, NULL);
    uint32_t *words = mem_array(count, sizeof *words);
    if (words)
        factors_write(lora, words);
    else
        (void)error_memory(gpu_failure(device->driver));
    gpu_range range = gpu_upload(device, words, count);
    gpu_finish(device->driver, NULL, 0);
    free(words);
    return range;
}

void gpu_add_lora(gpu *device, const op *source) {
    const op_lora *lora = &source->lora;
    row_kind rows = gpu_rows_of(device, source->output);
    gpu_rows input = source->input.width ? gpu_rows_at(device, source->input)
                                         : gpu_rows_in(device, ROOM_ZEROS, 1);
    gpu_rows output = gpu_rows_at(device, source->output);
    gpu_range factors = upload_factors(device, lora), inner = device->rooms[ROOM_INNER];
    gpu_lora job = {input.view,
                    output.view,
                    rows != ROWS_TOKENS,
                    !source->input.width,
                    (uint32_t)lora->piece_count,
                    (uint32_t)lora->max_rank,
                    (uint32_t)MIN(lora->max_rank, MAX_RANK_GROUPS)};
    gpu_kernel_spec spec = {"shrink", SHRINK_THREADS, 4, 1 << 3};
    gpu_launch launch = {job.rank_groups, job.pieces, BY_ROWS, (int32_t)rows};
    GPU_ADD_LAUNCH(device, spec, launch, job, factors, input.range, inner);

    spec = (gpu_kernel_spec){"expand", GPU_ROW_THREADS, 4, 1 << 3};
    launch.x = gpu_by_columns(factors_widest_output(lora), rows).x;
    GPU_ADD_LAUNCH(device, spec, launch, job, factors, inner, output.range);
}
