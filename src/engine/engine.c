#include "engine/engine.h"

#include "base/error.h"
#include "base/mapping.h"
#include "base/memory.h"
#include "base/system.h"

#if !defined(__wasm__)
#include <signal.h>
#endif

static void destroy_task(engine_task *task) {
    engine_retire(task);
    task_media_free(&task->images);
    free(task->disk.keys);
    pthread_cond_destroy(&task->changed);
    task->type->destroy(task);
}

/* ---- Steps ----------------------------------------------------------------------------------- */

bool engine_fail(engine *self, const ingle_error *error) {
    return self->failure.status == INGLE_OK &&
           error_set(&self->failure, INGLE_ERROR_DEVICE,
                     "the engine has stopped, and the model must be loaded again: %s",
                     error->message);
}

void engine_stop_task(engine_task *task, const ingle_error *error) {
    task->engine->now = system_seconds();
    if (task->abandoned)
        engine_retire(task);
    else
        task->type->stop(task, error);
}

/* Stops the tasks that were cancelled, or all of them once the device has failed. */
static void stop_tasks(engine *self) {
    bool failed = self->failure.status != INGLE_OK;
    if (!failed && !self->has_cancellations)
        return;
    self->has_cancellations = false;
    for (int state = 0; state < JOB_STATE_COUNT; state++)
        ENGINE_EACH_TASK(task, self, (job_state)state) {
            if (failed || task->cancelled || task->abandoned)
                engine_stop_task(task, failed ? &self->failure : NULL);
        }
}

/* Sees to what blocked tasks wait for. Returns whether there is more to do at once. */
static bool attend(engine *self) {
    bool has_more = engine_has_disk(self) && disk_begin_reading(self);
    return (self->options.images.encode && features_attend(self)) || has_more;
}

/* Returns false if there was nothing to do. */
static bool advance(engine *self) {
    bool has_copied = engine_has_disk(self) && disk_transfer(self);
    stop_tasks(self);
    attend(self);
    flight *earlier = self->ahead_of, *next = &self->flights[earlier == self->flights];
    bool is_planned = scheduler_plan(&self->schedule);
    bool has_more = attend(self);
    bool has_started = is_planned && flight_start(next);
    self->ahead_of = NULL;
    bool has_waited = !has_started && self->drafting.head.is_running;
    if (has_waited)
        draft_head_land(self, NULL);
    if (earlier) {
        flight_end(earlier, true);
        stop_tasks(self);
    }
    if (has_started) {
        flight_sample(next);
        if (flight_go_ahead(next))
            self->ahead_of = next;
        else
            flight_end(next, false);
    }
    return is_planned || earlier || has_more || has_copied || has_waited;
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
    while (!self->closing || self->ahead_of || self->drafting.head.is_running ||
           (self->disk && disk_is_busy(self)))
        if (!advance(self))
            pthread_cond_wait(&self->wake, &self->lock);
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

bool engine_start_thread(pthread_t *thread, void *(*run)(void *), engine *self) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = pthread_create(thread, NULL, run, self) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

static bool start_thread(engine *self) {
    return (!self->options.disk.folder || disk_start(self)) &&
           engine_start_thread(&self->thread, engine_main, self);
}

bool engine_wait(engine_task *task, const struct timespec *deadline) {
    pthread_mutex_t *lock = &task->engine->lock;
    return (deadline ? pthread_cond_timedwait(&task->changed, lock, deadline)
                     : pthread_cond_wait(&task->changed, lock)) == 0;
}

#endif

/* ---- The engine ------------------------------------------------------------------------------ */

static void free_memory(engine *self) {
    if (engine_has_disk(self))
        disk_stop(self);
    encoder_stop(self);
    features_free(&self->features);
    pthread_cond_destroy(&self->wake);
    pthread_mutex_destroy(&self->lock);
    scheduler_free(&self->schedule);
    speculation_free(self);
    thread_pool_free(self->maskers);
    for (size_t i = 0; i < COUNT_OF(self->flights); i++)
        flight_free(&self->flights[i]);
    free(self->hidden);
    free(self);
}

static bool allocate(engine *self) {
    const step_limits *limits = &self->options.limits;
    self->hidden =
        mem_array((size_t)limits->logits * (size_t)self->options.hidden_size, sizeof(float));
    if (!self->hidden || !flight_init(&self->flights[0], self) ||
        !flight_init(&self->flights[1], self) ||
        !scheduler_init(&self->schedule, limits, self->options.pace))
        return false;
    if (self->options.most_cached_tokens)
        pool_limit(self->schedule.pools.pages,
                   DIV_UP(self->options.most_cached_tokens, limits->page_size), limits->pages);
    return speculation_init(self);
}

engine *engine_new(const engine_options *options, ingle_error *error) {
    engine *self = mem_array(1, sizeof *self);
    if (!self) {
        (void)error_memory(error);
        return NULL;
    }
    *self = (engine){
        .options = *options, .lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
    encoder_init(&self->encoding, &options->images);
    TAILQ_INIT(&self->features.ready);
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
    bool is_sound =
        !self->options.check_weights || self->options.check_weights(self->options.weights, NULL);
    pthread_mutex_lock(&self->lock);
    *stats = self->totals;
    stats->healthy = is_sound && self->failure.status == INGLE_OK;
    stats->running = schedule->counts[JOB_RUNNING] + schedule->counts[JOB_ENDING];
    stats->waiting = schedule->counts[JOB_WAITING] + schedule->counts[JOB_BLOCKED];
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
                scheduler_claim claim, ingle_error *error) {
    *task = (engine_task){.type = type, .engine = self, .changed = PTHREAD_COND_INITIALIZER};
    engine_lock(task);
    bool ok = error_pass(&self->failure, error) &&
              (scheduler_add(&self->schedule, &task->job, scope, claim) || error_memory(error));
    if (ok && !speculation_add(task)) {
        scheduler_remove(&self->schedule, &task->job);
        ok = error_memory(error);
    }
    engine_unlock(task);
    return ok;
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
    if (task->steps > 0)
        task->abandoned = true;
    else
        destroy_task(task);
    pthread_mutex_unlock(&self->lock);
}

void engine_release(engine_task *task) {
    if (--task->steps == 0 && task->retired)
        features_release(task);
    if (task->abandoned && task->steps == 0)
        destroy_task(task);
    else if (task->abandoned)
        engine_retire(task);
}

bool engine_add_token(engine_task *task, int32_t token) {
    kv_sequence *sequence = &task->job.sequence;
    task->job.is_answering = true;
    if (sequence->tokens[sequence->count - 1] >= 0)
        return kv_sequence_append(sequence, &token, 1);
    sequence->tokens[sequence->count - 1] = token; /* in place of the pending one */
    return true;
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
    if (task->engine->schedule.loading == &task->job) /* others may be waiting for its room */
        pthread_cond_signal(&task->engine->wake);
    if (engine_has_disk(task->engine))
        disk_offer(task, true);
    scheduler_remove(&task->engine->schedule, &task->job);
    speculation_remove(task);
    if (task->steps == 0 || !task->job.image) /* no step reads those that it awaits */
        features_release(task);
    task->retired = true;
}
