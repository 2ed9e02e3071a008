/* Threads for what may take too long for the event loop. Large tasks get only half of them, so that
 * small ones never wait behind those, and the memory that they take stays bounded. Shares take
 * turns. */
#pragma once

#include "base/error.h"

#include <sys/queue.h>

typedef struct worker_task {
    void (*run)(void *user);
    void *user;
    bool is_large;
    uint64_t share;
    uint64_t round; /* in which its share's turn comes */
    bool is_queued;
    TAILQ_ENTRY(worker_task) link;
} worker_task;

typedef struct workers workers;

workers *workers_new(ingle_error *error);
/* Waits for the tasks that are running; those that are queued never run. */
void workers_free(workers *self);

/* The task may be freed as soon as its function has been called. */
void workers_add(workers *self, worker_task *task);
/* Returns false if it is too late: the task has begun. */
bool workers_withdraw(workers *self, worker_task *task);
