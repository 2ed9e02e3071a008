/* One sequence's pages for the layers with sliding-window attention (SWA). They come from a pool of
 * their own, and are let go as the sequence leaves them behind.
 *
 * All places are counted in pages. A full one is published under the name of the ordinary page
 * that has the same tokens, and `names` are those of the sequence's ordinary pages. */
#pragma once

#include "kv_cache/pool.h"

/* Set the first two fields and zero the rest. */
typedef struct swa_table {
    page_pool *pool;
    int32_t reach;      /* how many pages before its own a row may see */
    int32_t *pages;     /* each is some page of the pool, even where it is not held */
    int32_t first, end; /* those that are held */
    size_t capacity;
} swa_table;

/* The pages that a sliding window holds: its reach, one before that so that it can go back a
 * little, the one being written, and the next, so that every step has room for some rows. */
static inline int32_t swa_span(int32_t reach) {
    return reach + 3;
}

/* Makes room in `pages`, and takes none. */
bool swa_grow(swa_table *swa, size_t count);

/* Where the pages that it is entitled to end, while page `current` is being written. */
int32_t swa_due_end(const swa_table *swa, int32_t current);
/* Takes pages up to `end`; the pool must have them available. */
void swa_extend(swa_table *swa, int32_t end);
/* Releases the pages from `end` on. */
void swa_trim(swa_table *swa, int32_t end);
/* Publishes a page that is now full, or exchanges it for the pool's copy. */
void swa_publish(swa_table *swa, int32_t index, uint64_t name);
/* Releases what is of no more use once page `current` is being written. */
void swa_slide(swa_table *swa, int32_t current);

/* Whether it holds all the earlier pages that the rows of page `current` see. */
bool swa_serves(const swa_table *swa, int32_t current);
/* The last of those that the pool lacks, or -1. */
int32_t swa_last_gap(const swa_table *swa, const uint64_t *names, int32_t current);
/* Holds those, of which none may be lacking, and no others. */
void swa_move(swa_table *swa, const uint64_t *names, int32_t current);
/* Has the pool keep those, as someone is likely to resume there. */
void swa_keep(const swa_table *swa, const uint64_t *names, int32_t current);
