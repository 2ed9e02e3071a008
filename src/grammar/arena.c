#include "grammar/arena.h"

#include "base/hash.h"
#include "base/memory.h"

#include <string.h>

enum { POLL_STEPS = 100000, LAST_RESERVE = 4000000 }; /* the latter in steps, and in bytes */

static bool fail_as_complex(grammar_arena *memory) {
    return grammar_arena_fail(memory, INGLE_ERROR_LIMIT, "too complex to enforce; simplify it");
}

bool grammar_arena_check(grammar_arena *memory) {
    int64_t allowance = GRAMMAR_ARENA_ALLOWANCE - memory->reserve.steps;
    if (memory->spent > allowance)
        return fail_as_complex(memory);
    if (memory->cancels && grammar_arena_is_sound(memory) && memory->cancels(memory->user))
        return grammar_arena_fail(memory, INGLE_ERROR_CANCELLED, "cancelled");
    memory->checked_until = MIN(memory->spent + POLL_STEPS, allowance);
    return grammar_arena_is_sound(memory);
}

grammar_arena_reserve grammar_arena_begin_trial(grammar_arena *memory) {
    grammar_arena_reserve earlier = memory->reserve;
    int64_t bytes = (int64_t)memory->blocks.total_bytes;
    memory->reserve = (grammar_arena_reserve){
        (GRAMMAR_ARENA_ALLOWANCE - memory->spent + MAX(earlier.steps, LAST_RESERVE)) / 2,
        (GRAMMAR_ARENA_MAX_BYTES - bytes + MAX(earlier.bytes, LAST_RESERVE)) / 2};
    memory->checked_until =
        MIN(memory->checked_until, GRAMMAR_ARENA_ALLOWANCE - memory->reserve.steps);
    return earlier;
}

void grammar_arena_end_trial(grammar_arena *memory, grammar_arena_reserve earlier) {
    memory->spent = MIN(memory->spent, GRAMMAR_ARENA_ALLOWANCE - memory->reserve.steps);
    memory->reserve = earlier;
}

bool grammar_arena_forgive(grammar_arena *memory) {
    ingle_status status = memory->fault.status;
    if (status == INGLE_OK || status == INGLE_ERROR_MEMORY || status == INGLE_ERROR_CANCELLED)
        return false;
    memory->fault.status = INGLE_OK;
    return true;
}

void *grammar_arena_array(grammar_arena *memory, size_t count, size_t item_bytes) {
    int64_t room =
        GRAMMAR_ARENA_MAX_BYTES - memory->reserve.bytes - (int64_t)memory->blocks.total_bytes;
    if (room < 0 || count > (size_t)room / item_bytes) {
        fail_as_complex(memory);
        return NULL;
    }
    void *items = arena_array(&memory->blocks, MAX(count, 1), item_bytes);
    if (!items)
        (void)grammar_arena_fail(memory, INGLE_ERROR_MEMORY, "out of memory");
    return items;
}

void *grammar_arena_copy(grammar_arena *memory, const void *items, size_t count,
                         size_t item_bytes) {
    void *copy = grammar_arena_array(memory, count, item_bytes);
    return copy && count ? memcpy(copy, items, count * item_bytes) : copy;
}

bool grammar_arena_grow(grammar_arena *memory, void *array_address, size_t *capacity, size_t needed,
                        size_t item_bytes) {
    return mem_grow(array_address, capacity, needed, item_bytes) ||
           grammar_arena_fail(memory, INGLE_ERROR_MEMORY, "out of memory");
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

static bool widen(grammar_arena *memory, numbering *table) {
    size_t count = MAX(64, 4 * table->slot_count);
    int32_t *slots = mem_array(count, sizeof *slots);
    if (!slots)
        return grammar_arena_fail(memory, INGLE_ERROR_MEMORY, "out of memory");
    free(table->slots);
    table->slots = slots;
    table->slot_count = count;
    for (size_t i = 0; i < table->keys.count; i++)
        *find_slot(table, &table->keys.items[i]) = (int32_t)i + 1;
    return true;
}

int32_t numbering_add(grammar_arena *memory, numbering *table, const void *bytes, size_t size) {
    if (!grammar_arena_spend(memory, 4 + (int64_t)size / 8) ||
        (2 * table->keys.count >= table->slot_count && !widen(memory, table)))
        return -1;
    numbered_key key = {bytes, size, hash_bytes(bytes, size)};
    int32_t *slot = find_slot(table, &key);
    if (!*slot && (key.bytes = grammar_arena_copy(memory, bytes, size, 1)) &&
        LIST_ADD(memory, table->keys, key))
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
