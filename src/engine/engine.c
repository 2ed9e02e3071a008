#include "engine/engine.h"

#include "base/error.h"
#include "base/mapping.h"
#include "base/memory.h"
#include "base/system.h"

#if !defined(__wasm__)
#include <signal.h>
#endif

static engine_task *task_of(scheduler_job *job) {
    return (engine_task *)job;
}

static void destroy_task(engine_task *task) {
    engine_retire(task);
    pthread_cond_destroy(&task->changed);
    task->type->destroy(task);
}

/* ---- A step ---------------------------------------------------------------------------------- */

static void add_outputs(engine *self, engine_task *task, const step_sequence *rows) {
    step *batch = &self->batch;
    task->first_output = batch->output_count;
    int32_t end = rows->position + rows->row_count;
    for (int32_t position = MAX(rows->position, task->job.wanted_from); position < end;
         position++) {
        step_output *output = &batch->outputs[batch->output_count];
        *output = (step_output){.row = rows->first_row + position - rows->position,
                                .history = task->job.sequence.tokens,
                                .history_count = position + 1};
        if (task->wants_hidden)
            output->hidden =
                self->hidden + (ptrdiff_t)batch->output_count * self->options.hidden_size;
        batch->output_count += task->type->ask(task, position, output);
    }
    task->output_count = batch->output_count - task->first_output;
}

static void build_step(engine *self) {
    step *batch = &self->batch;
    scheduler_write_rows(&self->schedule, batch);
    for (int32_t i = 0; i < batch->sequence_count; i++)
        if (!engine_batch_task(self, i)->wants_hidden)
            add_outputs(self, engine_batch_task(self, i), &batch->sequences[i]);
    batch->logits_count = batch->output_count;
    for (int32_t i = 0; i < batch->sequence_count; i++)
        if (engine_batch_task(self, i)->wants_hidden)
            add_outputs(self, engine_batch_task(self, i), &batch->sequences[i]);
}

static void add_masks(engine *self) {
    for (int32_t i = 0; i < self->batch.sequence_count; i++) {
        engine_task *task = engine_batch_task(self, i);
        if (task->type->mask)
            task->type->mask(task, self->batch.outputs + task->first_output, task->output_count);
    }
}

static double read_clock(const engine *self) {
    return self->options.clock ? self->options.clock() : system_seconds();
}

static bool run_timed(engine *self, step_runner runner, double *seconds, ingle_error *error) {
    double start = read_clock(self);
    bool ok = step_run(runner, &self->batch, error);
    *seconds = read_clock(self) - start;
    return ok;
}

static bool has_sound_weights(const engine *self, ingle_error *error) {
    return !self->options.check_weights ||
           self->options.check_weights(self->options.weights, error);
}

static bool fail(engine *self, const ingle_error *error) {
    return error_set(&self->failure, INGLE_ERROR_DEVICE,
                     "the engine has stopped, and the model must be loaded again: %s",
                     error->message);
}

bool engine_run_draft(engine *self, double *seconds) {
    ingle_error error = {0};
    self->batch.op_seconds = NULL; /* a profile is of the other program's ops */
    pthread_mutex_unlock(&self->lock);
    bool ok = run_timed(self, self->options.draft.runner, seconds, &error);
    pthread_mutex_lock(&self->lock);
    return ok || fail(self, &error);
}

/* Lets go of the lock for as long as a device works. */
static bool run_step(engine *self) {
    const engine_options *options = &self->options;
    scheduler *schedule = &self->schedule;
    for (int32_t i = 0; i < schedule->batch_count; i++)
        engine_batch_task(self, i)->in_step = true;
    double start = system_seconds(), device_seconds;
    if (!speculation_draft(self))
        return false;
    build_step(self);
    ingle_step_report report = {.sequences = schedule->batch_count,
                                .prompt_tokens = schedule->prompt_rows,
                                .decode_tokens = schedule->decode_rows,
                                .drafted_tokens = schedule->draft_rows,
                                .waiting = schedule->counts[JOB_WAITING]};
    ingle_error error = {0};
    pthread_mutex_unlock(&self->lock);
    add_masks(self);
    bool ok = run_timed(self, options->runner, &device_seconds, &error);
    ok = has_sound_weights(self, &error) && ok;
    report.seconds = system_seconds() - start;
    report.accepted_tokens = ok ? speculation_check(self) : 0;
    if (ok && options->on_step)
        options->on_step(options->user, &report);
    pthread_mutex_lock(&self->lock);
    self->now = start + report.seconds;
    if (!ok)
        return fail(self, &error);
    self->totals.steps++;
    scheduler_record(schedule, device_seconds);
    speculation_settle(self, device_seconds);
    return true;
}

