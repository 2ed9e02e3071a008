/* A model's name to its folder or file: in the cache that huggingface_hub keeps, or in another
 * tool's. */
#pragma once

#include "base/json.h"

typedef struct hub_options {
    bool text_only; /* configuration, tokenizer and template, but no weights */
    bool refresh;   /* ask the hub for the latest revision, and verify the files that are cached */
    bool wants_tokenizer;    /* so a tokenizer.json comes before a GGUF beside it */
    bool wants_adapter;      /* a LoRA adapter, and not a model */
    json_object **modelfile; /* may be NULL. Set for a model of Ollama's: see hub/ollama.h */
    ingle_progress_fn *progress;
    ingle_notice_fn *on_notice;
    void *user;
    /* May be NULL. Judges a model by its other files, or a GGUF by its header, before any weights
     * are fetched. */
    bool (*vet)(const void *context, const char *folder, ingle_error *error);
    const void *vet_context;
    /* May be NULL. Judges it by an object whose keys are the names of all its tensors, as soon as
     * the header of its only file of weights has arrived. */
    bool (*vet_tensors)(const json_object *names, ingle_error *error);
} hub_options;

/* For the hub's own files. The second reports that nothing of a file has arrived yet, so that the
 * caller may cancel. */
void hub_notify(const hub_options *options, const char *format, ...) PRINTF_LIKE(2);
bool hub_may_continue(const hub_options *options, const char *file, uint64_t size,
                      ingle_error *error);

/* Returns a folder or a GGUF file (free); with `text_only`, perhaps a GGUF's header. In order,
 * `name` is a path, a link's name, a model that is whole in the cache, one of Ollama's, one of LM
 * Studio's, or one to download (see hub/name.h). Only the last needs the network. */
char *hub_resolve(const char *name, const hub_options *options, ingle_error *error);

/* Visits each model in order of id. `supported` is left false, and a GGUF's `family` empty. */
bool hub_list(void (*visit)(void *user, const ingle_cached_model *model), void *user,
              ingle_error *error);

/* As ingle_link, for the model that has been found at a given path; and as ingle_remove. */
char *hub_link(const char *given, const char *model, const char *name, ingle_error *error);
bool hub_remove(const char *name, bool *was_link, ingle_error *error);
