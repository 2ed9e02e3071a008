#include "server/workers.h"

#include "base/memory.h"
#include "base/system.h"
#include "base/thread.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

enum { THREADS = 4 };

struct workers {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_t threads[THREADS];
    int thread_count;
    int task_count;  /* queued or running */
    int large_count; /* of running tasks */
    bool closing;
    uint64_t round; /* the latest that has begun */
    TAILQ_HEAD(task_queue, worker_task) queue;
};

static void unqueue(workers *self, worker_task *task) {
    TAILQ_REMOVE(&self->queue, task, link);
    task->is_queued = false;
}

static void *work(void *argument) {
    workers *self = argument;
    pthread_mutex_lock(&self->lock);
    while (!self->closing) {
        worker_task *task = TAILQ_FIRST(&self->queue);
        while (task && task->is_large && self->large_count == THREADS / 2)
            task = TAILQ_NEXT(task, link);
        if (!task) {
            pthread_cond_wait(&self->changed, &self->lock);
            continue;
        }
        unqueue(self, task);
        worker_task taken = *task;
        self->round = MAX(self->round, taken.round);
        self->large_count += taken.is_large;
        pthread_mutex_unlock(&self->lock);
        taken.run(taken.user);
        pthread_mutex_lock(&self->lock);
        self->task_count--;
        self->large_count -= taken.is_large;
        if (taken.is_large)
            pthread_cond_signal(&self->changed);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

/* Each reserves a stack, so they are started as they are needed. */
static bool add_thread(workers *self) {
    bool started = self->thread_count < THREADS &&
                   thread_start(&self->threads[self->thread_count], work, self) == 0;
    self->thread_count += started;
    return started;
}

workers *workers_new(ingle_error *error) {
#ifdef __GLIBC__
    if (system_reservable_bytes() != UINT64_MAX) /* each further arena would reserve 64 MB */
        mallopt(M_ARENA_MAX, 1);
#endif
    workers *self = mem_array(1, sizeof *self);
    if (!self) {
        (void)error_memory(error);
        return NULL;
    }
    *self = (workers){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
    TAILQ_INIT(&self->queue);
    if (add_thread(self))
        return self;
    workers_free(self);
    error_write(error, INGLE_ERROR_MEMORY, "cannot start the server's threads");
    return NULL;
}

void workers_free(workers *self) {
    if (!self)
        return;
    pthread_mutex_lock(&self->lock);
    self->closing = true;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
    for (int i = 0; i < self->thread_count; i++)
        pthread_join(self->threads[i], NULL);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

/* A share has one task in each round. */
static void enqueue(workers *self, worker_task *task) {
    worker_task *own = TAILQ_LAST(&self->queue, task_queue);
    while (own && (own->share != task->share || own->is_large != task->is_large))
        own = TAILQ_PREV(own, task_queue, link);
    task->round = own ? own->round + 1 : self->round;
    worker_task *next = own ? own : TAILQ_FIRST(&self->queue);
    while (next && next->round <= task->round)
        next = TAILQ_NEXT(next, link);
    task->is_queued = true;
    if (next)
        TAILQ_INSERT_BEFORE(next, task, link);
    else
        TAILQ_INSERT_TAIL(&self->queue, task, link);
}

void workers_add(workers *self, worker_task *task) {
    pthread_mutex_lock(&self->lock);
    enqueue(self, task);
    if (++self->task_count > self->thread_count)
        add_thread(self);
    pthread_cond_signal(&self->changed);
    pthread_mutex_unlock(&self->lock);
}

bool workers_withdraw(workers *self, worker_task *task) {
    pthread_mutex_lock(&self->lock);
    bool was_queued = task->is_queued;
    if (was_queued)
        unqueue(self, task);
    self->task_count -= was_queued;
    pthread_mutex_unlock(&self->lock);
    return was_queued;
}
