/* The flags that say how an answer's tokens are chosen and where it ends. */
#pragma once

#include "cli/flags.h"

enum { SAMPLING_MAX_BIASES = 1024 };

/* Zeroed, it leaves everything to the model. */
typedef struct sampling_settings {
    optional_number max_tokens, temperature, top_k, top_p, min_p;
    optional_number repetition_penalty, presence_penalty, frequency_penalty;
    struct sampling_seed {
        bool given;
        uint64_t value;
    } seed;
    struct sampling_stops {
        const char *items[INGLE_MAX_STOPS];
        size_t count;
    } stops;
    struct sampling_biases {
        ingle_token_value items[SAMPLING_MAX_BIASES];
        size_t count;
    } biases;
} sampling_settings;

extern const flag sampling_flags[];

/* The model's defaults under the flags that were given. The result points into `settings`. */
ingle_request_options sampling_options(const sampling_settings *settings, const ingle_model *model);

/* For a chat's /set. The first also knows Ollama's names, and fails with NULL. */
const flag *sampling_find(const char *name, ingle_error *error);
/* NULL gives the setting back to the model. A failure changes nothing. */
bool sampling_set(sampling_settings *settings, const flag *setting, const char *value,
                  ingle_error *error);
/* Prints the value in force. */
void sampling_show(const sampling_settings *settings, const flag *setting,
                   const ingle_model *model);
