/* A model made of hashes. What it caches for a position is a hash of all the tokens up to there,
 * and of what its sliding window and its state gave, if it has those. So a page or a state that is
 * stale, shared wrongly or written twice changes every later token. */
#pragma once

#include "base/hash.h"
#include "base/memory.h"
#include "kv_cache/pools.h"

enum { FAKE_VOCABULARY = 1000 };

typedef struct fake_cache {
    step_limits limits;
    uint64_t *slots, *swa_slots, *states;
} fake_cache;

static inline fake_cache fake_cache_new(const step_limits *limits) {
    return (fake_cache){*limits, mem_array((size_t)limits->pages * limits->page_size, 8),
                        mem_array((size_t)limits->swa_pages * limits->page_size, 8),
                        mem_array((size_t)limits->state_slots, 8)};
}

static inline void fake_cache_free(fake_cache *cache) {
    free(cache->slots);
    free(cache->swa_slots);
    free(cache->states);
}

static inline int32_t fake_index(const fake_cache *cache, const int32_t *pages, int32_t position) {
    int32_t page_size = cache->limits.page_size;
    return pages[position / page_size] * page_size + position % page_size;
}

static inline uint64_t *fake_slot(const fake_cache *cache, const int32_t *pages, int32_t position) {
    return &cache->slots[fake_index(cache, pages, position)];
}

/* What the sliding window's slots lack of the ordinary ones, which they are copies of: 0 if all is
 * well. */
static inline uint64_t fake_swa_fault(const fake_cache *cache, const step_sequence *rows,
                                      int32_t position) {
    uint64_t fault = 0;
    for (int32_t at = MAX(0, position + 1 - cache->limits.sliding_window); at <= position; at++)
        fault |= cache->swa_slots[fake_index(cache, rows->swa_pages, at)] ^
                 *fake_slot(cache, rows->pages, at);
    return fault;
}

/* What a row adds to the hash: its token, unless it has images' features or positions. */
static inline uint64_t fake_input(int32_t token, int32_t position, step_row row) {
    uint64_t input = (uint64_t)token + (row.supplied ? hash_mix((uint64_t)row.supplied[0] + 1) : 0);
    int32_t places[] = {row.rotary[0], row.rotary[1], row.rotary[2], row.span_first, row.span_last};
    for (size_t i = 0; i < COUNT_OF(places); i++)
        input += places[i] == position ? 0 : hash_add(i, (uint64_t)places[i]);
    return input;
}

/* Computes and stores rows, each from the one before: from its state, if there are states. */
static inline void fake_store(const fake_cache *cache, const step *batch,
                              const step_sequence *rows) {
    uint64_t hash = rows->position == 0 ? 0
                    : cache->limits.state_slots
                        ? cache->states[rows->state]
                        : *fake_slot(cache, rows->pages, rows->position - 1);
    for (int32_t i = 0, at = rows->position; i < rows->row_count; i++, at++) {
        int32_t row = rows->first_row + i;
        step_row own = step_row_of(batch, rows, row);
        hash += own.span_last >= rows->position + rows->row_count; /* it would see stale slots */
        hash = hash_add(hash, fake_input(batch->tokens[row], at, own));
        *fake_slot(cache, rows->pages, at) = hash;
        if (cache->limits.swa_pages)
            cache->swa_slots[fake_index(cache, rows->swa_pages, at)] = hash;
        if (cache->limits.state_slots && batch->saves[row] >= 0)
            cache->states[batch->saves[row]] = hash;
    }
}

/* As on a device, all of a step's rows are written before any sliding window is read. */
static inline void fake_run(const fake_cache *cache, const step *batch) {
    const step_sequence *end = batch->sequences + batch->sequence_count;
    for (const step_sequence *rows = batch->sequences; rows < end; rows++)
        fake_store(cache, batch, rows);
    for (const step_sequence *rows = batch->sequences; cache->limits.swa_pages && rows < end;
         rows++)
        for (int32_t at = rows->position; at < rows->position + rows->row_count; at++)
            *fake_slot(cache, rows->pages, at) += fake_swa_fault(cache, rows, at);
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

static inline bool fake_all_returned(const kv_pools *pools) {
    return pools_have(pools, (kv_amount){pool_size(pools->pages),
                                         pools->swa_pages ? pool_size(pools->swa_pages) : 0,
                                         pools->states ? pool_size(pools->states) : 0});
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
