#include "engine/biases.h"

#include "base/buffer.h"
#include "base/memory.h"

#include <math.h>
#include <string.h>

bool biases_add(bias_list *list, int32_t token, float value) {
    if (!MEM_GROW(list->items, list->capacity, list->count + 1))
        return false;
    list->items[list->count++] = (ingle_token_value){token, value};
    return true;
}

/* A checkpoint may name tokens that only its other parts have, such as an image encoder. */
static bool add_known(bias_list *list, const ingle_token_value *items, size_t count,
                      int32_t vocab_size) {
    for (size_t i = 0; i < count; i++)
        if (items[i].token < vocab_size && !biases_add(list, items[i].token, items[i].value))
            return false;
    return true;
}

bool biases_add_constant(bias_list *list, const model_biases *biases, int32_t vocab_size) {
    return add_known(list, biases->always.items, biases->always.count, vocab_size);
}

static bool ends_with(const step_output *row, const int32_t *run, int32_t count) {
    return count <= row->history_count &&
           memcmp(row->history + row->history_count - count, run, (size_t)count * sizeof *run) == 0;
}

bool biases_add_varying(bias_list *list, const model_biases *biases, const step_output *row,
                        int32_t vocab_size) {
    bool ok = row->history_count != row->answer_start ||
              add_known(list, biases->at_start.items, biases->at_start.count, vocab_size);
    const int32_t *run = biases->runs.ids;
    for (size_t i = 0; ok && i < biases->after_runs.count; i++) {
        int32_t count = 0;
        while (run[count] >= 0)
            count++;
        if (ends_with(row, run, count))
            ok = add_known(list, &biases->after_runs.items[i], 1, vocab_size);
        run += count + 1;
    }
    return ok;
}

bool biases_ban_repeats(bias_list *list, const step_output *row, int32_t size) {
    bool ok = true;
    for (int32_t at = 0; ok && size && at + size <= row->history_count; at++)
        if (ends_with(row, row->history + at, size - 1))
            ok = biases_add(list, row->history[at + size - 1], -INFINITY);
    return ok;
}

bool biases_add_run(model_biases *biases, const int32_t *tokens, size_t count, float value) {
    token_list *runs = &biases->runs;
    if (count == 1)
        return biases_add(&biases->always, *tokens, value);
    if (!MEM_GROW(runs->ids, runs->capacity, runs->count + count))
        return false;
    memcpy(runs->ids + runs->count, tokens, count * sizeof *tokens);
    runs->count += count;
    runs->ids[runs->count - 1] = -1;
    return biases_add(&biases->after_runs, tokens[count - 1], value);
}

bool biases_ban_word(model_biases *biases, const tokenizer *vocabulary, const char *word,
                     ingle_error *error) {
    char *spaced = string_format(" %s", word + strspn(word, " "));
    token_list bare = {0}, led = {0};
    bool ok =
        (spaced || error_memory(error)) &&
        tokenizer_encode(vocabulary, spaced + 1, strlen(spaced + 1), NULL, false, &bare, error) &&
        tokenizer_encode(vocabulary, spaced, strlen(spaced), NULL, false, &led, error) &&
        (!bare.count || biases_add_run(biases, bare.ids, bare.count, -INFINITY) ||
         error_memory(error)) &&
        (!led.count || biases_add_run(biases, led.ids, led.count, -INFINITY) ||
         error_memory(error));
    free(bare.ids);
    free(led.ids);
    free(spaced);
    return ok;
}

bool biases_lend(bias_list *list, ingle_sampling *sampling) {
    if (!add_known(list, sampling->logit_bias, sampling->logit_bias_count, INT32_MAX))
        return false;
    sampling->logit_bias = list->items;
    sampling->logit_bias_count = list->count;
    return true;
}

void biases_free(model_biases *biases) {
    free(biases->always.items);
    free(biases->at_start.items);
    free(biases->after_runs.items);
    free(biases->runs.ids);
}
