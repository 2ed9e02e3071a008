/* Makes a step's launches. A driver resets a GPU that takes some seconds over one submission, as a
 * weak one would over a whole chunk of a prompt, and any would over one op of a large image. */
#include "backend/gpu/host.h"

#include "base/system.h"

enum { LONG_STEP_TOKENS = 64 };

#define PIECE_SECONDS 0.04

typedef struct launcher {
    const gpu *device;
    const step *batch;
    double allowed_flops, queued_flops; /* of an encoder, in one submission */
    double start;                       /* of that */
    uint32_t skipped;                   /* as the device's step has it */
    bool is_abandoned;
} launcher;

static uint32_t count_of(const launcher *self, const gpu_launch *launch) {
    const gpu *device = self->device;
    return launch->extent >= BY_TASKS      ? device->task_counts[launch->which]
           : launch->extent == BY_ROWS     ? device->step->rows[launch->which]
           : launch->extent == BY_SUPPLIED ? device->supplied_count
                                           : (uint32_t)self->batch->sequence_count;
}

/* Returns false if the launch is not for this step. */
static bool find_grid(const launcher *self, const gpu_launch *launch, uint32_t grid[3]) {
    const gpu *device = self->device;
    uint32_t count = count_of(self, launch);
    uint32_t splits = launch->extent >= BY_TASKS ? device->step->tasks[launch->which].splits : 1;
    if (!count || device->code->ops[launch->op].part != self->batch->part ||
        count < (uint32_t)launch->least || (launch->most && count > (uint32_t)launch->most) ||
        (launch->extent == BY_SPLIT_TASKS && splits == 1) ||
        (device->code->ops[launch->op].kind == OP_LORA && !device->adapts))
        return false;
    count *= (uint32_t)MAX(launch->times, 1);
    grid[0] = launch->x;
    grid[1] = DIV_UP(count, (uint32_t)MAX(launch->each, 1)) + MIN(count, (uint32_t)launch->members);
    grid[2] = launch->extent == BY_TASKS ? splits : launch->z;
    return true;
}

/* Ends a submission, and sizes the next by the time that it took. */
static void settle(launcher *self) {
    gpu_finish(self->device->driver, NULL, 0);
    double seconds = system_seconds() - self->start;
    if (seconds < PIECE_SECONDS)
        self->allowed_flops = MAX(self->allowed_flops, 2 * self->queued_flops);
    else if (seconds > 4 * PIECE_SECONDS)
        self->allowed_flops /= 2;
    self->is_abandoned = !gpu_ok(self->device->driver) || !step_goes_on(self->batch);
    self->queued_flops = 0;
    self->start = system_seconds();
}

static void launch_in_pieces(launcher *self, const gpu_launch *launch, uint32_t grid[3]) {
    const gpu *device = self->device;
    gpu_driver *driver = device->driver;
    double flops = launch->flops * (launch->extent == BY_TASKS ? device->keys[launch->which] : 1);
    for (uint32_t first = 0, all = grid[1]; first < all; first += grid[1]) {
        grid[1] = MIN(all - first, GPU_MAX_GRID);
        if (grid[1] * flops > self->allowed_flops)
            grid[1] = MAX((uint32_t)(self->allowed_flops / flops), 1);
        if (first != self->skipped ||
            (self->queued_flops > 0 && self->queued_flops + grid[1] * flops > self->allowed_flops))
            settle(self);
        if (self->is_abandoned)
            return;
        if (first != self->skipped)
            driver->type->write(driver, device->rooms[ROOM_STEP].buffer,
                                offsetof(gpu_step, skipped), &first, sizeof first);
        self->skipped = first;
        self->queued_flops += grid[1] * flops;
        driver->type->launch(driver, launch->call, grid);
    }
}

static bool ends_submission(const launcher *self, const gpu_launch *launch) {
    const gpu *device = self->device;
    const op *ops = device->code->ops;
    return device->driver->has_watchdog && self->batch->token_count >= LONG_STEP_TOKENS &&
           ops[launch->op].layer != ops[launch[1].op].layer;
}

/* To time an op, the device has to finish it. */
void gpu_launch_all(const gpu *device, const step *batch) {
    const gpu_launch *end = device->launches + device->launch_count;
    double start = system_seconds();
    launcher self = {device, batch, device->base.advice.flops * PIECE_SECONDS, .start = start};
    for (const gpu_launch *launch = device->launches; launch < end && !self.is_abandoned;
         launch++) {
        uint32_t grid[3];
        bool is_due = find_grid(&self, launch, grid);
        if (is_due && device->is_encoder)
            launch_in_pieces(&self, launch, grid);
        else if (is_due)
            device->driver->type->launch(device->driver, launch->call, grid);
        if (self.is_abandoned || (launch + 1 < end && launch[1].op == launch->op))
            continue;
        if (batch->op_seconds) {
            settle(&self);
            batch->op_seconds[launch->op] += self.start - start;
            start = self.start;
        } else if (launch + 1 < end && ends_submission(&self, launch)) {
            settle(&self);
        }
    }
}
