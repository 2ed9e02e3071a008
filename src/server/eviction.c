#include "server/eviction.h"

/* Idle models go first, then those that take no more requests anyway, and otherwise the one that
 * was asked for longest ago. */
static bool leaves_before(const shelf_model *one, const shelf_model *other) {
    if ((one->users == 0) != (other->users == 0))
        return one->users == 0;
    if (shelf_is_usable(one) != shelf_is_usable(other))
        return shelf_is_usable(other);
    return one->last_use < other->last_use;
}

/* The bytes of the models that are not on their way out. */
static uint64_t staying_bytes(const shelf *models) {
    uint64_t bytes = 0;
    SHELF_EACH(each, models) {
        bytes += each->must_leave || each->state == SHELF_UNLOADING ? 0 : each->bytes;
    }
    return bytes;
}

void eviction_choose(shelf *models, uint64_t bytes) {
    while (staying_bytes(models) > bytes) {
        shelf_model *first = NULL;
        SHELF_EACH(each, models) {
            if (each->state == SHELF_LOADED && !each->must_leave &&
                (!first || leaves_before(each, first)))
                first = each;
        }
        if (!first)
            return;
        first->must_leave = true;
    }
    /* A small model need not go if a large one has to anyway. */
    SHELF_EACH(each, models) {
        if (shelf_is_usable(each) && staying_bytes(models) + each->bytes <= bytes)
            each->must_leave = false;
    }
}
