/* The thread that runs steps, and the tasks that it runs them for.
 *
 * One lock guards the engine and all its tasks. It is never held while a step runs; during that
 * time the runner reads the tokens and pages of the tasks in the step, and nobody changes them.
 *
 * WebAssembly has no threads. There, whoever waits for a task runs the steps, in engine_wait. */
#pragma once

#include "engine/scheduler.h"
#include "engine/speculation.h"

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
    drafter_options draft;
    double (*clock)(void); /* for tests: times the steps in place of the system's; or NULL */
    /* NULL, or must succeed after each step for its results to count. Any thread may call it. */
    bool (*check_weights)(const void *weights, ingle_error *error);
    const void *weights;
} engine_options;

typedef struct engine_task engine_task;

/* What a kind of task does. All but `mask` are called with the lock held. */
typedef struct engine_task_type {
    /* Says what is wanted of the row at `position`; returns false if nothing is. */
    bool (*ask)(engine_task *task, int32_t position, step_output *output);
    /* Takes the results, in order. The rows have been added to the sequence's computed tokens. */
    void (*take)(engine_task *task, const step_output *outputs, int32_t count);
    /* Must call engine_retire. `error` is NULL if the task was cancelled. */
    void (*stop)(engine_task *task, const ingle_error *error);
    /* Frees what the task holds, and the task. */
    void (*destroy)(engine_task *task);
    /* The most tokens that its answer may still get. NULL if the task cannot take drafts. */
    int32_t (*room)(const engine_task *task);
    /* Adds masks to the outputs that it asked for, just before the step runs. May be NULL. */
    void (*mask)(engine_task *task, step_output *outputs, int32_t count);
} engine_task_type;

/* The start of a request or a sequence. */
struct engine_task {
    scheduler_job job;
    const engine_task_type *type;
    struct engine *engine;
    pthread_cond_t changed; /* for the task's owner to wait on */
    bool wants_hidden;      /* its outputs are hidden states, and never logits */
    bool in_step;
    bool cancelled;
    bool abandoned; /* by its owner, while in a step */
    bool retired;   /* it has left the scheduler for good */
    int32_t first_output, output_count;
    task_drafts drafts;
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
    ingle_stats totals;
    step batch;
    float *hidden; /* [limits.logits][hidden_size] */
} engine;

engine *engine_new(const engine_options *options, ingle_error *error);
/* Every task must have been dropped. Waits for the step that is running. */
void engine_free(engine *self);
void engine_stats(engine *self, ingle_stats *stats);

/* Sets up a zeroed task, which is paused. Call engine_drop once this has succeeded. */
bool engine_add(engine *self, engine_task *task, const engine_task_type *type, kv_scope scope,
                ingle_error *error);
/* Has the engine's thread stop the task before the next step. */
void engine_cancel(engine_task *task);
/* Destroys the task: at once, or when the step that it is in ends. It hears of nothing more. */
void engine_drop(engine_task *task);

void engine_lock(engine_task *task);
void engine_unlock(engine_task *task);

/* These need the lock. */
void engine_pause(engine_task *task);
void engine_resume(engine_task *task);
void engine_retire(engine_task *task);
/* Lets go of the lock until the task may have changed. Returns false once `deadline`, which is on
 * CLOCK_REALTIME or NULL, has passed. */
bool engine_wait(engine_task *task, const struct timespec *deadline);
/* Runs `batch` on the draft model, letting go of the lock meanwhile. */
bool engine_run_draft(engine *self, double *seconds);

/* The task at a place in the planned step. */
static inline engine_task *engine_batch_task(const engine *self, int32_t index) {
    return (engine_task *)self->schedule.batch[index];
}

/* The error for an output whose token is -1. */
void engine_error_not_finite(ingle_error *error);
