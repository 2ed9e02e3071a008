/* A model made of hashes. What it caches for a position is a hash of all the tokens up to there,
 * so a page that is stale, shared wrongly or written twice changes every later token. */
#pragma once

#include "base/hash.h"
#include "base/memory.h"
#include "program/step.h"

enum { FAKE_VOCABULARY = 1000 };

typedef struct fake_cache {
    int32_t page_size;
    uint64_t *slots;
} fake_cache;

static inline fake_cache fake_cache_new(const step_limits *limits) {
    return (fake_cache){limits->page_size, mem_array((size_t)limits->pages * limits->page_size, 8)};
}

static inline uint64_t *fake_slot(const fake_cache *cache, const int32_t *pages, int32_t position) {
    return &cache->slots[pages[position / cache->page_size] * cache->page_size +
                         position % cache->page_size];
}

/* Computes and stores rows, each from the one before. */
static inline void fake_store(const fake_cache *cache, step_sequence rows, const int32_t *tokens) {
    for (int32_t i = 0, at = rows.position; i < rows.row_count; i++, at++)
        *fake_slot(cache, rows.pages, at) =
            hash_add(at ? *fake_slot(cache, rows.pages, at - 1) : 0, (uint64_t)tokens[i]);
}

/* The state at a position, which like attention depends on every slot up to it. */
static inline uint64_t fake_attend(const fake_cache *cache, const int32_t *pages,
                                   int32_t position) {
    uint64_t sum = 0;
    for (int32_t at = 0; at <= position; at++)
        sum += *fake_slot(cache, pages, at);
    return sum;
}

/* The same with no cache: the state at the last of the tokens. */
static inline uint64_t fake_expected(const int32_t *tokens, int32_t count) {
    uint64_t hash = 0, sum = 0;
    for (int32_t i = 0; i < count; i++)
        sum += hash = hash_add(hash, (uint64_t)tokens[i]);
    return sum;
}

static inline int32_t fake_token(uint64_t state) {
    return (int32_t)(state % FAKE_VOCABULARY);
}

/* Prompts of one family are alike for their first `shared` tokens. */
static inline void fake_prompt(int32_t *tokens, int32_t count, int32_t family, int32_t shared,
                               uint64_t *random) {
    for (int32_t i = 0; i < count; i++)
        tokens[i] = fake_token(i < shared ? hash_add(hash_mix((uint64_t)family), (uint64_t)i)
                                          : random_next(random));
}
