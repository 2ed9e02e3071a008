#include "tokenizer/vocabulary.h"

#include "base/hash.h"
#include "base/memory.h"
#include "base/system.h"

enum { SLOT_ID_MASK = 2 * VOCABULARY_MAX_IDS - 1 };

static uint64_t hash_spelling(uint64_t hash, slice spelling) {
    uint64_t word;
    for (; spelling.size >= sizeof word; spelling.data += sizeof word) {
        memcpy(&word, spelling.data, sizeof word);
        hash = hash_mix(hash ^ word);
        spelling.size -= sizeof word;
    }
    word = spelling.size;
    for (size_t i = 0; i < spelling.size; i++)
        word = word << 8 | (uint8_t)spelling.data[i];
    return hash_mix(hash ^ word);
}

static uint32_t tag_of(uint64_t hash) {
    return (uint32_t)(hash >> 32) & ~(uint32_t)SLOT_ID_MASK;
}

static int32_t id_in(uint32_t slot) {
    return (int32_t)(slot & SLOT_ID_MASK) - 1;
}

/* The slot that has the spelling, or else the empty one where it belongs. */
static uint32_t *find_slot(const token_table *tokens, slice spelling, uint64_t hash) {
    for (size_t at = (size_t)hash;; at++) {
        uint32_t *slot = &tokens->slots[at & tokens->slot_mask];
        if (!*slot)
            return slot;
        if ((*slot ^ tag_of(hash)) > SLOT_ID_MASK)
            continue;
        slice held = vocabulary_spelling(tokens, id_in(*slot));
        if (held.size == spelling.size && slice_starts_with(held, spelling))
            return slot;
    }
}

int32_t vocabulary_find(const token_table *tokens, slice spelling) {
    return id_in(*find_slot(tokens, spelling, hash_spelling(tokens->seed, spelling)));
}

void vocabulary_find_batch(const token_table *tokens, const slice *spellings, int count,
                           int32_t *ids) {
    uint64_t hashes[VOCABULARY_BATCH];
    for (int i = 0; i < count; i++) {
        hashes[i] = hash_spelling(tokens->seed, spellings[i]);
        __builtin_prefetch(&tokens->slots[hashes[i] & tokens->slot_mask]);
    }
    for (int i = 0; i < count; i++) /* a guess, which is mostly right */
        if ((ids[i] = id_in(tokens->slots[hashes[i] & tokens->slot_mask])) >= 0)
            __builtin_prefetch(&tokens->entries[ids[i]]);
    for (int i = 0; i < count; i++)
        if (ids[i] >= 0)
            __builtin_prefetch(vocabulary_spelling(tokens, ids[i]).data);
    for (int i = 0; i < count; i++)
        ids[i] = id_in(*find_slot(tokens, spellings[i], hashes[i]));
}

bool vocabulary_index(token_table *tokens, ingle_error *error) {
    size_t slot_count = 2;
    while (slot_count < 2 * tokens->indexed_count)
        slot_count *= 2;
    tokens->slots = mem_array(slot_count, sizeof *tokens->slots);
    if (!tokens->slots)
        return error_memory(error);
    tokens->slot_mask = slot_count - 1;
    tokens->seed = system_random();
    for (int32_t id = 0; (size_t)id < tokens->count; id++) {
        if (!tokens->entries[id].exists)
            continue;
        slice spelling = vocabulary_spelling(tokens, id);
        uint64_t hash = hash_spelling(tokens->seed, spelling);
        uint32_t *slot = find_slot(tokens, spelling, hash);
        if (*slot)
            return error_set(error, INGLE_ERROR_FORMAT, "the token \"%.*s\" is listed twice",
                             (int)spelling.size, spelling.data);
        *slot = tag_of(hash) | (uint32_t)(id + 1);
    }
    return true;
}

bool vocabulary_set(token_table *tokens, int32_t id, slice spelling, ingle_error *error) {
    if (id >= VOCABULARY_MAX_IDS)
        return error_set(error, INGLE_ERROR_LIMIT, "an id is past the limit of %d",
                         VOCABULARY_MAX_IDS - 1);
    if (spelling.size > VOCABULARY_MAX_SPELLING_BYTES)
        return error_set(error, INGLE_ERROR_LIMIT, "token %d is longer than the limit of %d bytes",
                         id, VOCABULARY_MAX_SPELLING_BYTES);
    size_t offset = tokens->spellings.size;
    buffer_add(&tokens->spellings, spelling.data, spelling.size);
    if (tokens->spellings.failed || tokens->spellings.size > UINT32_MAX ||
        !MEM_GROW(tokens->entries, tokens->capacity, (size_t)id + 1))
        return error_memory(error);
    while (tokens->count <= (size_t)id)
        tokens->entries[tokens->count++] = (token_entry){0};
    tokens->entries[id].offset = (uint32_t)offset;
    tokens->entries[id].size = (uint16_t)spelling.size;
    tokens->entries[id].exists = true;
    return true;
}

bool vocabulary_read(token_table *tokens, scanner *scan) {
    buffer spare = {0};
    slice spelling;
    int32_t id;
    bool ok = scan_open(scan, '{');
    while (ok && scan_key(scan, &spare, &spelling) && scan_whole_number(scan, &id)) {
        ok = vocabulary_has(tokens, id)
                 ? error_set(scan->error, INGLE_ERROR_FORMAT, "two tokens have the id %d", id)
                 : vocabulary_set(tokens, id, spelling, scan->error);
        tokens->indexed_count++;
    }
    buffer_free(&spare);
    return ok && !scan->failed && vocabulary_index(tokens, scan->error);
}

size_t vocabulary_longest(const token_table *tokens) {
    size_t longest = 0;
    for (size_t id = 0; id < tokens->count; id++)
        longest = MAX(longest, tokens->entries[id].size);
    return longest;
}

void vocabulary_free(token_table *tokens) {
    free(tokens->entries);
    free(tokens->slots);
    buffer_free(&tokens->spellings);
}

bool token_list_add(token_list *list, int32_t id, ingle_error *error) {
    if (list->count == list->capacity && !MEM_GROW(list->ids, list->capacity, list->count + 1))
        return error_memory(error);
    list->ids[list->count++] = id;
    return true;
}

void token_list_reverse(token_list *list, size_t first) {
    for (size_t end = list->count; first + 1 < end; first++, end--) {
        int32_t id = list->ids[first];
        list->ids[first] = list->ids[end - 1];
        list->ids[end - 1] = id;
    }
}

bool token_list_add_all(token_list *list, const token_list *more, ingle_error *error) {
    bool ok = true;
    for (size_t i = 0; ok && i < more->count; i++)
        ok = token_list_add(list, more->ids[i], error);
    return ok;
}
