/* From a model's name to its path, without downloading weights that would then be refused. */
#pragma once

#include "base/json.h"

/* What the files are for, which decides what the others must show before weights are fetched. */
typedef enum fetch_purpose {
    FETCH_TEXT,           /* no weights are fetched */
    FETCH_WEIGHTS,        /* the family and its settings are supported */
    FETCH_WITH_TOKENIZER, /* so is the tokenizer */
    FETCH_UPDATE,         /* the same, of the latest revision; what is cached is verified */
    FETCH_TO_RUN,         /* the tokenizer is supported, and the model fits the device */
    FETCH_TOKENIZER,      /* as FETCH_TEXT, but a tokenizer.json comes before a GGUF beside it */
    FETCH_ADAPTER,        /* a LoRA adapter's files, which are not judged */
} fetch_purpose;

/* Returns a folder or a GGUF file (free). Without weights, that may be only a GGUF's header. */
char *fetching_resolve(const char *name, const ingle_model_options *options, fetch_purpose purpose,
                       ingle_error *error);
/* Also sets *modelfile (json_object_put), which is NULL but for a model of Ollama's. It has those
 * that the model does of "template", "system", "renderer", "params" and "messages". */
char *fetching_resolve_model(const char *name, const ingle_model_options *options,
                             fetch_purpose purpose, json_object **modelfile, ingle_error *error);
