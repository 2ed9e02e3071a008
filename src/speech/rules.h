/* Whisper's special tokens, and what its generation_config.json forbids. */
#pragma once

#include "speech/languages.h"
#include "tokenizer/tokenizer.h"

typedef struct speech_rules {
    int32_t vocab, context;
    int32_t start, end, previous, transcribe, translate;
    int32_t no_timestamps; /* the token before it means no speech, and those after it are times */
    int32_t latest_start;  /* the most steps of time before the first word */
    bool is_multilingual;
    int32_t language_tokens[LANGUAGE_COUNT]; /* -1 for one that the model lacks */
    int32_t language;                        /* that it was tuned for, or LANGUAGE_UNKNOWN */
    token_list suppressed, suppressed_first;
} speech_rules;

/* What the file lacks comes from config.json or the tokenizer. Free them even after a failure. */
bool speech_rules_read(speech_rules *self, const char *folder, const tokenizer *vocabulary,
                       int32_t vocab, int32_t context, ingle_error *error);
void speech_rules_free(speech_rules *self);

static inline int32_t speech_first_timestamp(const speech_rules *self) {
    return self->no_timestamps + 1;
}