/* The row of each draft that was right is handed over as if it had had a step of its own, so an
 * answer ends or pauses just where it would have without drafts. */
static void hand_over(engine *self, engine_task *task, int32_t drafts) {
    const step_output *outputs = self->batch.outputs + task->first_output;
    task->type->take(task, outputs, task->output_count - drafts);
    if (drafts == 0)
        return;
    kv_sequence *sequence = &task->job.sequence;
    for (int32_t i = 1;
         i <= task->drafts.accepted && !task->retired && task->job.state == JOB_RUNNING; i++) {
        kv_sequence_advance(sequence, 1);
        task->type->take(task, outputs + i, 1);
    }
    kv_sequence_rewind(sequence, sequence->computed);
}

static void end_step(engine *self, bool succeeded) {
    for (int32_t i = 0; i < self->schedule.batch_count; i++) {
        engine_task *task = engine_batch_task(self, i);
        task->in_step = false;
        if (succeeded)
            kv_sequence_advance(&task->job.sequence, task->job.rows);
        if (task->abandoned)
            destroy_task(task);
        else if (succeeded)
            hand_over(self, task, self->batch.sequences[i].row_count - task->job.rows);
    }
}

/* Stops the tasks that were cancelled, or all of them once the device has failed. */
static void stop_tasks(engine *self) {
    bool failed = self->failure.status != INGLE_OK;
    if (!failed && !self->has_cancellations)
        return;
    self->has_cancellations = false;
    self->now = system_seconds();
    for (int state = 0; state < JOB_STATE_COUNT; state++)
        for (scheduler_job *job = TAILQ_FIRST(&self->schedule.jobs[state]), *next; job;
             job = next) {
            next = TAILQ_NEXT(job, link);
            engine_task *task = task_of(job);
            if (failed || task->cancelled)
                task->type->stop(task, failed ? &self->failure : NULL);
        }
}

/* Returns false if there was no step to run. */
static bool advance(engine *self) {
    stop_tasks(self);
    if (!scheduler_plan(&self->schedule))
        return false;
    end_step(self, run_step(self));
    return true;
}

/* ---- Who runs the steps ---------------------------------------------------------------------- */

#if defined(__wasm__)

static bool start_thread(__attribute__((unused)) engine *self) {
    return true;
}

/* Any deadline counts as passed after one step, so that the caller can look for a cancellation. */
bool engine_wait(engine_task *task, const struct timespec *deadline) {
    return advance(task->engine) && !deadline;
}

#else

