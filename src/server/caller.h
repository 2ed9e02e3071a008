/* Who asks, and what they may do. It is a copy, so a change to the keys leaves it as it is. */
#pragma once

#include "server/failure.h"
#include "server/keys.h"

typedef struct caller {
    char name[KEYS_MAX_NAME_BYTES + 1]; /* of the key; empty without one */
    uint64_t id;                        /* under which usage is kept; 0 without a key */
    /* Owns cached prefixes, stored responses and a share of each queue. Never shown. */
    uint64_t scope;
    bool is_in_database;
    /* By an admin key; or, on loopback without keys or a proxy, as it comes from no other origin.
     */
    bool is_admin;
    key_limits limits;
} caller;

struct model_manager;

/* `model` is a managed model's own name, and `lora` that of one of its adapters, or NULL. Leave to
 * use a model is none for its adapters, nor the other way round. */
bool caller_may_use(const caller *self, const struct model_manager *models, const char *model,
                    const char *lora);
/* The same, with the 403. A `model` of NULL stands for a name that means none: a key that is kept
 * to some models must not learn which others there are. */
bool caller_check_model(const caller *self, const struct model_manager *models, const char *model,
                        const char *lora, failure *problem);
