/* One sequence's tokens, and the pages that hold what the model has made of them. */
#pragma once

#include "cache/pool.h"

/* Set the first four fields and zero the rest. */
typedef struct page_chain {
    page_pool *pool;
    int32_t page_size;
    uint64_t scope;
    page_pool *slots; /* of recurrent states, or NULL */

    int32_t *tokens;
    int32_t count;
    int32_t computed; /* the pages hold this many of the tokens */
    int32_t *pages;   /* has room for all the tokens, so that only chain_append allocates */
    int32_t page_count;
    int32_t state; /* its slot, for as long as it has pages */
    size_t token_capacity, page_capacity;
} page_chain;

/* Appends all the tokens, or none if memory runs out. Takes no pages. */
bool chain_append(page_chain *chain, const int32_t *tokens, int32_t count);
/* Keeps the first `count` tokens. */
void chain_truncate(page_chain *chain, int32_t count);
void chain_free(page_chain *chain);

/* How many more pages the tokens need. */
int32_t chain_missing_pages(const page_chain *chain);
/* Takes them; the pool must have that many available. */
void chain_take_pages(page_chain *chain);

/* Advances over pages that the pool already has, but not past position `limit`. */
void chain_reuse(page_chain *chain, int32_t limit);
/* Whether `leader` has yet to compute the very page that `chain` needs next, within `limit`. */
bool chain_follows(const page_chain *chain, const page_chain *leader, int32_t limit);

/* Records that `count` more tokens were computed, and publishes the pages that they fill. */
void chain_advance(page_chain *chain, int32_t count);
/* Releases pages so that positions from `position` on can be computed again. A published page is
 * never written, so `computed` may fall further, to the start of that page. */
void chain_rewind(page_chain *chain, int32_t position);
