/* One sequence's tokens, and the pages and states that hold what the model has made of them.
 *
 * With window or recurrent layers, a prefix's pages are not enough to go on from it. A sequence
 * can resume only at the end of a page for which the window or a snapshot is cached too. */
#pragma once

#include "kv_cache/pools.h"
#include "kv_cache/states.h"
#include "kv_cache/swa.h"

typedef struct page_chain {
    const cache_pools *pools;
    uint64_t scope;

    int32_t *tokens;
    int32_t count;
    int32_t computed; /* the pages hold this many of the tokens */
    int32_t *pages;   /* has room for all the tokens, so that only chain_append allocates */
    int32_t page_count;
    size_t token_capacity, page_capacity;

    /* For models with window or recurrent layers alone. */
    page_window window;
    uint64_t *names;  /* [page]: the pool_name of each that is published */
    bool *marks;      /* [page]: someone is likely to resume at its end */
    int32_t junction; /* so many pages were cached, if it could not resume there: a mark too */
    size_t name_capacity, mark_capacity;
    chain_states states;
} page_chain;

page_chain chain_start(const cache_pools *pools, uint64_t scope);
/* Appends all the tokens, or none if memory runs out. Takes no pages. */
bool chain_append(page_chain *chain, const int32_t *tokens, int32_t count);
/* Keeps the first `count` tokens. */
void chain_truncate(page_chain *chain, int32_t count);
void chain_free(page_chain *chain);
/* Says that others are likely to begin with the tokens before `position`. */
void chain_mark(page_chain *chain, int32_t position);
/* Like chain_append, for the further tokens of a text that begins with its own, and their marks. */
bool chain_catch_up(page_chain *chain, const page_chain *text);

/* Advances over what the cache already has, but not past position `limit`. */
void chain_reuse(page_chain *chain, int32_t limit);
/* Whether `leader` has yet to compute pages that `chain` needs next, within `limit`. If so, marks
 * the place in the leader where the two part. */
bool chain_follow(const page_chain *chain, page_chain *leader, int32_t limit);

/* What more it needs in order to run: pages for all its tokens, a window and a state. */
cache_amount chain_missing(const page_chain *chain);
/* Takes that; the pools must have it available. */
void chain_take_missing(page_chain *chain);
/* The window pages beyond that which chunks of this many rows would use, if it ran alone. */
int32_t chain_chunk_pages(const page_chain *chain, int32_t rows);

/* A step is planned with these, in this order. There is always room for a page's worth of rows. */
int32_t chain_most_rows(const page_chain *chain);
void chain_cover_rows(page_chain *chain, int32_t rows);
void chain_plan_saves(page_chain *chain, int32_t rows);
/* Appends a token whose row may be dropped again, unless there is no room to spare for it. */
bool chain_add_draft(page_chain *chain, int32_t token);
/* Also fills in its rows of `saves`, if the model has states. */
step_sequence chain_describe(const page_chain *chain, int32_t first_row, int32_t rows,
                             int32_t *saves);

/* Records that `count` more tokens were computed, and publishes the pages that they fill. */
void chain_advance(page_chain *chain, int32_t count);
/* Releases pages so that positions from `position` on can be computed again. `computed` may fall
 * further: to the start of a published page, which is never written, or to where it can resume. */
void chain_rewind(page_chain *chain, int32_t position);
