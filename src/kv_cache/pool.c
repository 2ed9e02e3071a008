#include "kv_cache/pool.h"

#include "base/hash.h"
#include "base/memory.h"
#include "base/system.h"

#include <assert.h>
#include <string.h>
#include <sys/queue.h>

typedef struct page_entry {
    TAILQ_ENTRY(page_entry) idle;  /* in `empty`, `kept` or `passing` while nobody holds it */
    LIST_ENTRY(page_entry) bucket; /* while it is published */
    int32_t holders;
    bool published, is_passing;
    int32_t parent;
    kv_scope scope;
    media_digest images;
    uint64_t hash; /* of the scope and of every token and image up to the page's end */
    uint64_t name;
} page_entry;

LIST_HEAD(page_bucket, page_entry);
TAILQ_HEAD(page_queue, page_entry);

struct page_pool {
    int32_t page_size;
    int32_t page_count;
    int32_t touched_count; /* pages from this one on have never been used */
    int32_t held_count;
    int32_t cached_count, most_cached;   /* kept or passing */
    int32_t passing_count, most_passing; /* of those */
    uint64_t last_name;
    uint64_t salt; /* so that no client can choose prompts that share a bucket */
    page_entry *entries;
    int32_t *tokens;             /* [page_count][page_size], of published pages */
    struct page_bucket *buckets; /* [page_count] */
    struct page_queue empty, kept, passing;
};

page_pool *pool_new(int32_t pages, int32_t page_size) {
    page_pool *pool = mem_array(1, sizeof *pool);
    if (!pool)
        return NULL;
    pool->page_size = page_size;
    pool->page_count = pages;
    pool->most_cached = pool->most_passing = pages;
    pool->salt = system_random();
    pool->entries = mem_array((size_t)pages, sizeof *pool->entries);
    pool->tokens = mem_array((size_t)pages * (size_t)page_size, sizeof *pool->tokens);
    pool->buckets = mem_array((size_t)pages, sizeof *pool->buckets);
    TAILQ_INIT(&pool->empty);
    TAILQ_INIT(&pool->kept);
    TAILQ_INIT(&pool->passing);
    if (pool->entries && pool->tokens && pool->buckets)
        return pool;
    pool_free(pool);
    return NULL;
}

void pool_free(page_pool *pool) {
    if (!pool)
        return;
    free(pool->entries);
    free(pool->tokens);
    free(pool->buckets);
    free(pool);
}

void pool_limit(page_pool *pool, int32_t most_cached, int32_t most_passing) {
    pool->most_cached = most_cached;
    pool->most_passing = most_passing;
}

int32_t pool_size(const page_pool *pool) {
    return pool->page_count;
}

int32_t pool_available(const page_pool *pool) {
    return pool->page_count - pool->held_count;
}

int32_t pool_cached(const page_pool *pool) {
    return pool->cached_count;
}

static int32_t hold(page_pool *pool, page_entry *entry) {
    pool->held_count += entry->holders++ == 0;
    return (int32_t)(entry - pool->entries);
}

static struct page_queue *queue_of(page_pool *pool, const page_entry *entry) {
    return entry->is_passing ? &pool->passing : &pool->kept;
}

static void uncache(page_pool *pool, page_entry *entry) {
    TAILQ_REMOVE(queue_of(pool, entry), entry, idle);
    pool->cached_count--;
    pool->passing_count -= entry->is_passing;
}

static void unpublish(page_pool *pool, page_entry *entry) {
    uncache(pool, entry);
    LIST_REMOVE(entry, bucket);
    entry->published = entry->is_passing = false;
    entry->name = 0;
}

int32_t pool_take(page_pool *pool) {
    page_entry *entry = TAILQ_FIRST(&pool->empty);
    bool too_many_pass = pool->passing_count >= pool->most_passing;
    if (entry) {
        TAILQ_REMOVE(&pool->empty, entry, idle);
    } else if (pool->touched_count < pool->page_count && pool->cached_count < pool->most_cached &&
               !too_many_pass) {
        entry = &pool->entries[pool->touched_count++];
    } else {
        too_many_pass |= 3 * pool->passing_count > pool->cached_count;
        entry = TAILQ_FIRST(too_many_pass ? &pool->passing : &pool->kept);
        assert(entry);
        unpublish(pool, entry);
    }
    return hold(pool, entry);
}

