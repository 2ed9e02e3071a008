/* A sequence is a list of tokens. The engine hears of it only when logits are needed. */
#include "api/checks.h"
#include "api/model.h"
#include "backend/sampling.h"
#include "base/memory.h"
#include "base/system.h"
#include "engine/cursor.h"

enum { NO_ANSWER = INT32_MAX };

struct ingle_sequence {
    const ingle_model *owner;
    cursor *reader;
    int32_t *tokens;
    int32_t count;
    size_t capacity;
    int32_t answer_start; /* the first token that was sampled, or NO_ANSWER */
    float *logits;
    bool has_logits; /* for the tokens as they are now */
    void *sampling_room;
    bias_list biases; /* of the last step */
};

ingle_sequence *ingle_sequence_new(ingle_model *model, ingle_error *error) {
    return ingle_sequence_new_with_lora(model, NULL, error);
}

ingle_sequence *ingle_sequence_new_with_lora(ingle_model *model, const char *lora,
                                             ingle_error *error) {
    int32_t number;
    if (!api_has_engine(model, error) || !model_can_predict(model->network, error) ||
        !loras_pick(&model->loras, lora, &number, error))
        return NULL;
    ingle_sequence *sequence = mem_array(1, sizeof *sequence);
    if (!sequence) {
        (void)error_memory(error);
        return NULL;
    }
    size_t vocab_size = (size_t)model->info.vocab_size;
    *sequence = (ingle_sequence){.owner = model,
                                 .answer_start = NO_ANSWER,
                                 .logits = mem_array(vocab_size, sizeof(float)),
                                 .sampling_room = mem_array(vocab_size, SAMPLING_ROOM_BYTES)};
    if (!sequence->logits || !sequence->sampling_room ||
        !MEM_GROW(sequence->tokens, sequence->capacity, 1))
        (void)error_memory(error);
    else if ((sequence->reader = cursor_new(model->core, number, error)))
        return sequence;
    ingle_sequence_free(sequence);
    return NULL;
}

void ingle_sequence_free(ingle_sequence *sequence) {
    if (!sequence)
        return;
    cursor_free(sequence->reader);
    free(sequence->tokens);
    free(sequence->logits);
    free(sequence->sampling_room);
    free(sequence->biases.items);
    free(sequence);
}

static bool check_room(const ingle_sequence *sequence, size_t count, ingle_error *error) {
    return count <= (size_t)ingle_sequence_room(sequence) ||
           error_set(error, INGLE_ERROR_CONTEXT,
                     "the sequence has %d tokens, and %zu more would exceed the context window of "
                     "%d tokens",
                     sequence->count, count, sequence->owner->info.context);
}

bool ingle_sequence_feed(ingle_sequence *sequence, const int32_t *tokens, size_t count,
                         ingle_error *error) {
    if (!check_room(sequence, count, error) ||
        !check_tokens(tokens, count, sequence->owner->info.vocab_size, error))
        return false;
    /* The tokens may be the sequence's own, which growing would move. */
    int32_t *copy = mem_copy(tokens, count, sizeof *tokens);
    bool ok =
        copy && MEM_GROW(sequence->tokens, sequence->capacity, (size_t)sequence->count + count);
    for (size_t i = 0; ok && i < count; i++) {
        sequence->tokens[sequence->count++] = copy[i];
        sequence->has_logits = false;
    }
    free(copy);
    return ok || error_memory(error);
}

const float *ingle_sequence_logits(ingle_sequence *sequence, ingle_error *error) {
    if (sequence->count == 0)
        error_write(error, INGLE_ERROR_ARGUMENT, "the sequence is empty; feed it a token first");
    else if (!sequence->has_logits)
        sequence->has_logits = cursor_read(sequence->reader, sequence->tokens, sequence->count,
                                           sequence->logits, error);
    return sequence->has_logits ? sequence->logits : NULL;
}

bool ingle_sequence_step(ingle_sequence *sequence, const ingle_sampling *sampling, int32_t *token,
                         ingle_error *error) {
    int32_t vocab_size = sequence->owner->info.vocab_size;
    const request_rules *rules = &sequence->owner->rules;
    ingle_sampling settings = sampling ? *sampling : rules->defaults.sampling;
    if (!check_sampling(&settings, vocab_size, error) || !check_room(sequence, 1, error) ||
        !ingle_sequence_logits(sequence, error))
        return false;
    if (!settings.has_seed)
        settings.seed = system_random();
    step_output output = {.sampling = &settings,
                          .history = sequence->tokens,
                          .history_count = sequence->count,
                          .answer_start = MIN(sequence->answer_start, sequence->count),
                          .draw = sequence->count - 1};
    bias_list *biases = &sequence->biases;
    biases->count = 0;
    if (!biases_add_constant(biases, &rules->biases, vocab_size) ||
        !biases_add_varying(biases, &rules->biases, &output, vocab_size) ||
        !biases_lend(biases, &settings))
        return error_memory(error);
    sampling_run(&output, sequence->logits, vocab_size, sequence->sampling_room);
    if (!ingle_sequence_feed(sequence, &output.token, 1, error))
        return false;
    sequence->answer_start = output.answer_start;
    if (token)
        *token = output.token;
    return true;
}

static uint64_t digest(const ingle_sequence *sequence, int32_t length) {
    uint64_t hash = 0;
    for (int32_t i = 0; i < length; i++)
        hash = hash_add(hash, (uint64_t)sequence->tokens[i]);
    return hash;
}

ingle_snapshot ingle_sequence_snapshot(const ingle_sequence *sequence) {
    return (ingle_snapshot){sequence->count, digest(sequence, sequence->count)};
}

bool ingle_sequence_rollback(ingle_sequence *sequence, ingle_snapshot snapshot,
                             ingle_error *error) {
    if (snapshot.length < 0 || snapshot.length > sequence->count ||
        snapshot.digest != digest(sequence, snapshot.length))
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "the sequence no longer begins with the snapshot's %d tokens",
                         snapshot.length);
    sequence->has_logits &= snapshot.length == sequence->count;
    sequence->count = snapshot.length;
    if (sequence->answer_start >= sequence->count)
        sequence->answer_start = NO_ANSWER;
    return true;
}

const int32_t *ingle_sequence_tokens(const ingle_sequence *sequence, size_t *count) {
    *count = (size_t)sequence->count;
    return sequence->tokens;
}

int32_t ingle_sequence_room(const ingle_sequence *sequence) {
    return sequence->owner->info.context - sequence->count;
}
