#include "base/thread_pool.h"

#include "base/error.h"
#include "base/mapping.h"
#include "base/memory.h"
#include "base/system.h"
#include "base/thread.h"

#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <string.h>

enum {
    CACHE_LINE = 128,    /* Apple's, and a pair of x86's, which are fetched together */
    MISSES = 4,          /* empty shares in a row that stop a worker; the caller tries them all */
    SPINS_A_YIELD = 512, /* some 10 microseconds */
    STACKS_DIVISOR = 32, /* stacks that would take more of what may be reserved are made small */
    SMALL_STACK_BYTES = 512 << 10, /* ample for the CPU's kernels */
};
static const double SPIN_SECONDS = 0.001;

typedef struct member {
    /* The loop's number in the upper half; the tasks taken from this share of it in the lower. */
    alignas(CACHE_LINE) _Atomic uint64_t claimed;
    thread_pool *workers;
    pthread_t thread;
} member;

typedef struct loop {
    uint32_t number;
    int32_t count;
    thread_pool_task_fn *run;
    void *context;
} loop;

struct thread_pool {
    /* The current loop, as a sequence lock: `number` is odd while the rest is being written. */
    alignas(CACHE_LINE) _Atomic uint32_t number;
    _Atomic int32_t count;
    _Atomic(thread_pool_task_fn *) run;
    _Atomic(void *) context;
    alignas(CACHE_LINE) _Atomic int32_t done;
    alignas(CACHE_LINE) _Atomic int32_t sleepers;
    _Atomic bool closing;
    int32_t size;
    int32_t stride; /* between the shares that a worker tries */
    int32_t started;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    member members[];
};

static size_t thread_pool_bytes(int32_t threads) {
    return sizeof(thread_pool) + (size_t)threads * sizeof(member);
}

