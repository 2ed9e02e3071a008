/* Chooses the rows of each step. Jobs join and leave at any step (continuous batching), and a long
 * prompt is read over several, beside others' decoding (chunked prefill). It knows integers alone:
 * no threads, no clock and no model. */
#pragma once

#include "kv_cache/sequence.h"
#include "program/step.h"

#include <sys/queue.h>

/* How long the prompt rows of one step may take: while answers are streaming, and otherwise. */
#define SCHEDULER_SHARED_SECONDS 0.2
#define SCHEDULER_ALONE_SECONDS 1.5

enum {
    SCHEDULER_MIN_CHUNK = 16,      /* a prompt is not cut finer than this for the sake of time */
    SCHEDULER_MAX_DECODE_ROWS = 8, /* an answer with no more tokens to compute is decoding */
    SCHEDULER_MAX_OVERTAKES = 16,  /* later jobs that may pass one that waits for pages */
};

/* A job that is not running keeps its pages until another needs them. */
typedef enum job_state {
    JOB_PAUSED,
    JOB_WAITING,
    JOB_RUNNING,
    JOB_ENDING, /* its last rows are in a step that has yet to end */
    JOB_STATE_COUNT,
} job_state;

/* A job that is waiting or running must have tokens left to compute whenever a step is planned. */
typedef struct scheduler_job {
    /* The owner's to set. */
    kv_sequence sequence;
    int32_t wanted_from; /* rows from this position on are never cached, and each has an output */
    bool is_answering;   /* somebody is waiting for each token */

    /* The scheduler's. */
    job_state state;
    int32_t rows;          /* in the planned step, from sequence.computed on */
    int32_t cached_tokens; /* that it found in the KV cache when it first ran */
    bool has_started;
    bool has_work_to_lose;
    int32_t rank;      /* prompts go lowest first: the tokens that it, or a follower, has left */
    int32_t overtaken; /* times, since it last ran */
    uint64_t ticket;   /* lower for a job that has been in line longer */
    bool is_holding;   /* it is among the holders */
    TAILQ_ENTRY(scheduler_job) link, holder_link;
} scheduler_job;

/* The time that rows take. Work is counted in rows at position 0. */
typedef struct scheduler_pace {
    double seconds_per_work; /* a guess at first, which measured steps correct */
    double doubling_depth;   /* the position at which attention doubles a row's cost */
} scheduler_pace;

typedef struct scheduler {
    step_limits limits; /* the pages hold a whole context; tokens and logits >= sequences */
    scheduler_pace pace;
    kv_pools pools;
    /* A list for each state, by ticket, so that a long queue adds nothing to the cost of a step. */
    TAILQ_HEAD(scheduler_jobs, scheduler_job) jobs[JOB_STATE_COUNT];
    int32_t counts[JOB_STATE_COUNT];
    struct scheduler_jobs holders; /* not running, with pages: ending, then longest idle first */
    uint64_t tickets;
    uint64_t preemptions;
    int32_t short_steps; /* to come, for the sake of an answer that has only just paused */

    /* The planned step. */
    scheduler_job **batch; /* [limits.sequences] */
    int32_t batch_count;
    int32_t prompt_rows, decode_rows;
    int32_t draft_rows, spare_rows; /* added since it was planned, and that still may be */
    double work;
} scheduler;

/* Fails only if memory runs out. Free it either way. */
bool scheduler_init(scheduler *self, const step_limits *limits, scheduler_pace pace);
void scheduler_free(scheduler *self);

/* Adds a zeroed job, which is paused and has no tokens. */
void scheduler_add(scheduler *self, scheduler_job *job, kv_scope scope);
/* Frees its tokens and releases its pages. */
void scheduler_remove(scheduler *self, scheduler_job *job);
void scheduler_pause(scheduler *self, scheduler_job *job);
/* Puts a paused job at the end of the line. */
void scheduler_resume(scheduler *self, scheduler_job *job);
/* Gives up the job's place in the batch, so that the next step need not wait for its results. */
void scheduler_end(scheduler *self, scheduler_job *job);

/* Plans a step, and returns false if no job is waiting or running. Before the next is planned, the
 * owner of each job in the batch calls kv_sequence_advance for the rows that it keeps. */
bool scheduler_plan(scheduler *self);
/* Adds a token and its row to a job whose planned rows reach its last token, unless there is no
 * row, page, state slot or memory to spare. Nobody is preempted for it. */
bool scheduler_add_draft(scheduler *self, scheduler_job *job, int32_t token);
/* After the step, takes such tokens and rows off again. The job keeps their pages, so that it can
 * append and advance over those that were right; it must then call kv_sequence_rewind. */
void scheduler_drop_drafts(scheduler_job *job, int32_t count);
/* Writes the planned rows into a step, which then has no outputs. */
void scheduler_write_rows(const scheduler *self, step *batch);
/* Learns from the time that a step took, given the `prompt_rows` and `work` of its plan. */
void scheduler_record(scheduler *self, int32_t prompt_rows, double work, double seconds);
