/* The cache's pages, as numbers: who holds them, and which prefix of tokens each one ends.
 *
 * Whoever holds a published page also holds the pages before it, and releases them last to first.
 * So a page is never reused while a later page of its prefix can still be found, and a parent's
 * number stands for all the tokens before a page. */
#pragma once

#include "ingle.h"

enum { POOL_NO_PAGE = -1 };

typedef struct page_pool page_pool;

/* The contents of a full page. */
typedef struct page_key {
    uint64_t scope;        /* pages of different scopes never match */
    int32_t parent;        /* the published page before it, or POOL_NO_PAGE */
    const int32_t *tokens; /* [page_size] */
} page_key;

/* Takes constant time: the tables, like the pages themselves, are touched only as they are used. */
page_pool *pool_new(int32_t pages, int32_t page_size);
void pool_free(page_pool *pool);

/* How many pages nobody holds, and how many of those can still be found. */
int32_t pool_available(const page_pool *pool);
int32_t pool_cached(const page_pool *pool);

/* A page to write into; one must be available. First choice is a page that was used before and
 * holds nothing, then the lowest that was never used, then the one cached for longest. */
int32_t pool_take(page_pool *pool);
void pool_release(page_pool *pool, int32_t page);

/* The page with these contents, which the caller now holds too; or POOL_NO_PAGE. */
int32_t pool_share(page_pool *pool, page_key key);
/* Lets pool_share find a full page, which must not be written again. No other may have the key. */
void pool_publish(page_pool *pool, int32_t page, page_key key);
