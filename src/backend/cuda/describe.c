/* Puts a step into the form that the kernels read, and takes their results back. */
#include "backend/cuda/device.h"

#include "backend/sampling.h"
#include "base/memory.h"

enum { ALIGNMENT = 16, FIRST_LISTS_BYTES = 1 << 20, LIST_COUNT = 11 + 3 * MAX_ATTENTION_KINDS };

_Static_assert((int)TURN_AXES == (int)ROTARY_AXES, "find_turns reads step_row.rotary");

size_t cuda_step_capacity(const cuda *device) {
    const step_limits *limits = &device->limits;
    size_t chunks = (size_t)DIV_UP(limits->context, CHUNK_KEYS);
    size_t bytes =
        sizeof(cuda_step) + (size_t)LIST_COUNT * ALIGNMENT +
        (size_t)limits->tokens * (sizeof(cuda_token) + 2 * sizeof(int32_t)) +
        (size_t)limits->sequences * (sizeof(cuda_sequence) + 2 * chunks * sizeof(int32_t));
    if (device->loras.words)
        bytes += 2 * (size_t)limits->tokens * sizeof(int32_t);
    if (device->host_table)
        bytes += (size_t)limits->tokens * cuda_staged_row_bytes(device->host_table);
    if (device->supplied_width)
        bytes += (size_t)limits->tokens * sizeof(int32_t);
    if (device->has_axes)
        bytes += (size_t)limits->tokens * ROTARY_AXES * sizeof(int32_t);
    for (int32_t i = 0; i < device->kind_count; i++) {
        bytes += cuda_tasks_capacity(device, &device->kinds[i]) * sizeof(cuda_attention_task);
        if (device->kinds[i].mask != MASK_CAUSAL)
            bytes += (size_t)limits->tokens * sizeof(gpu_reach);
    }
    return ROUND_UP(bytes, ALIGNMENT);
}

/* Where the next list goes. */
static void *step_end(cuda_step *header) {
    return (uint8_t *)header + header->bytes;
}

static cuda_list add_list(cuda_step *header, int32_t count, size_t item_bytes) {
    cuda_list list = {header->bytes, count};
    header->bytes += (int32_t)ROUND_UP((size_t)count * item_bytes, ALIGNMENT);
    return list;
}

static void add_tokens(const cuda *device, const step *batch) {
    cuda_step *header = device->pinned_step;
    cuda_token *tokens = step_end(header);
    int32_t page_size = device->limits.page_size;
    for (int32_t index = 0; index < batch->sequence_count; index++) {
        const step_sequence *run = &batch->sequences[index];
        for (int32_t i = 0; i < run->row_count; i++) {
            int32_t row = run->first_row + i, position = run->position + i;
            tokens[row] = (cuda_token){gpu_token_of(batch, row),
                                       position,
                                       {gpu_slot_of(run->pages, position, page_size)},
                                       index};
            if (device->limits.swa_pages)
                tokens[row].slots[1] = gpu_slot_of(run->swa_pages, position, page_size);
            if (device->code->state_count)
                tokens[row].save = batch->saves[row];
        }
    }
    header->tokens = add_list(header, batch->token_count, sizeof *tokens);
    int32_t *rows = step_end(header);
    for (int32_t i = 0; i < batch->output_count; i++)
        rows[i] = batch->outputs[i].row;
    int32_t recalled = batch->recalled ? batch->token_count : 0;
    for (int32_t i = 0; i < recalled; i++)
        rows[batch->output_count + i] = batch->recalled[i];
    header->outputs = add_list(header, batch->output_count + recalled, sizeof *rows);
    header->outputs.count = batch->output_count;
}

static void add_sequences(cuda_step *header, const step *batch) {
    cuda_sequence *sequences = step_end(header);
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        const step_sequence *run = &batch->sequences[i];
        sequences[i] =
            (cuda_sequence){run->first_row, run->row_count, run->position ? run->state : -1};
    }
    header->sequences = add_list(header, batch->sequence_count, sizeof *sequences);
}

