/* Threads that share out loops. They spin briefly between loops and then sleep. A loop ends when
 * its tasks are done, not when every thread has seen it, so a slow or absent thread holds up
 * nothing that it has not started. */
#pragma once

#include "ingle.h"

enum { THREAD_POOL_MAX_THREADS = 1024 };

typedef struct thread_pool thread_pool;

/* `thread` is below the thread pool's size, and no two tasks run on one at once. */
typedef void thread_pool_task_fn(void *context, int32_t task, int32_t thread);

/* The size of the thread pool that `wanted` asks for: 0 means one thread for each core. */
int32_t thread_pool_size_for(int32_t wanted);

/* The thread that calls thread_pool_for counts as one of `threads`, which may be 0 as above. */
thread_pool *thread_pool_new(int32_t threads, ingle_error *error);
void thread_pool_free(thread_pool *workers);
int32_t thread_pool_size(const thread_pool *workers);

/* Runs tasks 0 to count - 1 and returns when all are done. Each thread takes a contiguous share in
 * order, then helps others with theirs. One caller at a time. */
void thread_pool_for(thread_pool *workers, int32_t count, thread_pool_task_fn *run, void *context);

/* For each turn of a loop that waits for another thread. `spins` counts them from 1. */
void thread_pool_relax(unsigned spins);
