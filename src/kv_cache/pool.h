/* The KV cache's pages, as numbers: who holds them, and, for prefix caching, which prefix of tokens
 * each one ends.
 *
 * Whoever holds a published page also holds the pages before it, and releases them last to first.
 * So a page is never reused while a later page of its prefix can still be found, and a parent's
 * number stands for all the tokens before a page. */
#pragma once

#include "media/item.h"

enum { POOL_NO_PAGE = -1 };

typedef struct page_pool page_pool;

/* Pages of different scopes never match. */
typedef struct kv_scope {
    uint64_t key;
    int32_t lora; /* the adapter that computed them, as in step_sequence */
} kv_scope;

static inline bool kv_scopes_equal(kv_scope a, kv_scope b) {
    return a.key == b.key && a.lora == b.lora;
}

/* The contents of a full page. */
typedef struct page_key {
    kv_scope scope;
    int32_t parent;        /* the published page before it, or POOL_NO_PAGE */
    const int32_t *tokens; /* [page_size] */
    media_digest images;   /* that some of those stand for, or zeros */
} page_key;

/* For a pool whose page_size is 0, and whose pages go with those of another: see pool_name. */
static inline page_key page_named(uint64_t name) {
    static const int32_t no_tokens[1];
    return (page_key){{name}, POOL_NO_PAGE, no_tokens};
}

/* Takes constant time: the tables, like the pages themselves, are touched only as they are used. */
page_pool *pool_new(int32_t pages, int32_t page_size);
void pool_free(page_pool *pool);
/* Has cached pages reused, rather than new memory touched, once there are this many of them in
 * all, or this many that are passing. Both are above 0. */
void pool_limit(page_pool *pool, int32_t most_cached, int32_t most_passing);

/* How many pages there are, how many nobody holds, and how many of those can still be found. */
int32_t pool_size(const page_pool *pool);
int32_t pool_available(const page_pool *pool);
int32_t pool_cached(const page_pool *pool);

/* A page to write into; one must be available. First choice is a page that was used before and
 * holds nothing, then the lowest that was never used, then the one cached for longest. */
int32_t pool_take(page_pool *pool);
void pool_release(page_pool *pool, int32_t page);
/* Whether it would still be held after one release. */
bool pool_is_shared(const page_pool *pool, int32_t page);

/* The page with these contents, or POOL_NO_PAGE. After pool_share, the caller holds it too. */
int32_t pool_find(const page_pool *pool, page_key key);
int32_t pool_share(page_pool *pool, page_key key);
/* Lets those find a full page, which must not be written again. No other may have the key. */
void pool_publish(page_pool *pool, int32_t page, page_key key);
/* A number for what a published page holds, which is never given again; 0 for another page. */
uint64_t pool_name(const page_pool *pool, int32_t page);

/* Publishes a page that is unlikely to be wanted. Such passing pages are reused first while they
 * are over a third of those cached, so that a stream of them cannot flush the rest. */
void pool_publish_passing(page_pool *pool, int32_t page, page_key key);
/* If there is such a page: makes it an ordinary one, and the last to be reused. */
void pool_keep(page_pool *pool, page_key key);
/* If there is such a page, which is passing and which nobody holds: empties it. */
void pool_forget(page_pool *pool, page_key key);
