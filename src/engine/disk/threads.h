/* What the disk cache's two halves share. The engine's lock guards it all, but a buffer and its
 * list, which belong to the side whose turn it is. */
#pragma once

#include "engine/engine.h"

enum { DISK_MOST_ENTRIES = 1024 }; /* in a buffer */

typedef struct disk_thread {
    pthread_t thread;
    pthread_cond_t wake;
    bool is_running;
    uint8_t *buffer;
} disk_thread;

/* What a page of a pool held when it was last offered or read. */
typedef struct page_note {
    disk_entry entry;
    uint64_t name; /* see pool_name */
    int64_t used_at;
    bool is_queued;
    TAILQ_ENTRY(page_note) link;
} page_note;

typedef struct disk_writer {
    disk_thread own;
    page_note *notes[DISK_POOLS]; /* [page] */
    TAILQ_HEAD(page_notes, page_note)
    to_touch, to_copy;                   /* what the disk may have, and what it lacks */
    page_note copied[DISK_MOST_ENTRIES]; /* in the buffer */
    int32_t copied_count;
    bool is_touching;
} disk_writer;

typedef struct disk_reader {
    disk_thread own;
    TAILQ_HEAD(, engine_task) to_search;
    int32_t *chain; /* [a context's pages] */

    /* The loading job's progress. */
    int32_t reached[DISK_POOLS];
    bool has_begun;

    /* A round of it: consecutive pages' entries in one pool. */
    engine_task *task; /* NULL between rounds */
    pool_kind pool;
    int32_t first, count, sound_count;
    disk_key keys[DISK_MOST_ENTRIES];
    bool is_read;
} disk_reader;

struct disk_cache {
    size_t buffer_bytes;
    bool closing;
    disk_writer writer;
    disk_reader reader;
};

static inline page_pool *disk_pool(const engine *core, pool_kind pool) {
    const kv_pools *pools = &core->schedule.pools;
    return pool == POOL_PAGES    ? pools->pages
           : pool == POOL_STATES ? pools->states
                                 : pools->swa_pages;
}

/* Stops the engine if the device fails. Without the lock for a while. */
bool disk_copy(engine *core, const step_transfer *copy);
bool disk_make_keys(engine_task *task, const int32_t *tokens, int32_t pages);

/* The threads, whose argument is the engine; and the engine's side of each. */
void *disk_write(void *argument);
void *disk_read(void *argument);
bool disk_fill_buffer(engine *core);
bool disk_empty_buffer(engine *core);