static void add_image_rows(const cuda *device, const step *batch) {
    cuda_step *header = device->pinned_step;
    if (device->supplied_width)
        header->supplied =
            add_list(header, gpu_supplied_write(batch, step_end(header)), sizeof(int32_t));
    if (!device->has_axes)
        return;
    int32_t(*rotary)[ROTARY_AXES] = step_end(header);
    for (int32_t row = 0; row < batch->token_count; row++)
        memcpy(rotary[row], batch->rows[row].rotary, sizeof *rotary);
    header->rotary = add_list(header, batch->token_count, sizeof *rotary);
}

static void add_lookups(const cuda *device, const step *batch) {
    cuda_step *header = device->pinned_step;
    size_t row_bytes = cuda_staged_row_bytes(device->host_table);
    for (int32_t i = 0; i < batch->token_count; i++)
        cuda_stage_row((matmul_part){device->host_table}, batch->tokens[i], device->table_scratch,
                       (uint8_t *)step_end(header) + (size_t)i * row_bytes);
    header->lookups = add_list(header, batch->token_count, row_bytes);
}

static cuda_list add_blocks(cuda_step *header, const step *batch, int32_t page_size, bool is_swa) {
    int32_t *blocks = step_end(header), count = 0, each = page_size / CHUNK_KEYS;
    for (const step_sequence *run = batch->sequences;
         run < batch->sequences + batch->sequence_count; run++) {
        int32_t chunks = DIV_UP(run->position + run->row_count, CHUNK_KEYS);
        const int32_t *pages = is_swa ? run->swa_pages : run->pages;
        if (each == 1)
            memcpy(blocks + count, pages, (size_t)chunks * sizeof *blocks);
        else
            for (int32_t i = 0; i < chunks; i++)
                blocks[count + i] = pages[i / each] * each + i % each;
        count += chunks;
    }
    return add_list(header, count, sizeof *blocks);
}

/* ---- Draws ----------------------------------------------------------------------------------- */

/* A draw whose lists are still the engine's. */
static cuda_draw draw_of(const step_output *output) {
    cuda_draw draw = {.token = output->token,
                      .top_count = output->top_count,
                      .wants_logprob = output->wants_logprob};
    const ingle_sampling *settings = output->sampling;
    if (!settings) {
        draw.token = MAX(output->token, 0);
        return draw;
    }
    draw.token = -1;
    draw.settings = *settings;
    draw.mask = output->mask;
    draw.noise_key = sampling_noise_key(output);
    bool counts = settings->presence_penalty != 0 || settings->frequency_penalty != 0;
    int32_t first = settings->repetition_penalty != 1 ? 0
                    : counts ? MIN(output->answer_start, output->history_count)
                             : output->history_count;
    draw.history_count = output->history_count - first;
    draw.history = draw.history_count ? output->history + first : NULL;
    draw.answer_start = output->answer_start - first;
    draw.is_plain = !draw.mask && !draw.history_count && !settings->logit_bias_count &&
                    !draw.wants_logprob && !draw.top_count &&
                    (settings->temperature == 0 || settings->top_k <= 0);
    return draw;
}

static size_t bias_bytes(const cuda_draw *draw) {
    return draw->settings.logit_bias_count * sizeof *draw->settings.logit_bias;
}

static size_t history_bytes(const cuda_draw *draw) {
    return (size_t)draw->history_count * sizeof *draw->history;
}

static size_t mask_words(const program *code) {
    for (size_t i = code->op_count; i-- > 0;)
        if (code->ops[i].kind == OP_SAMPLE)
            return DIV_UP((size_t)code->ops[i].input.width, 32);
    return 0;
}

/* A list of no bytes is the next one. */
static const void *pin_list(uint8_t **next, const void *list, size_t bytes) {
    *next += bytes;
    return bytes ? memcpy(*next - bytes, list, bytes) : *next;
}

/* The rows of a request's drafts come together, and each one's history begins the next one's. */
static bool shares_history(const cuda_draw *draw, const cuda_draw *end) {
    return draw + 1 < end && draw->history == draw[1].history &&
           draw->history_count <= draw[1].history_count;
}