static void *engine_main(void *argument) {
    engine *self = argument;
    mapping_prepare_thread();
    pthread_mutex_lock(&self->lock);
    while (!self->closing)
        if (!advance(self))
            pthread_cond_wait(&self->wake, &self->lock);
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

/* The thread blocks signals, so that they interrupt the program's own threads. */
static bool start_thread(engine *self) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = pthread_create(&self->thread, NULL, engine_main, self) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

bool engine_wait(engine_task *task, const struct timespec *deadline) {
    pthread_mutex_t *lock = &task->engine->lock;
    return (deadline ? pthread_cond_timedwait(&task->changed, lock, deadline)
                     : pthread_cond_wait(&task->changed, lock)) == 0;
}

#endif

/* ---- The engine ------------------------------------------------------------------------------ */

static void free_memory(engine *self) {
    scheduler_free(&self->schedule);
    speculation_free(self);
    free(self->batch.tokens);
    free(self->batch.saves);
    free(self->batch.sequences);
    free(self->batch.outputs);
    free(self->hidden);
    free(self);
}

static bool allocate(engine *self) {
    const step_limits *limits = &self->options.limits;
    step *batch = &self->batch;
    batch->tokens = mem_array((size_t)limits->tokens, sizeof *batch->tokens);
    batch->saves = mem_array((size_t)limits->tokens, sizeof *batch->saves);
    batch->sequences = mem_array((size_t)limits->sequences, sizeof *batch->sequences);
    batch->outputs = mem_array((size_t)limits->logits, sizeof *batch->outputs);
    self->hidden =
        mem_array((size_t)limits->logits * (size_t)self->options.hidden_size, sizeof(float));
    return batch->tokens && batch->saves && batch->sequences && batch->outputs && self->hidden &&
           scheduler_init(&self->schedule, limits, self->options.pace) && speculation_init(self);
}

engine *engine_new(const engine_options *options, ingle_error *error) {
    engine *self = mem_array(1, sizeof *self);
    if (!self) {
        (void)error_memory(error);
        return NULL;
    }
    *self = (engine){
        .options = *options, .lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
    if (!allocate(self))
        (void)error_memory(error);
    else if (!start_thread(self))
        error_write(error, INGLE_ERROR_MEMORY, "cannot start the engine's thread");
    else
        return self;
    free_memory(self);
    return NULL;
}

void engine_free(engine *self) {
    if (!self)
        return;
    pthread_mutex_lock(&self->lock);
    self->closing = true;
    pthread_cond_signal(&self->wake);
    pthread_mutex_unlock(&self->lock);
    pthread_join(self->thread, NULL);
    pthread_cond_destroy(&self->wake);
    pthread_mutex_destroy(&self->lock);
    free_memory(self);
}

static ingle_pool_stats use_of(const page_pool *pool) {
    if (!pool)
        return (ingle_pool_stats){0};
    return (ingle_pool_stats){pool_size(pool), pool_size(pool) - pool_available(pool),
                              pool_cached(pool)};
}

void engine_stats(engine *self, ingle_stats *stats) {
    const scheduler *schedule = &self->schedule;
    const kv_pools *pools = &schedule->pools;
    bool is_sound = has_sound_weights(self, NULL);
    pthread_mutex_lock(&self->lock);
    *stats = self->totals;
    stats->healthy = is_sound && self->failure.status == INGLE_OK;
    stats->running = schedule->counts[JOB_RUNNING];
    stats->waiting = schedule->counts[JOB_WAITING];
    stats->page_size = schedule->limits.page_size;
    stats->pages_total = schedule->limits.pages;
    stats->pages_used = stats->pages_total - pool_available(pools->pages);
    stats->pages_cached = pool_cached(pools->pages);
    stats->pages_free = stats->pages_total - stats->pages_used - stats->pages_cached;
    stats->window_pages = use_of(pools->swa_pages);
    stats->states = use_of(pools->states);
    stats->preemptions = schedule->preemptions;
    pthread_mutex_unlock(&self->lock);
}

void engine_error_not_finite(ingle_error *error) {
    error_write(error, INGLE_ERROR_FORMAT,
                "the model gave values that are NaN or infinite; its weights may be damaged, "
                "so try another copy of the checkpoint");
}

/* ---- Tasks ----------------------------------------------------------------------------------- */

bool engine_add(engine *self, engine_task *task, const engine_task_type *type, kv_scope scope,
                ingle_error *error) {
    *task = (engine_task){.type = type, .engine = self, .changed = PTHREAD_COND_INITIALIZER};
    engine_lock(task);
    bool healthy = error_pass(&self->failure, error);
    if (healthy) {
        scheduler_add(&self->schedule, &task->job, scope);
        speculation_add(task);
    }
    engine_unlock(task);
    return healthy;
}

void engine_cancel(engine_task *task) {
    engine_lock(task);
    task->cancelled = task->engine->has_cancellations = true;
    pthread_cond_signal(&task->engine->wake);
    engine_unlock(task);
}

void engine_drop(engine_task *task) {
    engine *self = task->engine;
    pthread_mutex_lock(&self->lock);
    if (task->in_step)
        task->abandoned = true;
    else
        destroy_task(task);
    pthread_mutex_unlock(&self->lock);
}

void engine_lock(engine_task *task) {
    pthread_mutex_lock(&task->engine->lock);
}

void engine_unlock(engine_task *task) {
    pthread_mutex_unlock(&task->engine->lock);
}

void engine_pause(engine_task *task) {
    scheduler_pause(&task->engine->schedule, &task->job);
}

void engine_resume(engine_task *task) {
    scheduler_resume(&task->engine->schedule, &task->job);
    pthread_cond_signal(&task->engine->wake);
}

void engine_retire(engine_task *task) {
    if (task->retired)
        return;
    scheduler_remove(&task->engine->schedule, &task->job);
    speculation_remove(task);
    task->retired = true;
}
