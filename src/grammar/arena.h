/* The memory, the allowance of work and the first fault of one grammar. After a fault, functions
 * give empty results, so a caller checks once, at the end. */
#pragma once

#include "base/arena.h"
#include "base/error.h"

enum {
    WORKSHOP_ALLOWANCE = 100000000, /* steps of some nanoseconds: to prepare, and for each mask */
    WORKSHOP_MAX_BYTES = 128 << 20,
};

typedef struct workshop_reserve {
    int64_t steps, bytes;
} workshop_reserve;

/* Starts zeroed. */
typedef struct workshop {
    arena memory;
    int64_t spent, checked_until;
    workshop_reserve reserve; /* kept back from a trial */
    ingle_cancel_fn *cancels; /* or NULL */
    void *user;
    ingle_error fault;
} workshop;

static inline bool workshop_is_sound(const workshop *shop) {
    return shop->fault.status == INGLE_OK;
}

/* Keeps the first fault, and is false. */
#define workshop_fail(shop, ...) \
    error_set(workshop_is_sound(shop) ? &(shop)->fault : NULL, __VA_ARGS__)

bool workshop_check(workshop *shop);
/* False once the allowance is spent, or after any other fault. */
static inline bool workshop_spend(workshop *shop, int64_t steps) {
    shop->spent += steps;
    return shop->spent <= shop->checked_until ? workshop_is_sound(shop) : workshop_check(shop);
}
/* Begins work that may fail, and gives it half of what is left. Pass the result to the end. */
workshop_reserve workshop_begin_trial(workshop *shop);
void workshop_end_trial(workshop *shop, workshop_reserve earlier);
/* Forgets the fault if that lies in the input, and returns whether it did. */
bool workshop_forgive(workshop *shop);

/* Zeroed, and freed with the workshop's memory. */
void *workshop_array(workshop *shop, size_t count, size_t item_bytes);
void *workshop_copy(workshop *shop, const void *items, size_t count, size_t item_bytes);

/* A growing array, to be released with free(items). */
#define LIST_OF(type)           \
    struct {                    \
        type *items;            \
        size_t count, capacity; \
    }
bool workshop_grow(workshop *shop, void *array_address, size_t *capacity, size_t needed,
                   size_t item_bytes);
/* The item must not read the list. False if there is no memory. */
#define LIST_ADD(shop, list, ...)                                                                 \
    (((list).count < (list).capacity || workshop_grow(shop, &(list).items, &(list).capacity,      \
                                                      (list).count + 1, sizeof *(list).items)) && \
     ((list).items[(list).count++] = (__VA_ARGS__), true))

typedef struct numbered_key {
    const void *bytes; /* aligned for any type */
    size_t size;
    uint64_t hash;
    int32_t value; /* the owner's; 0 at first */
} numbered_key;

/* Numbers strings of bytes from 0, in order of arrival. Starts zeroed. */
typedef struct numbering {
    LIST_OF(numbered_key) keys;
    int32_t *slots; /* a number plus one */
    size_t slot_count;
} numbering;

/* The number of a key, which is copied if it is new; or -1 on a fault. */
int32_t numbering_add(workshop *shop, numbering *table, const void *bytes, size_t size);
size_t numbering_bytes(const numbering *table);
void numbering_free(numbering *table);
