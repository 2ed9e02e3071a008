/* Each row's sampling settings, with its bias and penalties as one list of changes. The lists have
 * a fixed room, and a row that does not fit is sampled on the host. */
#include "backend/gpu/host.h"

#include "backend/sampling.h"

enum { CHANGES_EACH = 2048 }; /* on average, over the most rows that a step may have */

static size_t mask_bytes(const gpu *device) {
    return DIV_UP((size_t)device->vocab_size, 32) * sizeof(uint32_t);
}

static size_t most_changes(const gpu *device) {
    return (size_t)device->limits.logits * (size_t)MIN(device->vocab_size, CHANGES_EACH);
}

uint64_t gpu_draws_bytes(const gpu *device) {
    return (uint64_t)device->limits.logits * (sizeof(gpu_draw) + mask_bytes(device)) +
           most_changes(device) * sizeof(gpu_change);
}

typedef struct change_list {
    gpu_change *items;
    size_t count, room;
    int32_t *marks; /* [token]: 1 + its place in the list, or 0 */
    gpu_change overflow;
    bool full;
} change_list;

static gpu_change *change_of(change_list *list, int32_t token) {
    if (!list->marks[token]) {
        if ((list->full |= list->count == list->room))
            return &list->overflow;
        list->items[list->count++] = (gpu_change){(uint32_t)token, .penalty = 1};
        list->marks[token] = (int32_t)list->count;
    }
    return &list->items[list->marks[token] - 1];
}

/* A loss first counts the token's appearances. */
static void list_changes(const step_output *output, change_list *list) {
    const ingle_sampling *settings = output->sampling;
    for (size_t i = 0; i < settings->logit_bias_count; i++)
        change_of(list, settings->logit_bias[i].token)->bias += settings->logit_bias[i].value;
    for (int32_t i = 0; settings->repetition_penalty != 1 && i < output->history_count; i++)
        change_of(list, output->history[i])->penalty = settings->repetition_penalty;
    if (settings->presence_penalty != 0 || settings->frequency_penalty != 0)
        for (int32_t i = output->answer_start; i < output->history_count; i++)
            change_of(list, output->history[i])->loss++;
    for (gpu_change *change = list->items; change < list->items + list->count; change++) {
        list->marks[change->token] = 0;
        change->bias = fminf(fmaxf(change->bias, GPU_BANNED), -GPU_BANNED);
        if (change->loss != 0)
            change->loss = settings->presence_penalty + settings->frequency_penalty * change->loss;
    }
}

static void set_filters(const step_output *output, int32_t vocab_size, gpu_draw *draw) {
    const ingle_sampling *settings = output->sampling;
    uint64_t key = sampling_noise_key(output);
    draw->token = -1;
    draw->noise_key[0] = (uint32_t)key;
    draw->noise_key[1] = (uint32_t)(key >> 32);
    draw->sharpness = settings->temperature != 0 ? fminf(1 / settings->temperature, 1e29f) : 0;
    draw->top_k =
        settings->top_k > 0 && settings->top_k < vocab_size ? (uint32_t)settings->top_k : 0;
    draw->top_p = settings->top_p;
    draw->reach = settings->min_p > 0
                      ? fmaxf(settings->temperature * logf(settings->min_p), GPU_BANNED / 2)
                      : GPU_BANNED / 2;
}

void gpu_draws_describe(gpu *device, const step *batch) {
    gpu_step *header = device->step;
    gpu_draw *draws =
        gpu_step_take(header, (size_t)batch->logits_count * sizeof *draws, &header->draws);
    size_t room = most_changes(device);
    for (int32_t i = 0; i < batch->logits_count; i++) {
        const step_output *output = &batch->outputs[i];
        gpu_draw *draw = &draws[i];
        *draw = (gpu_draw){!output->sampling && output->wants_logprob ? output->token : 0,
                           (uint32_t)output->top_count, output->wants_logprob};
        device->on_host[i] = false;
        if (!output->sampling)
            continue;
        change_list list = {gpu_step_take(header, 0, &draw->changes), 0, room, device->token_marks};
        list_changes(output, &list);
        if ((device->on_host[i] = list.full))
            continue;
        room -= list.count;
        draw->change_count = (uint32_t)list.count;
        gpu_step_take(header, list.count * sizeof *list.items, &draw->changes);
        if (output->mask)
            memcpy(gpu_step_take(header, mask_bytes(device), &draw->mask), output->mask,
                   mask_bytes(device));
        set_filters(output, device->vocab_size, draw);
    }
}
