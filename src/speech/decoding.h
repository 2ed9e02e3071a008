/* The tokens of one window: its prompt, and the choice of each next one. */
#pragma once

#include "speech/rules.h"

typedef struct decoding {
    /* Set by the caller, and kept from window to window. */
    const speech_rules *rules;
    const int32_t *earlier; /* the user's prompt: at most decoding_most_earlier tokens */
    int32_t earlier_count;
    int32_t language; /* if it is LANGUAGE_UNKNOWN, the first window tells */
    bool translates, has_timestamps;
    float temperature;
    uint64_t random;
    int32_t *tokens; /* [rules->context] */

    /* The model is to read tokens[fed] to tokens[until - 1], and give the logits of the last. */
    int32_t fed, until;
    int32_t count, prompt_count; /* `count` leaves out the end token */
    bool is_done;
    double logprob_sum;
    float no_speech_probability;
} decoding;

static inline int32_t decoding_most_earlier(const speech_rules *rules) {
    return rules->context / 2 - 1;
}

void decoding_begin(decoding *self);
/* Overwrites the logits. Fails if they are not finite. */
bool decoding_take(decoding *self, float *logits, ingle_error *error);
