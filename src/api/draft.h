/* Loading a draft model, once it is known to speak the same tokens as the model that it serves. */
#pragma once

#include "backend/backend.h"
#include "models/model.h"
#include "tokenizer/tokenizer.h"

/* Zeroed, there is none. */
typedef struct draft_model {
    char *head; /* the path of a draft head, which is built into the model, in place of the rest */
    model_network *network;
    backend *device;
    step_limits limits;  /* the engine's, within its own context and with the pools that it uses */
    backend_needs needs; /* as last measured */
} draft_model;

/* Sets `head`, if options->draft_model is one. With `config_only`, downloads no weights. */
bool draft_find_head(draft_model *self, const ingle_model_options *options, bool config_only,
                     ingle_error *error);
/* Opens options->draft_model, but downloads no weights for one that is refused, and reads none.
 * `vocabulary`, which may be NULL, and `vocab_size` are the other model's. */
bool draft_open(draft_model *self, const ingle_model_options *options, const tokenizer *vocabulary,
                int32_t vocab_size, ingle_error *error);
/* The same with no check, for its sizes alone. */
bool draft_inspect(draft_model *self, const ingle_model_options *options, ingle_error *error);
void draft_close(draft_model *self);
