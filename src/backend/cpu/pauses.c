/* One op of an encoder can take minutes, so its tasks run in pieces. */
#include "backend/cpu/cpu.h"

#include "base/memory.h"
#include "base/system.h"

#define PIECE_SECONDS 0.02

enum { FIRST_TASKS_A_THREAD = 16 };

typedef struct piece {
    thread_pool_task_fn *run;
    void *context;
    int32_t first;
} piece;

static void run_task(void *context, int32_t task, int32_t thread) {
    const piece *part = context;
    part->run(part->context, part->first + task, thread);
}

void cpu_share_out(cpu *device, int32_t count, thread_pool_task_fn *run, void *context) {
    if (!device->batch->pause) {
        thread_pool_for(device->workers, count, run, context);
        return;
    }
    piece part = {run, context};
    int32_t size = FIRST_TASKS_A_THREAD * device->threads;
    while (part.first < count && !device->is_abandoned) {
        double start = system_seconds();
        size = MIN(size, count - part.first);
        thread_pool_for(device->workers, size, run_task, &part);
        part.first += size;
        if (system_seconds() - start < PIECE_SECONDS)
            size *= 2;
        device->is_abandoned = !step_goes_on(device->batch);
    }
}
