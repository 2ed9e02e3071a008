/* The memory, the allowance of work and the first fault of one grammar. After a fault, functions
 * give empty results, so a caller checks once, at the end. */
#pragma once

#include "base/arena.h"
#include "base/error.h"

enum {
    GRAMMAR_ARENA_ALLOWANCE =
        100000000, /* steps of some nanoseconds: to prepare, and for each mask */
    GRAMMAR_ARENA_MAX_BYTES = 128 << 20,
};

typedef struct grammar_arena_reserve {
    int64_t steps, bytes;
} grammar_arena_reserve;

/* Starts zeroed. */
typedef struct grammar_arena {
    arena blocks;
    int64_t spent, checked_until;
    grammar_arena_reserve reserve; /* kept back from a trial */
    ingle_cancel_fn *cancels;      /* or NULL */
    void *user;
    ingle_error fault;
} grammar_arena;

static inline bool grammar_arena_is_sound(const grammar_arena *memory) {
    return memory->fault.status == INGLE_OK;
}

/* Keeps the first fault, and is false. */
#define grammar_arena_fail(memory, ...) \
    error_set(grammar_arena_is_sound(memory) ? &(memory)->fault : NULL, __VA_ARGS__)

bool grammar_arena_check(grammar_arena *memory);
/* False once the allowance is spent, or after any other fault. */
static inline bool grammar_arena_spend(grammar_arena *memory, int64_t steps) {
    memory->spent += steps;
    return memory->spent <= memory->checked_until ? grammar_arena_is_sound(memory)
                                                  : grammar_arena_check(memory);
}
/* Begins work that may fail, and gives it half of what is left. Pass the result to the end. */
grammar_arena_reserve grammar_arena_begin_trial(grammar_arena *memory);
void grammar_arena_end_trial(grammar_arena *memory, grammar_arena_reserve earlier);
/* Forgets the fault if that lies in the input, and returns whether it did. */
bool grammar_arena_forgive(grammar_arena *memory);

/* Zeroed, and freed with the arena. */
void *grammar_arena_array(grammar_arena *memory, size_t count, size_t item_bytes);
void *grammar_arena_copy(grammar_arena *memory, const void *items, size_t count, size_t item_bytes);

/* A growing array, to be released with free(items). */
#define LIST_OF(type)           \
    struct {                    \
        type *items;            \
        size_t count, capacity; \
    }
bool grammar_arena_grow(grammar_arena *memory, void *array_address, size_t *capacity, size_t needed,
                        size_t item_bytes);
/* The item must not read the list. False if there is no memory. */
#define LIST_ADD(memory, list, ...)                                                 \
    (((list).count < (list).capacity ||                                             \
      grammar_arena_grow(memory, &(list).items, &(list).capacity, (list).count + 1, \
                         sizeof *(list).items)) &&                                  \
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
int32_t numbering_add(grammar_arena *memory, numbering *table, const void *bytes, size_t size);
size_t numbering_bytes(const numbering *table);
void numbering_free(numbering *table);
