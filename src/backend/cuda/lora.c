/* LORA: one launch down to each row's rank, and one up. */
#include "backend/cuda/device.h"

#include "base/memory.h"

enum { MOST_FEW_ROWS = 64, MOST_RANK_SHARES = 32 };

bool cuda_lora_plan(cuda *device, ingle_error *error) {
    device->loras = factors_survey_of(device->code);
    return device->loras.words <= UINT32_MAX ||
           error_set(error, INGLE_ERROR_LIMIT,
                     "the adapters of one matrix would pass 16 GiB; load fewer");
}

/* A copy from memory that is not pinned has left it by the time that the call returns. */
void cuda_lora_load(cuda *device) {
    const program *code = device->code;
    card *gpu = &device->card;
    uint64_t total = 0;
    for (const op *source = code->ops; source < code->ops + code->op_count; source++)
        total += source->kind == OP_LORA ? factors_write(&source->lora, NULL) : 0;
    if (!total)
        return;
    uint32_t *words = mem_array(device->loras.words, sizeof *words);
    if (!words)
        (void)error_memory(&gpu->failure);
    uint32_t *target = card_memory(gpu, total * sizeof *words, "adapters");
    for (size_t i = 0; target && i < code->op_count; i++) {
        if (code->ops[i].kind != OP_LORA)
            continue;
        uint64_t count = factors_write(&code->ops[i].lora, words);
        CARD_CALL(gpu, cuMemcpyHtoDAsync, target, words, count * sizeof *words, gpu->stream);
        device->constants[i].factors = target;
        target += count;
    }
    free(words);
}

void cuda_lora_encode(cuda *device, const op *source, const cuda_shape *shape) {
    if (!shape->adapts)
        return;
    const op_lora *lora = &source->lora;
    card *gpu = &device->card;
    cuda_lora job = {
        .step = device->step,
        .factors = cuda_constants_of(device, source).factors,
        .input = cuda_view(device, source->input, shape, false),
        .output = cuda_view(device, source->output, shape, false),
        .inner = device->prepared,
        .of_outputs = device->code->buffers[source->output.buffer].rows != ROWS_TOKENS,
        .rows = cuda_row_count(device, source->output, shape),
        .pieces = lora->piece_count,
        .max_rank = lora->max_rank,
    };
    const char *size = job.rows > MOST_FEW_ROWS ? "many" : "few";
    int32_t tile = job.rows > MOST_FEW_ROWS ? LORA_TILE : 1;
    job.shares = MIN(DIV_UP(lora->max_rank, tile), MOST_RANK_SHARES / tile);
    card_grid grid = {DIV_UP(job.rows, tile), LORA_THREADS, .rows = job.pieces * job.shares};
    card_launch(gpu, card_find(gpu, "shrink_%s", size), grid, &job);
    job.shares = DIV_UP(factors_widest_output(lora), LORA_THREADS);
    grid.rows = job.pieces * job.shares;
    card_launch(gpu, card_find(gpu, "expand_%s", size), grid, &job);
}
