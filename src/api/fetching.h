/* From a model's name to its folder, without downloading weights that would then be refused. */
#pragma once

#include "ingle.h"

/* What the files are for, which decides what the others must show before weights are fetched. */
typedef enum fetch_purpose {
    FETCH_TEXT,           /* no weights are fetched */
    FETCH_WEIGHTS,        /* the family and its settings are supported */
    FETCH_WITH_TOKENIZER, /* so is the tokenizer */
    FETCH_UPDATE,         /* the same, of the latest revision; what is cached is verified */
    FETCH_TO_RUN,         /* the tokenizer is supported, and the model fits the device */
} fetch_purpose;

/* Returns the folder (free). */
char *fetching_resolve(const char *name, const ingle_model_options *options, fetch_purpose purpose,
                       ingle_error *error);