void pool_release(page_pool *pool, int32_t page) {
    page_entry *entry = &pool->entries[page];
    assert(entry->holders > 0);
    if (--entry->holders > 0)
        return;
    pool->held_count--;
    if (entry->published) {
        TAILQ_INSERT_TAIL(queue_of(pool, entry), entry, idle);
        pool->cached_count++;
        pool->passing_count += entry->is_passing;
    } else {
        TAILQ_INSERT_HEAD(&pool->empty, entry, idle);
    }
}

bool pool_is_shared(const page_pool *pool, int32_t page) {
    return pool->entries[page].holders > 1;
}

static uint64_t hash_key(const page_pool *pool, page_key key) {
    uint64_t hash = key.parent == POOL_NO_PAGE
                        ? hash_add(hash_add(pool->salt, key.scope.key), (uint64_t)key.scope.lora)
                        : pool->entries[key.parent].hash;
    hash ^= key.images.words[0];
    for (int32_t i = 0; i < pool->page_size; i++)
        hash = hash_add(hash, (uint64_t)key.tokens[i]);
    return hash;
}

static struct page_bucket *bucket_of(const page_pool *pool, uint64_t hash) {
    return &pool->buckets[hash % (uint64_t)pool->page_count];
}

static int32_t *tokens_of(const page_pool *pool, const page_entry *entry) {
    return pool->tokens + (entry - pool->entries) * pool->page_size;
}

int32_t pool_find(const page_pool *pool, page_key key) {
    size_t page_bytes = (size_t)pool->page_size * sizeof *key.tokens;
    const page_entry *entry;
    LIST_FOREACH(entry, bucket_of(pool, hash_key(pool, key)), bucket) {
        if (entry->parent == key.parent && kv_scopes_equal(entry->scope, key.scope) &&
            memcmp(&entry->images, &key.images, sizeof key.images) == 0 &&
            memcmp(tokens_of(pool, entry), key.tokens, page_bytes) == 0)
            return (int32_t)(entry - pool->entries);
    }
    return POOL_NO_PAGE;
}

int32_t pool_share(page_pool *pool, page_key key) {
    int32_t page = pool_find(pool, key);
    if (page == POOL_NO_PAGE)
        return page;
    if (pool->entries[page].holders == 0)
        uncache(pool, &pool->entries[page]);
    return hold(pool, &pool->entries[page]);
}

void pool_publish(page_pool *pool, int32_t page, page_key key) {
    page_entry *entry = &pool->entries[page];
    assert(entry->holders == 1 && !entry->published);
    assert(key.parent == POOL_NO_PAGE || pool->entries[key.parent].published);
    entry->published = true;
    entry->name = ++pool->last_name;
    entry->parent = key.parent;
    entry->scope = key.scope;
    entry->images = key.images;
    entry->hash = hash_key(pool, key);
    memcpy(tokens_of(pool, entry), key.tokens, (size_t)pool->page_size * sizeof *key.tokens);
    LIST_INSERT_HEAD(bucket_of(pool, entry->hash), entry, bucket);
}

uint64_t pool_name(const page_pool *pool, int32_t page) {
    return pool->entries[page].name;
}

void pool_publish_passing(page_pool *pool, int32_t page, page_key key) {
    pool_publish(pool, page, key);
    pool->entries[page].is_passing = true;
}

void pool_keep(page_pool *pool, page_key key) {
    int32_t page = pool_share(pool, key);
    if (page == POOL_NO_PAGE)
        return;
    pool->entries[page].is_passing = false;
    pool_release(pool, page);
}

void pool_forget(page_pool *pool, page_key key) {
    int32_t page = pool_find(pool, key);
    if (page == POOL_NO_PAGE || !pool->entries[page].is_passing || pool->entries[page].holders > 0)
        return;
    unpublish(pool, &pool->entries[page]);
    TAILQ_INSERT_HEAD(&pool->empty, &pool->entries[page], idle);
}