void thread_pool_relax(unsigned spins) {
    if (spins % SPINS_A_YIELD == 0)
        sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* Runs what is left of one member's share, and returns whether there was any. */
static bool run_share(thread_pool *workers, const loop *job, int32_t owner, int32_t thread) {
    int32_t first = (int32_t)DIV_UP((int64_t)job->count * owner, workers->size);
    int32_t end = (int32_t)DIV_UP((int64_t)job->count * (owner + 1), workers->size);
    _Atomic uint64_t *claimed = &workers->members[owner].claimed;
    int32_t done = 0;
    for (uint64_t seen = atomic_load(claimed);;) {
        bool opened = seen >> 32 == job->number;
        int32_t taken = opened ? (int32_t)(uint32_t)seen : 0;
        /* A share that bears another number is untouched, unless our loop is already over. */
        if (first + taken >= end || (!opened && atomic_load(&workers->number) != job->number))
            break;
        uint64_t next = (uint64_t)job->number << 32 | (uint32_t)(taken + 1);
        if (atomic_compare_exchange_weak(claimed, &seen, next)) {
            job->run(job->context, first + taken, thread);
            done++;
            seen = next;
        }
    }
    if (done)
        atomic_fetch_add(&workers->done, done);
    return done > 0;
}

static void sleep_until_after(thread_pool *workers, uint32_t number) {
    pthread_mutex_lock(&workers->lock);
    atomic_fetch_add(&workers->sleepers, 1);
    while (atomic_load(&workers->number) == number && !atomic_load(&workers->closing))
        pthread_cond_wait(&workers->wake, &workers->lock);
    atomic_fetch_sub(&workers->sleepers, 1);
    pthread_mutex_unlock(&workers->lock);
}

static void wake_all(thread_pool *workers) {
    pthread_mutex_lock(&workers->lock);
    pthread_cond_broadcast(&workers->wake);
    pthread_mutex_unlock(&workers->lock);
}

/* Replaces `job` with a later loop. Returns false when the thread pool is closing. */
static bool await_loop(thread_pool *workers, loop *job) {
    double sleep_at = 0;
    for (unsigned spins = 1;; spins++) {
        uint32_t number = atomic_load(&workers->number);
        if (number != job->number && number % 2 == 0) {
            loop next = {number, workers->count, workers->run, workers->context};
            if (atomic_load(&workers->number) == number) {
                *job = next;
                return true;
            }
        }
        thread_pool_relax(spins);
        if (spins % SPINS_A_YIELD)
            continue;
        if (atomic_load(&workers->closing))
            return false;
        if (sleep_at == 0)
            sleep_at = system_seconds() + SPIN_SECONDS;
        else if (system_seconds() > sleep_at)
            sleep_until_after(workers, job->number);
    }
}

static void *work(void *argument) {
    member *self = argument;
    thread_pool *workers = self->workers;
    int32_t thread = (int32_t)(self - workers->members);
    mapping_prepare_thread();
    for (loop job = {0}; await_loop(workers, &job);) {
        for (int32_t i = 0, misses = 0; i < workers->size && misses < MISSES; i++) {
            int32_t owner = (thread + i * workers->stride) % workers->size;
            misses = run_share(workers, &job, owner, thread) ? 0 : misses + 1;
        }
    }
    return NULL;
}

void thread_pool_for(thread_pool *workers, int32_t count, thread_pool_task_fn *run, void *context) {
    if (count <= 1 || workers->size == 1) {
        for (int32_t task = 0; task < count; task++)
            run(context, task, 0);
        return;
    }
    loop job = {atomic_load(&workers->number) + 2, count, run, context};
    atomic_store_explicit(&workers->done, 0, memory_order_relaxed);
    atomic_store_explicit(&workers->number, job.number - 1, memory_order_relaxed);
    atomic_store_explicit(&workers->count, count, memory_order_release);
    atomic_store_explicit(&workers->run, run, memory_order_release);
    atomic_store_explicit(&workers->context, context, memory_order_release);
    atomic_store(&workers->number, job.number);
    if (atomic_load(&workers->sleepers))
        wake_all(workers);
    for (int32_t owner = 0; owner < workers->size && atomic_load(&workers->done) < count; owner++)
        run_share(workers, &job, owner, 0);
    for (unsigned spins = 1; atomic_load(&workers->done) < count; spins++)
        thread_pool_relax(spins);
}

/* A stride that reaches every share, and far ones first, as a slow core's neighbours are slow too.
 */
static int32_t choose_stride(int32_t size) {
    for (int32_t stride = size * 3 / 8;; stride++) {
        int32_t steps = 1;
        while (steps * stride % size)
            steps++;
        if (steps == size)
            return stride;
    }
}

int32_t thread_pool_size_for(int32_t wanted) {
    return wanted ? wanted : MIN(system_core_count(), THREAD_POOL_MAX_THREADS);
}

thread_pool *thread_pool_new(int32_t threads, ingle_error *error) {
    threads = thread_pool_size_for(threads);
    if (threads < 1 || threads > THREAD_POOL_MAX_THREADS) {
        error_write(error, INGLE_ERROR_ARGUMENT, "threads must be from 1 to %d, not %d",
                    THREAD_POOL_MAX_THREADS, threads);
        return NULL;
    }
    thread_pool *workers = mem_reserve(thread_pool_bytes(threads), false);
    if (!workers) {
        (void)error_memory(error);
        return NULL;
    }
    workers->size = threads;
    workers->stride = choose_stride(threads);
    pthread_mutex_init(&workers->lock, NULL);
    pthread_cond_init(&workers->wake, NULL);
    size_t stack_bytes = threads > 1 && system_reservable_bytes() / STACKS_DIVISOR <
                                            (uint64_t)threads * THREAD_STACK_BYTES
                             ? SMALL_STACK_BYTES
                             : THREAD_STACK_BYTES;
    for (workers->started = 1; workers->started < threads; workers->started++) {
        member *next = &workers->members[workers->started];
        next->workers = workers;
        int failure = thread_start_sized(&next->thread, stack_bytes, work, next);
        if (failure) {
            error_write(error, INGLE_ERROR_LIMIT, "cannot start %d threads: %s", threads,
                        strerror(failure));
            thread_pool_free(workers);
            return NULL;
        }
    }
    return workers;
}

void thread_pool_free(thread_pool *workers) {
    if (!workers)
        return;
    atomic_store(&workers->closing, true);
    wake_all(workers);
    for (int32_t i = 1; i < workers->started; i++)
        pthread_join(workers->members[i].thread, NULL);
    pthread_cond_destroy(&workers->wake);
    pthread_mutex_destroy(&workers->lock);
    mem_release(workers, thread_pool_bytes(workers->size));
}

int32_t thread_pool_size(const thread_pool *workers) {
    return workers->size;
}