void cuda_describe_draws(cuda *device, const step *batch) {
    cuda_draw *draws = device->pinned_draws;
    const cuda_draw *end = draws + batch->logits_count;
    size_t bytes = 0, mask_bytes = mask_words(device->code) * sizeof *draws->mask;
    for (int32_t i = batch->logits_count; i-- > 0;) {
        draws[i] = draw_of(&batch->outputs[i]);
        bytes += draws[i].mask ? mask_bytes : 0;
        bytes +=
            bias_bytes(&draws[i]) + (shares_history(&draws[i], end) ? 0 : history_bytes(&draws[i]));
    }
    if (bytes > device->lists_capacity) {
        card_release(&device->card, device->pinned_lists);
        device->lists_capacity = MAX(2 * bytes, FIRST_LISTS_BYTES);
        device->pinned_lists = card_pinned(&device->card, device->lists_capacity);
    }
    uint8_t *next = device->pinned_lists;
    for (cuda_draw *draw = draws; next && draw < end; draw++)
        draw->settings.logit_bias = pin_list(&next, draw->settings.logit_bias, bias_bytes(draw));
    for (cuda_draw *draw = draws; next && draw < end; draw++)
        if (draw->mask)
            draw->mask = pin_list(&next, draw->mask, mask_bytes);
    for (cuda_draw *draw = draws; next && draw < end; draw++) {
        size_t own_bytes = shares_history(draw, end) ? 0 : history_bytes(draw);
        draw->history = pin_list(&next, draw->history, own_bytes);
    }
}

static void add_tasks(const cuda *device, const step *batch, cuda_shape *shape) {
    cuda_step *header = device->pinned_step;
    int32_t blocks[2] = {0};
    for (int pool = 0; pool <= (device->limits.swa_pages > 0); pool++)
        blocks[pool] = add_blocks(header, batch, device->limits.page_size, pool).offset;
    for (int32_t i = 0; i < device->kind_count; i++) {
        const cuda_attention_kind *kind = &device->kinds[i];
        cuda_task_lists lists = {blocks[kind->pool]};
        op_attend attend = cuda_attend_of(kind);
        if (gpu_reaches_write(batch, &attend, step_end(header)))
            lists.reaches = add_list(header, batch->token_count, sizeof(gpu_reach)).offset;
        cuda_attention_task *tasks = step_end(header);
        int32_t count = cuda_tasks_write(device, kind, batch, false, lists, tasks);
        header->short_tasks[i] = add_list(header, count, sizeof *tasks);
        tasks = step_end(header);
        count = cuda_tasks_write(device, kind, batch, true, lists, tasks);
        header->long_tasks[i] = add_list(header, count, sizeof *tasks);
        shape->long_tasks[i] = count;
        shape->long_splits[i] = count && tasks->splits > 1;
    }
}

cuda_shape cuda_describe(cuda *device, const step *batch) {
    cuda_step *header = device->pinned_step;
    *header = (cuda_step){0};
    add_list(header, 1, sizeof *header);
    add_tokens(device, batch);
    add_sequences(header, batch);
    if (device->host_table && batch->part == PART_MODEL)
        add_lookups(device, batch);
    if (batch->rows)
        add_image_rows(device, batch);
    cuda_shape shape = {{batch->token_count, batch->output_count, batch->logits_count},
                        .single_tokens = batch->token_count == batch->sequence_count,
                        .sequences = batch->sequence_count,
                        .supplied = header->supplied.count,
                        .part = batch->part};
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        shape.short_runs |= batch->sequences[i].row_count <= MAX_SHORT_TOKENS;
        shape.long_runs |= batch->sequences[i].row_count > MAX_SHORT_TOKENS;
    }
    if (device->loras.words) {
        shape.adapts = step_list_loras(batch, step_end(header)) || device->loras.serves_all;
        header->loras = add_list(header, batch->token_count + batch->output_count, sizeof(int32_t));
    }
    if (batch->part != PART_FILL || device->fill_attends)
        add_tasks(device, batch, &shape);
    return shape;
}
