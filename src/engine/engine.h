/* The thread that runs steps, and the tasks that it runs them for.
 *
 * One lock guards the engine and all its tasks. It is never held while a runner works, or while
 * masks or text are made; during that time only the engine's thread touches the tasks in a step.
 *
 * WebAssembly has no threads. There, whoever waits for a task runs the steps, in engine_wait. */
#pragma once

#include "base/thread_pool.h"
#include "engine/disk/disk.h"
#include "engine/features.h"
#include "engine/flight.h"
#include "engine/scheduler.h"
#include "engine/speculation.h"
#include "engine/task_media.h"
#include "models/reading.h"

#include <pthread.h>

typedef struct engine_options {
    step_runner runner;
    step_limits limits;
    scheduler_pace pace;
    int32_t hidden_size;
    int32_t vocab_size;
    void (*on_step)(void *user, const ingle_step_report *report); /* or NULL */
    void *user;
    bool speculates;
    bool works_in_submit; /* a split does, though it has `sample`; so that is a step's time too */
    drafter_options draft;
    draft_head_traits head; /* of the runner's program */
    bool forces_acceptance; /* as in ingle_model_options */
    double forced_acceptance;
    int32_t fixed_depth; /* for tests: 0, or the head always drafts so many, and nothing else any */
    double (*clock)(void); /* for tests: times the steps in place of the system's; or NULL */
    /* NULL, or must succeed after each step for its results to count. Any thread may call it. */
    bool (*check_weights)(const void *weights, ingle_error *error);
    const void *weights;
    int32_t threads; /* the most that make masks beside a device; 0: one for each core */
    encoder_options images;
    disk_options disk;
    /* 0, or how many tokens that nobody holds stay cached before their pages are used again in
     * preference to untouched memory. */
    int32_t most_cached_tokens;
    const text_positions *positions; /* or NULL */
} engine_options;

typedef struct engine_task engine_task;

/* What a kind of task does. The first five are called in this order for each of its steps. */
typedef struct engine_task_type {
    /* Says what is wanted of the row at `position`; returns false if nothing is. The step before
     * may not have ended. */
    bool (*ask)(engine_task *task, int32_t position, step_output *output);
    /* Without the lock, and for several tasks at once: says how to choose an output's token, now
     * that its history is whole. NULL if the task never samples. */
    void (*set_sampling)(engine_task *task, step_output *output);
    /* Likewise, once all its outputs have that: adds their masks. */
    void (*mask)(engine_task *task, step_output *outputs, int32_t count);
    /* Without the lock: reads the results of the rows before position `end`, and then those of the
     * drafts that were right. Returns how many it has used. May be NULL. */
    int32_t (*read)(engine_task *task, const step_output *outputs, int32_t count, int32_t end);
    /* Acts on those. Their rows have been added to the sequence's computed tokens. */
    void (*take)(engine_task *task, const step_output *outputs, int32_t count);
    /* Must call engine_retire. `error` is NULL if the task was cancelled. */
    void (*stop)(engine_task *task, const ingle_error *error);
    /* Frees what the task holds, and the task. */
    void (*destroy)(engine_task *task);
    /* The most tokens that its answer may still get. NULL if it never samples. */
    int32_t (*room)(const engine_task *task);
} engine_task_type;

/* The start of a request or a sequence. */
struct engine_task {
    scheduler_job job;
    const engine_task_type *type;
    struct engine *engine;
    pthread_cond_t changed; /* for the task's owner to wait on */
    bool wants_hidden;      /* its outputs are hidden states, and never logits */
    bool has_grammar;       /* so its masks take a while */
    int32_t steps;          /* that it is in: up to two, and any reading from the disk */
    bool cancelled;
    bool abandoned;      /* by its owner, while in a step */
    bool retired;        /* it has left the scheduler for good */
    int32_t second_text; /* 0, or the position from which its tokens are of the second type */
    task_drafts drafts;
    task_media images;        /* which job.sequence.spans borrows */
    media_features *features; /* NULL, or those that it holds */
    task_disk disk;
};

typedef struct engine {
    engine_options options;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    pthread_t thread;
    bool closing;
    bool has_cancellations; /* that the thread has yet to act on */
    double now;             /* the clock, read once for all the events of a step */
    ingle_error failure;    /* of the device or the weights; no step runs after one */
    scheduler schedule;
    speculation drafting;
    encoder encoding;
    feature_cache features;
    disk_cache *disk; /* or NULL */
    ingle_stats totals;
    flight flights[2];
    flight *ahead_of;     /* NULL, or the step that is running while the next is planned */
    double landed_at;     /* by options.clock: when the last step's results came */
    thread_pool *maskers; /* NULL until several masks are wanted at once */
    float *hidden;        /* [limits.logits][hidden_size] */
} engine;

engine *engine_new(const engine_options *options, ingle_error *error);
/* Every task must have been dropped. Waits for the steps that are running. */
void engine_free(engine *self);
void engine_stats(engine *self, ingle_stats *stats);

/* Sets up a zeroed task, which is paused. Call engine_drop once this has succeeded. */
bool engine_add(engine *self, engine_task *task, const engine_task_type *type, kv_scope scope,
                scheduler_claim claim, ingle_error *error);
/* Has the engine's thread stop the task before the next step. */
void engine_cancel(engine_task *task);
/* Destroys the task: at once, or when the steps that it is in end. It hears of nothing more. */
void engine_drop(engine_task *task);

void engine_lock(engine_task *task);
void engine_unlock(engine_task *task);

/* These need the lock. */
void engine_pause(engine_task *task);
void engine_resume(engine_task *task);
void engine_retire(engine_task *task);
/* On the engine's thread: ends a task with an error, or if that is NULL, as cancelled. */
void engine_stop_task(engine_task *task, const ingle_error *error);
/* Lets go of the lock until the task may have changed. Returns false once `deadline`, which is on
 * CLOCK_REALTIME or NULL, has passed. */
bool engine_wait(engine_task *task, const struct timespec *deadline);
/* Adds the token that a task has sampled to its sequence. Fails only if memory runs out. */
bool engine_add_token(engine_task *task, int32_t token);
/* Ends a task's part in a step, and destroys it if it was waiting for that. */
void engine_release(engine_task *task);

/* Stops the engine for good, and returns false. Needs the lock. */
bool engine_fail(engine *self, const ingle_error *error);
/* The thread blocks signals, so that they interrupt the program's own threads. */
bool engine_start_thread(pthread_t *thread, void *(*run)(void *), engine *self);

static inline bool engine_has_disk(const engine *self) {
    return DISK_CACHE_IS_BUILT && self->disk;
}

/* The task at a place in the planned step. */
static inline engine_task *engine_batch_task(const engine *self, int32_t index) {
    return (engine_task *)self->schedule.batch[index];
}

/* As scheduler_next. */
static inline engine_task *engine_next_task(const engine *self, job_state state,
                                            const engine_task *task) {
    return (engine_task *)scheduler_next(&self->schedule, state, task ? &task->job : NULL);
}

// NOLINTBEGIN(*-macro-parentheses)
/* The body may move the task to another state, or end it. */
#define ENGINE_EACH_TASK(task, core, state)                               \
    for (engine_task *task = engine_next_task(core, state, NULL), *later; \
         task && (later = engine_next_task(core, state, task), true); task = later)
// NOLINTEND(*-macro-parentheses)

/* The error for an output whose token is -1. */
void engine_error_not_finite(ingle_error *error);
