/* Where the parts of a model lie, and loading those that deal in text. */
#pragma once

#include "api/model.h"

typedef struct model_sources {
    char *folder;           /* the checkpoint's; NULL for a shape */
    char *tokenizer_folder; /* NULL unless the options name another folder or hub id */
    char *tokenizer_file;   /* NULL for a shape with no tokenizer; need not exist otherwise */
} model_sources;

/* Fills zeroed sources, downloading what the cache lacks. Free them whether it succeeds or not. */
bool sources_find(const char *name, const ingle_model_options *options, bool text_only,
                  model_sources *sources, ingle_error *error);
void sources_free(model_sources *sources);

/* `options` have been checked. */
model_options sources_network_options(const ingle_model_options *options, bool config_only);

/* Succeeds with *format NULL if there is no template. */
bool sources_load_format(const model_sources *sources, const ingle_model_options *options,
                         chat_format **format, ingle_error *error);

/* Sets the model's format, rules and faults, and touches nothing else in it. */
bool sources_load_text(const model_sources *sources, const ingle_model_options *options,
                       ingle_model *self, ingle_error *error);
