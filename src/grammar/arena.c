#include "grammar/arena.h"

#include "base/hash.h"
#include "base/memory.h"

#include <string.h>

enum { POLL_STEPS = 100000, LAST_RESERVE = 4000000 }; /* the latter in steps, and in bytes */

static bool fail_as_complex(workshop *shop) {
    return workshop_fail(shop, INGLE_ERROR_LIMIT, "too complex to enforce; simplify it");
}

bool workshop_check(workshop *shop) {
    int64_t allowance = WORKSHOP_ALLOWANCE - shop->reserve.steps;
    if (shop->spent > allowance)
        return fail_as_complex(shop);
    if (shop->cancels && workshop_is_sound(shop) && shop->cancels(shop->user))
        return workshop_fail(shop, INGLE_ERROR_CANCELLED, "cancelled");
    shop->checked_until = MIN(shop->spent + POLL_STEPS, allowance);
    return workshop_is_sound(shop);
}

workshop_reserve workshop_begin_trial(workshop *shop) {
    workshop_reserve earlier = shop->reserve;
    int64_t bytes = (int64_t)shop->memory.total_bytes;
    shop->reserve = (workshop_reserve){
        (WORKSHOP_ALLOWANCE - shop->spent + MAX(earlier.steps, LAST_RESERVE)) / 2,
        (WORKSHOP_MAX_BYTES - bytes + MAX(earlier.bytes, LAST_RESERVE)) / 2};
    shop->checked_until = MIN(shop->checked_until, WORKSHOP_ALLOWANCE - shop->reserve.steps);
    return earlier;
}

void workshop_end_trial(workshop *shop, workshop_reserve earlier) {
    shop->spent = MIN(shop->spent, WORKSHOP_ALLOWANCE - shop->reserve.steps);
    shop->reserve = earlier;
}

bool workshop_forgive(workshop *shop) {
    ingle_status status = shop->fault.status;
    if (status == INGLE_OK || status == INGLE_ERROR_MEMORY || status == INGLE_ERROR_CANCELLED)
        return false;
    shop->fault.status = INGLE_OK;
    return true;
}

void *workshop_array(workshop *shop, size_t count, size_t item_bytes) {
    int64_t room = WORKSHOP_MAX_BYTES - shop->reserve.bytes - (int64_t)shop->memory.total_bytes;
    if (room < 0 || count > (size_t)room / item_bytes) {
        fail_as_complex(shop);
        return NULL;
    }
    void *items = arena_array(&shop->memory, MAX(count, 1), item_bytes);
    if (!items)
        (void)workshop_fail(shop, INGLE_ERROR_MEMORY, "out of memory");
    return items;
}

void *workshop_copy(workshop *shop, const void *items, size_t count, size_t item_bytes) {
    void *copy = workshop_array(shop, count, item_bytes);
    return copy && count ? memcpy(copy, items, count * item_bytes) : copy;
}

bool workshop_grow(workshop *shop, void *array_address, size_t *capacity, size_t needed,
                   size_t item_bytes) {
    return mem_grow(array_address, capacity, needed, item_bytes) ||
           workshop_fail(shop, INGLE_ERROR_MEMORY, "out of memory");
}

/* ---- Numbering ------------------------------------------------------------------------------- */

static uint64_t hash_bytes(const char *bytes, size_t size) {
    uint64_t hash = size;
    for (size_t at = 0; at < size; at += sizeof hash) {
        uint64_t word = 0;
        memcpy(&word, bytes + at, MIN(sizeof word, size - at));
        hash = hash_add(hash, word);
    }
    return hash;
}

static int32_t *find_slot(const numbering *table, const numbered_key *wanted) {
    for (size_t at = wanted->hash;; at++) {
        int32_t *slot = &table->slots[at & (table->slot_count - 1)];
        if (!*slot)
            return slot;
        const numbered_key *key = &table->keys.items[*slot - 1];
        if (key->hash == wanted->hash && key->size == wanted->size &&
            (!key->size || memcmp(key->bytes, wanted->bytes, key->size) == 0))
            return slot;
    }
}

static bool widen(workshop *shop, numbering *table) {
    size_t count = MAX(64, 4 * table->slot_count);
    int32_t *slots = mem_array(count, sizeof *slots);
    if (!slots)
        return workshop_fail(shop, INGLE_ERROR_MEMORY, "out of memory");
    free(table->slots);
    table->slots = slots;
    table->slot_count = count;
    for (size_t i = 0; i < table->keys.count; i++)
        *find_slot(table, &table->keys.items[i]) = (int32_t)i + 1;
    return true;
}

int32_t numbering_add(workshop *shop, numbering *table, const void *bytes, size_t size) {
    if (!workshop_spend(shop, 4 + (int64_t)size / 8) ||
        (2 * table->keys.count >= table->slot_count && !widen(shop, table)))
        return -1;
    numbered_key key = {bytes, size, hash_bytes(bytes, size)};
    int32_t *slot = find_slot(table, &key);
    if (!*slot && (key.bytes = workshop_copy(shop, bytes, size, 1)) &&
        LIST_ADD(shop, table->keys, key))
        *slot = (int32_t)table->keys.count;
    return *slot - 1;
}

size_t numbering_bytes(const numbering *table) {
    return table->keys.capacity * sizeof(numbered_key) + table->slot_count * sizeof(int32_t);
}

void numbering_free(numbering *table) {
    free(table->keys.items);
    free(table->slots);
}
