/* Puts a step into the form that the kernels read. */
#include "backend/gpu/host.h"

uint64_t gpu_step_bytes(const gpu *device) {
    const step_limits *limits = &device->limits;
    uint64_t pages = (uint64_t)DIV_UP((int64_t)limits->context, limits->page_size);
    uint64_t token_bytes = sizeof(gpu_token) + 2 * sizeof(uint32_t);
    if (device->loras.words)
        token_bytes += 2 * sizeof(int32_t);
    if (device->supplied_width)
        token_bytes += sizeof(int32_t);
    for (int32_t i = 0; i < device->rope_count; i++)
        token_bytes += (uint64_t)device->ropes[i].pairs * 2 * sizeof(float);
    for (int32_t i = 0; i < device->task_kind_count; i++)
        token_bytes += (uint64_t)DIV_UP(device->task_kinds[i].group, 4) * sizeof(gpu_task) +
                       (device->task_kinds[i].mask != MASK_CAUSAL) * sizeof(gpu_reach);
    return sizeof(gpu_step) + (uint64_t)limits->tokens * token_bytes +
           (uint64_t)limits->sequences * (sizeof(gpu_sequence) + 2 * pages * sizeof(uint32_t)) +
           gpu_draws_bytes(device);
}

static void add_sequence(const gpu *device, const step *batch, const step_sequence *run,
                         gpu_sequence *sequence, gpu_token *tokens) {
    int32_t page_size = device->limits.page_size;
    size_t page_bytes = (size_t)DIV_UP(run->position + run->row_count, page_size) * sizeof(int32_t);
    *sequence = (gpu_sequence){(uint32_t)run->first_row, (uint32_t)run->row_count,
                               (uint32_t)run->position, run->position ? run->state : -1};
    for (int32_t row = run->first_row; row < run->first_row + run->row_count; row++)
        tokens[row] = (gpu_token){(uint32_t)gpu_token_of(batch, row),
                                  .save = device->code->state_count ? batch->saves[row] : -1};
    for (int pool = 0; pool <= (device->limits.swa_pages > 0); pool++) {
        const int32_t *pages = pool ? run->swa_pages : run->pages;
        memcpy(gpu_step_take(device->step, page_bytes, &sequence->pages[pool]), pages, page_bytes);
        for (int32_t i = 0; i < run->row_count; i++)
            tokens[run->first_row + i].slots[pool] =
                (uint32_t)gpu_slot_of(pages, run->position + i, page_size);
    }
}

/* A GPU's own sines are too rough for large angles. */
static void add_turns(const op_rope *rope, const step *batch, float *turns) {
    for (int32_t index = 0; index < batch->sequence_count; index++) {
        const step_sequence *run = &batch->sequences[index];
        for (int32_t i = 0; i < run->row_count; i++) {
            step_row own = step_row_of(batch, run, run->first_row + i);
            for (int32_t pair = 0; pair < rope->pairs; pair++) {
                int32_t position = rope->axes ? own.rotary[rope->axes[pair]] : run->position + i;
                float angle = (float)position * rope->frequencies[pair];
                *turns++ = cosf(angle) * rope->scale;
                *turns++ = sinf(angle) * rope->scale;
            }
        }
    }
}

static void add_reaches(gpu *device, const step *batch, int32_t list) {
    const gpu_task_kind *kind = &device->task_kinds[list];
    op_attend attend = {.sliding_window = kind->sliding_window,
                        .chunked = kind->chunked,
                        .mask = (attend_mask)kind->mask,
                        .radius = kind->radius};
    gpu_step *header = device->step;
    gpu_reach *reaches = (gpu_reach *)((uint32_t *)header + header->words);
    device->keys[list] = 1;
    if (!device->task_counts[list] || !gpu_reaches_write(batch, &attend, reaches))
        return;
    gpu_step_take(header, (size_t)batch->token_count * sizeof *reaches, &header->reaches[list]);
    for (int32_t row = 0; row < batch->token_count; row++)
        device->keys[list] = MAX(device->keys[list], reaches[row].last + 1 - reaches[row].first);
}

void gpu_describe(gpu *device, const step *batch) {
    gpu_step *header = device->step;
    size_t rows = (size_t)batch->token_count;
    *header =
        (gpu_step){{(uint32_t)rows, (uint32_t)batch->output_count, (uint32_t)batch->logits_count},
                   .words = sizeof *header / 4};
    gpu_token *tokens = gpu_step_take(header, rows * sizeof *tokens, &header->tokens);
    gpu_sequence *sequences = gpu_step_take(
        header, (size_t)batch->sequence_count * sizeof *sequences, &header->sequences);
    for (int32_t i = 0; i < batch->sequence_count; i++)
        add_sequence(device, batch, &batch->sequences[i], &sequences[i], tokens);
    int32_t *outputs =
        gpu_step_take(header, (size_t)batch->output_count * sizeof *outputs, &header->outputs);
    for (int32_t i = 0; i < batch->output_count; i++)
        outputs[i] = batch->outputs[i].row;
    if (batch->recalled)
        memcpy(gpu_step_take(header, rows * sizeof *outputs, &(uint32_t){0}), batch->recalled,
               rows * sizeof *outputs);
    if (device->loras.words) {
        size_t bytes = (rows + (size_t)batch->output_count) * sizeof(int32_t);
        device->adapts = step_list_loras(batch, gpu_step_take(header, bytes, &header->loras)) ||
                         device->loras.serves_all;
    }
    for (int32_t i = 0; i < device->rope_count; i++) {
        size_t bytes = rows * (size_t)device->ropes[i].pairs * 2 * sizeof(float);
        add_turns(&device->ropes[i], batch, gpu_step_take(header, bytes, &header->turns[i]));
    }
    for (int32_t i = 0; i < device->task_kind_count; i++) {
        gpu_task *tasks = gpu_step_take(header, 0, &header->tasks[i].offset);
        device->task_counts[i] =
            gpu_tasks_write(&device->task_kinds[i], batch, tasks, &header->tasks[i].splits);
        header->words += device->task_counts[i] * (uint32_t)(sizeof *tasks / 4);
        add_reaches(device, batch, i);
    }
    if (device->supplied_width) {
        int32_t *supplied = gpu_step_take(header, 0, &header->supplied);
        header->words += device->supplied_count = (uint32_t)gpu_supplied_write(batch, supplied);
    }
    if (device->vocab_size)
        gpu_draws_describe(device, batch);
}
