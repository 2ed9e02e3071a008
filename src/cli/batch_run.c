#include "cli/batch_run.h"

#include "base/memory.h"
#include "base/system.h"
#include "cli/console.h"
#include "cli/progress.h"
#include "server/workers.h"

#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <string.h>
#include <time.h>

enum {
    MIN_QUEUED = 32,            /* beyond those that run, so that a place is never left empty */
    MAX_HELD_BYTES = 256000000, /* of the lines under way, after which no more are read */
    LARGE_LINE_BYTES = 1000000,
    SHOWN_FAILURES = 5,
    WAIT_NANOSECONDS = 100000000,
};

typedef struct runner runner;

/* A request under way. It is a worker's until it is prepared, and then the main thread's. */
typedef struct slot {
    runner *owner;
    bool is_used, is_request; /* the second: its line could be read */
    atomic_bool is_prepared, has_news;
    batch_line line;
    size_t bytes;
    batch_request request;
    job work;
    worker_task task;
} slot;

struct runner {
    batch *work;
    workers *helpers;
    slot *slots;
    size_t slot_count, used, held_bytes;
    bool has_read_all;
    uint64_t failures;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    atomic_bool has_news;
};

/* On a worker's thread or the engine's. */
static void notify(void *user) {
    slot *place = user;
    runner *self = place->owner;
    place->has_news = true;
    if (atomic_exchange(&self->has_news, true))
        return;
    pthread_mutex_lock(&self->lock);
    pthread_cond_signal(&self->changed);
    pthread_mutex_unlock(&self->lock);
}

static void wait_for_news(runner *self) {
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    end.tv_nsec += WAIT_NANOSECONDS;
    end.tv_sec += end.tv_nsec / 1000000000;
    end.tv_nsec %= 1000000000;
    pthread_mutex_lock(&self->lock);
    if (!self->has_news)
        pthread_cond_timedwait(&self->changed, &self->lock, &end);
    self->has_news = false;
    pthread_mutex_unlock(&self->lock);
}

static void prepare(void *user) {
    slot *place = user;
    job *work = &place->work;
    place->is_request = batch_request_read(&place->request, &place->line,
                                           &place->owner->work->rules, &work->problem);
    buffer_free(&place->line.text);
    const char *body = place->is_request ? field_json(place->request.body) : NULL;
    work->protocol = place->request.protocol;
    bool ok = place->is_request && (body || failure_memory(&work->problem)) &&
              job_prepare(work, body, strlen(body));
    json_object_put(place->request.body);
    place->request.body = NULL;
    if (ok && job_needs_grammar(work))
        job_compile(work, false);
    if (ok && !work->problem.status)
        job_submit(work);
    place->is_prepared = true;
    notify(place);
}

static bool read_undone(batch *work, batch_line *line) {
    while (batch_input_next(&work->input, line))
        if (!batch_ledger_find(work->output.ledger, line->number, &(batch_entry){0}))
            return batch_ledger_check(work->output.ledger, &work->input.fault);
    return false;
}

static void start_next(runner *self, slot *place) {
    batch *work = self->work;
    if (self->has_read_all || self->held_bytes > MAX_HELD_BYTES)
        return;
    if (!read_undone(work, &place->line)) {
        self->has_read_all = true;
        return;
    }
    place->bytes = place->line.text.size;
    place->work = (job){.served = &work->served,
                        .id = system_random(),
                        .notify = notify,
                        .user = place,
                        .defaults = work->defaults};
    place->task = (worker_task){prepare, place, place->bytes > LARGE_LINE_BYTES};
    place->is_used = true;
    self->used++;
    self->held_bytes += place->bytes;
    workers_add(self->helpers, &place->task);
}

static void release(runner *self, slot *place) {
    job_free(&place->work);
    batch_request_free(&place->request);
    place->is_used = false;
    place->is_prepared = false;
    self->used--;
    self->held_bytes -= place->bytes;
}

static bool write_result(runner *self, const slot *place, bool failed, ingle_error *error) {
    batch *work = self->work;
    const failure *problem = &place->work.problem;
    batch_entry entry = {place->line.number, place->line.digest, work->model,
                         failed ? work->failure_settings : work->settings, failed};
    if (failed && problem->status >= 500) { /* the line is not to blame, so the next run tries it */
        ingle_stats stats;
        ingle_model_stats(work->served.model, &stats);
        if (!stats.healthy)
            return error_set(error, INGLE_ERROR_DEVICE, "%s", problem->error.message);
        entry.settings = ~work->failure_settings;
    }
    if (!batch_output_add(&work->output, entry, &place->request.custom_id,
                          place->is_request ? &place->work.output : NULL, problem,
                          place->line.place, error))
        return false;
    if (failed && self->failures++ < SHOWN_FAILURES)
        console_note(STYLE_NOTICE, "Line %" PRIu64 ": %s", place->line.place,
                     problem->error.message);
    work->done++;
    work->usage.prompt_tokens += failed ? 0 : place->work.usage.prompt_tokens;
    work->usage.cached_tokens += failed ? 0 : place->work.usage.cached_tokens;
    work->usage.generated_tokens += place->work.usage.generated_tokens;
    return true;
}

static bool attend(runner *self, slot *place, ingle_error *error) {
    if (place->is_prepared && atomic_exchange(&place->has_news, false)) {
        job_state state = job_pump(&place->work, INFINITY, SIZE_MAX);
        if (state >= JOB_DONE) {
            if (!write_result(self, place, state == JOB_FAILED, error))
                return false;
            release(self, place);
        }
    }
    if (!place->is_used)
        start_next(self, place);
    return true;
}

static bool run_all(runner *self, ingle_error *error) {
    batch *work = self->work;
    uint64_t earlier = work->output.count;
    double start = system_seconds();
    for (;;) {
        for (size_t i = 0; i < self->slot_count; i++)
            if (!attend(self, &self->slots[i], error))
                return false;
        work->seconds = system_seconds() - start;
        if (self->has_read_all && self->used == 0)
            return error_pass(&work->input.fault, error);
        progress_show_requests(work->total, earlier, work->done, work->output.failed,
                               (uint64_t)work->usage.generated_tokens, work->seconds);
        if (console_take_interrupt())
            return error_set(error, INGLE_ERROR_CANCELLED, "stopped");
        wait_for_news(self);
    }
}

bool batch_run(batch *work, ingle_error *error) {
    size_t sequences = (size_t)ingle_model_describe(work->served.model)->sequences;
    runner self = {work, workers_new(error), .slot_count = sequences + MAX(sequences, MIN_QUEUED),
                   .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    self.slots = mem_array(self.slot_count, sizeof *self.slots);
    size_t count = self.slots ? self.slot_count : 0;
    for (size_t i = 0; i < count; i++)
        self.slots[i].owner = &self;
    batch_input_rewind(&work->input);
    bool ok = self.helpers && (self.slots || error_memory(error)) && run_all(&self, error);
    for (size_t i = 0; i < count; i++)
        self.slots[i].work.is_cancelled = true;
    workers_free(self.helpers);
    for (size_t i = 0; i < count; i++) {
        if (self.slots[i].is_used)
            release(&self, &self.slots[i]);
        buffer_free(&self.slots[i].line.text);
    }
    free(self.slots);
    pthread_cond_destroy(&self.changed);
    pthread_mutex_destroy(&self.lock);
    return ok;
}
