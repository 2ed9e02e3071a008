/* How much of the room a model gets. Its KV cache is fixed once it is loaded, so it leaves space
 * for its company: the models that are in use, or are likely to be, and whose weights fit too. */
#pragma once

#include "server/model_manager.h"

enum { COMPANY_MAX_MODELS = 16 };

typedef struct company {
    const managed_model *members[COMPANY_MAX_MODELS]; /* the model itself first */
    size_t count;
    uint64_t room_bytes, least_bytes;
} company;

/* `model` is in the catalog. */
company company_of(const model_manager *models, const managed_model *model);
/* What the model gets if it is loaded now. */
uint64_t company_grant(const company *self);
/* Whether another member has more than its share, and would do with less if it were loaded anew. */
bool company_is_crowded_by(const company *self, const managed_model *other);
