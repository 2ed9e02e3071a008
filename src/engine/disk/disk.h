/* The disk cache: a copy of the prefix cache that outlasts the model. One thread writes it and
 * another reads it, each through a buffer that the engine's thread fills or empties between steps.
 * So no step waits for the disk, and what the writer has not caught up with stays in the pools,
 * where it may be reused first. */
#pragma once

#include "engine/disk/entry.h"

#include <sys/queue.h>

#if defined(__wasm__)
enum { DISK_CACHE_IS_BUILT = 0 };
#else
enum { DISK_CACHE_IS_BUILT = 1 };
#endif

enum { DISK_POOLS = POOL_STATES + 1, DISK_PLACES = 4 };

struct engine;
struct engine_task;

/* What these point to must outlive the engine. */
typedef struct disk_options {
    const char *folder; /* from folder_prepare; NULL if there is no disk cache */
    uint64_t most_bytes;
    const disk_key *models; /* [kv_scope.lora]: of all else that a page's contents depend on */
    size_t entry_bytes[DISK_POOLS];
    size_t buffer_bytes; /* or an entry's, if that is more */
    step_runner runner;  /* for its `transfer` */
} disk_options;

/* A task's part. Zeroed, it neither reads nor writes. Places are counted in pages. */
typedef struct task_disk {
    bool is_used;
    disk_key *keys; /* [page] */
    int32_t key_count;
    size_t capacity;
    int32_t offered;             /* to the writer */
    int64_t used_at;             /* the time that its entries get */
    int32_t known, wanted;       /* for a search: what memory had, and the most that would help */
    int32_t places[DISK_PLACES]; /* that the search found to resume at: the last first, then 0 */
    int32_t read_tokens;
    TAILQ_ENTRY(engine_task) link; /* while it waits for that */
} task_disk;

typedef struct disk_cache disk_cache;

/* Sets core->disk. Fails if memory or threads run out. Stop it either way. */
bool disk_start(struct engine *core);
/* Without the lock, once the engine's thread has ended. */
void disk_stop(struct engine *core);

/* Without the lock: makes the keys of a new task's prompt. Fails only if memory runs out. */
bool disk_prepare(struct engine_task *task, const int32_t *tokens, int32_t count);

/* The rest need the lock. */

/* Blocks a task that has just been queued until the disk has been searched for its prompt. */
void disk_search(struct engine_task *task);
/* After a task has advanced, or before it leaves: has what is new in its sequence written. */
void disk_offer(struct engine_task *task, bool is_leaving);
/* For a task whose tokens have been replaced. */
void disk_forget(struct engine_task *task);

/* Between steps: fills and empties the buffers, without the lock. Returns whether it did. */
bool disk_transfer(struct engine *core);
/* Starts to read for the job that the scheduler has chosen. Returns whether it has been unblocked
 * instead. */
bool disk_begin_reading(struct engine *core);
bool disk_is_busy(const struct engine *core);
