#include "server/eviction.h"

/* Idle models go first, then those that take no more requests anyway, then those that can come back
 * smaller, and otherwise the one that was asked for longest ago. */
static bool leaves_before(const company *together, const managed_model *one,
                          const managed_model *other) {
    if ((one->users == 0) != (other->users == 0))
        return one->users == 0;
    if (managed_model_is_usable(one) != managed_model_is_usable(other))
        return managed_model_is_usable(other);
    if (company_is_crowded_by(together, one) != company_is_crowded_by(together, other))
        return company_is_crowded_by(together, one);
    return one->last_use < other->last_use;
}

/* The bytes of the models that are not on their way out. */
static uint64_t staying_bytes(const model_manager *models) {
    uint64_t bytes = 0;
    EACH_MANAGED_MODEL(each, models) {
        bytes += each->must_leave || each->state == MODEL_UNLOADING ? 0 : each->bytes;
    }
    return bytes;
}

void eviction_choose(model_manager *models, const company *together, uint64_t bytes) {
    while (staying_bytes(models) > bytes) {
        managed_model *first = NULL;
        EACH_MANAGED_MODEL(each, models) {
            if (each->state == MODEL_LOADED && !each->must_leave &&
                (!first || leaves_before(together, each, first)))
                first = each;
        }
        if (!first)
            return;
        first->must_leave = true;
    }
    /* A small model need not go if a large one has to anyway. */
    EACH_MANAGED_MODEL(each, models) {
        if (managed_model_is_usable(each) && staying_bytes(models) + each->bytes <= bytes)
            each->must_leave = false;
    }
}
