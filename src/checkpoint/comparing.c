#include "checkpoint/comparing.h"

#include "base/memory.h"
#include "base/thread_pool.h"

#include <stdatomic.h>
#include <string.h>

enum { PIECE_BYTES = 16384, TASK_BYTES = 256 * PIECE_BYTES, SAMPLES = 8 };

static bool range_differs(const tensor *a, const tensor *b, uint64_t first, uint64_t most) {
    uint64_t end = MIN(first + most, a->bytes);
    uint8_t room[2][RANGES_ARE_COPIED ? PIECE_BYTES : 1];
    bool differs = false;
    for (uint64_t at = first; !differs && at < end; at += PIECE_BYTES) {
        size_t size = (size_t)MIN(end - at, PIECE_BYTES);
        differs = memcmp(ranges_read(a->data, at, size, room[0]),
                         ranges_read(b->data, at, size, room[1]), size) != 0;
    }
    ranges_forget(a->data, first, end - first);
    ranges_forget(b->data, first, end - first);
    return differs;
}

/* A page fault maps the pages around it too. */
static void forget(const tensor *a, const tensor *b) {
    ranges_forget(a->data, 0, a->bytes);
    ranges_forget(b->data, 0, b->bytes);
}

bool tensors_seem_different(const tensor *a, const tensor *b) {
    bool differs = strcmp(a->type, b->type) != 0 || a->bytes != b->bytes;
    uint64_t last = a->bytes - MIN(a->bytes, PIECE_BYTES);
    for (uint64_t i = 0; !differs && i <= SAMPLES; i++)
        differs = range_differs(a, b, last * i / SAMPLES, PIECE_BYTES);
    forget(a, b);
    return differs;
}

typedef struct comparison {
    const tensor *a, *b;
    atomic_bool differs;
} comparison;

static void compare_task(void *context, int32_t task, __attribute__((unused)) int32_t thread) {
    comparison *job = context;
    if (!job->differs && range_differs(job->a, job->b, (uint64_t)task * TASK_BYTES, TASK_BYTES))
        job->differs = true;
}

bool tensors_differ(const tensor *a, const tensor *b, int32_t threads, ingle_error *fault) {
    if (fault->status || tensors_seem_different(a, b))
        return true;
    comparison job = {a, b};
    int32_t tasks = (int32_t)(a->bytes / TASK_BYTES + 1);
    thread_pool *workers = thread_pool_new(MIN(thread_pool_size_for(threads), tasks), fault);
    if (workers)
        thread_pool_for(workers, tasks, compare_task, &job);
    thread_pool_free(workers);
    forget(a, b);
    return job.differs;
}
