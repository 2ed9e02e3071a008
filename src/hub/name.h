/* The ways in which people name a model on the hub:
 *
 *   OWNER/NAME[:TAG][@REVISION], or with the revision first
 *   the same after hf.co/ or huggingface.co/, with or without https://
 *   a link to one of its pages or files: .../tree/REVISION, .../blob/REVISION/FILE and so on
 */
#pragma once

#include "hub/repository.h"

#define HUB_SHORT_HOST "hf.co/"

typedef struct hub_name {
    char id[HUB_MAX_ID_BYTES + 1];
    char revision[HUB_MAX_NAME_BYTES + 1]; /* empty if none is given */
    char tag[HUB_MAX_NAME_BYTES + 1];      /* a quantization or a GGUF file; or empty */
    bool has_host;
} hub_name;

/* False if it has none of those forms. The id is left for repository_open to check. */
bool hub_name_read(const char *text, hub_name *name);

/* As repository_open. The hub ignores letter case, so the id is spelt as the cache has it. */
bool hub_name_open(const hub_name *name, const char *cache, hub_repository *repository);
