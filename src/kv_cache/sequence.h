/* One sequence's tokens, and its part of the KV cache: its page table (vLLM's block table) for
 * paged attention, and any recurrent states.
 *
 * With sliding-window or recurrent layers, a prefix's pages are not enough to go on from it. A
 * sequence can resume only at the end of a page for which the sliding window or a snapshot is
 * cached too. */
#pragma once

#include "kv_cache/pools.h"
#include "kv_cache/spans.h"
#include "kv_cache/states.h"
#include "kv_cache/swa.h"

typedef struct kv_sequence {
    const kv_pools *pools;
    kv_scope scope;

    int32_t *tokens;
    int32_t count;
    int32_t computed;    /* the pages hold this many of the tokens */
    int32_t *page_table; /* has room for all the tokens: only appending allocates */
    int32_t page_count;
    size_t token_capacity, page_capacity;
    kv_spans spans; /* the owner's to set, before any token is computed */

    /* For models with sliding-window or recurrent layers alone. */
    swa_table swa;
    uint64_t *names;  /* [page]: the pool_name of each that is published */
    bool *marks;      /* [page]: someone is likely to resume at its end */
    int32_t junction; /* so many pages were cached, if it could not resume there: a mark too */
    size_t name_capacity, mark_capacity;
    sequence_states states;
} kv_sequence;

kv_sequence kv_sequence_start(const kv_pools *pools, kv_scope scope);
/* Appends all the tokens, or none if memory runs out. Takes no pages. */
bool kv_sequence_append(kv_sequence *sequence, const int32_t *tokens, int32_t count);
/* Keeps the first `count` tokens. */
void kv_sequence_truncate(kv_sequence *sequence, int32_t count);
void kv_sequence_free(kv_sequence *sequence);
/* Says that others are likely to begin with the tokens before `position`. */
void kv_sequence_mark(kv_sequence *sequence, int32_t position);
/* Like kv_sequence_append, for the further tokens of a text that begins with its own, and their
 * marks. */
bool kv_sequence_catch_up(kv_sequence *sequence, const kv_sequence *text);

/* The contents of one of its full pages, given the published page before it. */
page_key kv_sequence_key(const kv_sequence *sequence, int32_t index, int32_t parent);
/* Advances over what the KV cache already has, but not past position `limit`. */
void kv_sequence_reuse(kv_sequence *sequence, int32_t limit);
/* Whether `leader` has yet to compute pages that `sequence` needs next, within `limit`. If so,
 * marks the place in the leader where the two part. */
bool kv_sequence_follow(const kv_sequence *sequence, kv_sequence *leader, int32_t limit);

/* What more it needs in order to run: pages for all its tokens, a sliding window and a state. */
kv_amount kv_sequence_missing(const kv_sequence *sequence);
/* Takes that; the pools must have it available. */
void kv_sequence_take_missing(kv_sequence *sequence);
/* What it alone holds. */
kv_amount kv_sequence_unshared(const kv_sequence *sequence);
/* The SWA pages beyond that which chunks of this many rows would use, if it ran alone. */
int32_t kv_sequence_chunk_pages(const kv_sequence *sequence, int32_t rows);

/* A step is planned with these, in this order. There is always room for a page's worth of rows, and
 * for the rest of a two-way span that has the first. */
int32_t kv_sequence_most_rows(const kv_sequence *sequence);
void kv_sequence_cover_rows(kv_sequence *sequence, int32_t rows);
void kv_sequence_plan_saves(kv_sequence *sequence, int32_t rows);
/* Appends a token whose row may be dropped again, unless there is no room to spare for it. */
bool kv_sequence_add_draft(kv_sequence *sequence, int32_t token);
/* Takes pages for so many positions past its tokens, if they are to spare, and gives them back. */
bool kv_sequence_borrow_pages(kv_sequence *sequence, int32_t positions);
void kv_sequence_return_pages(kv_sequence *sequence);
/* Also fills in its rows of `saves`, if the model has states. */
step_sequence kv_sequence_describe(const kv_sequence *sequence, int32_t first_row, int32_t rows,
                                   int32_t *saves);

/* Records that `count` more tokens were computed, and publishes the pages that they fill. */
void kv_sequence_advance(kv_sequence *sequence, int32_t count);
/* Releases pages so that positions from `position` on can be computed again. `computed` may fall
 * further: to the start of a published page, which is never written, or to where it can resume. */
void kv_sequence_rewind(kv_sequence *sequence, int32_t position);
