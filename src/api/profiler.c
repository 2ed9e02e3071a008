#include "api/profiler.h"

#include "base/memory.h"
#include "program/cost.h"

#include <assert.h>
#include <string.h>

struct profiler {
    engine_options inner;
    const program *code;
    uint64_t cache_bytes_per_token;
    ingle_op_profile kinds[INGLE_MAX_OP_KINDS];
    int32_t kind_count;
    double op_seconds[];
};

static void add_op(profiler *self, op_cost cost, double seconds) {
    int32_t at = 0;
    while (at < self->kind_count && self->kinds[at].kind != cost.kind)
        at++;
    assert(at < INGLE_MAX_OP_KINDS);
    if (at == self->kind_count)
        self->kinds[self->kind_count++] = (ingle_op_profile){cost.kind};
    self->kinds[at].seconds += seconds;
    self->kinds[at].bytes += cost.bytes;
    self->kinds[at].operations += cost.operations;
}

static void submit(void *context, step *batch) {
    profiler *self = context;
    if (batch->part == PART_MODEL)
        batch->op_seconds = memset(self->op_seconds, 0, self->code->op_count * sizeof(double));
    step_start(self->inner.runner, batch);
}

static bool wait_and_count(void *context, step *batch, ingle_error *error) {
    profiler *self = context;
    const program *code = self->code;
    bool ok = self->inner.runner.wait(self->inner.runner.self, batch, error);
    if (batch->part != PART_MODEL)
        return ok;
    self->kind_count = 0;
    for (size_t i = 0, end = program_part_end(code, PART_MODEL); i < end; i++)
        add_op(self, program_cost(code, &code->ops[i], batch, self->cache_bytes_per_token),
               self->op_seconds[i]);
    return ok;
}

static void on_step(void *context, const ingle_step_report *report) {
    const profiler *self = context;
    ingle_step_report profiled = *report;
    profiled.ops = self->kinds;
    profiled.op_count = self->kind_count;
    if (self->inner.on_step)
        self->inner.on_step(self->inner.user, &profiled);
}

profiler *profiler_attach(engine_options *options, const program *code,
                          uint64_t cache_bytes_per_token, ingle_error *error) {
    profiler *self = mem_array(1, sizeof *self + code->op_count * sizeof(double));
    if (!self) {
        (void)error_memory(error);
        return NULL;
    }
    self->inner = *options;
    self->code = code;
    self->cache_bytes_per_token = cache_bytes_per_token;
    options->runner = (step_runner){submit, wait_and_count, self};
    options->user = self;
    options->on_step = on_step;
    return self;
}
