/* Where the parts of a model lie, and loading those that deal in text. */
#pragma once

#include "api/model.h"

typedef struct model_sources {
    char *folder;           /* the checkpoint's, or its GGUF file; NULL for a shape */
    char *tokenizer_folder; /* NULL unless the options name another folder, GGUF file or hub id */
    char *tokenizer_file;   /* NULL unless they name a tokenizer.json */
    json_object *modelfile; /* NULL but for a model of Ollama's: see api/fetching.h */
} model_sources;

/* Fills zeroed sources, downloading what the cache lacks. Free them whether it succeeds or not. */
bool sources_find(const char *name, const ingle_model_options *options, bool text_only,
                  model_sources *sources, ingle_error *error);
void sources_free(model_sources *sources);

/* `options` have been checked. */
model_options sources_network_options(const ingle_model_options *options, bool config_only);

/* That of a folder or a GGUF file. Succeeds with *vocabulary NULL if it has none. */
bool sources_load_tokenizer(const char *path, tokenizer **vocabulary, ingle_error *error);

/* Succeeds with *format NULL if there is no template. */
bool sources_load_format(const model_sources *paths, const ingle_model_options *options,
                         chat_format **format, ingle_error *error);

/* Sets the model's format, rules and faults, and touches nothing else in it. */
bool sources_load_text(const model_sources *paths, const ingle_model_options *options,
                       ingle_model *self, ingle_error *error);
