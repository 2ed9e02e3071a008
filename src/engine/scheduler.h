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
    SCHEDULER_MIN_LOAD = 64,       /* tokens for which a job waits for the disk while others run */
    SCHEDULER_MAX_PASSES = 64,     /* by more urgent jobs, after which the oldest goes first */
};

/* A job that is not running keeps its pages until another needs them. */
typedef enum job_state {
    JOB_PAUSED,
    JOB_BLOCKED, /* until its owner has fetched what its next rows need; it keeps its turn */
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
    int32_t image;       /* the one in sequence.spans whose features are at hand, or 0 */
    int32_t stored;      /* so many of its tokens can be loaded into the prefix cache */

    /* The scheduler's. */
    struct scheduler_share *share;
    int32_t priority; /* within that, lowest first */
    job_state state;
    int32_t rows;         /* in the planned step, from sequence.computed on */
    int32_t further_rows; /* after those, which finish a two-way span and are then dropped */
    int32_t awaited_item; /* if it is blocked: the one that it lacked, whatever it has lost since */
    int32_t rows_at_start; /* that it had to compute when it last got its place */
    int32_t charged;       /* the position up to which its share has been charged */
    int32_t cached_tokens; /* that it found in the KV cache when it first ran */
    bool has_started;
    bool has_work_to_lose;
    bool has_loaded; /* since it last ran; it may not again, or two could evict each other for ever
                      */
    int32_t rank;    /* prompts go lowest first: the tokens that it, or a follower, has left */
    int32_t overtaken; /* times, since it last ran */
    uint64_t ticket;   /* lower for a job that has been in line longer */
    bool is_holding;   /* it is among the holders */
    TAILQ_ENTRY(scheduler_job) link, holder_link;
} scheduler_job;

TAILQ_HEAD(scheduler_jobs, scheduler_job);

/* The jobs of one user: see fairness.h. */
typedef struct scheduler_share {
    uint64_t id;
    /* A list for each state, by priority and ticket, so that a long queue adds nothing to the cost
     * of a step. */
    struct scheduler_jobs jobs[JOB_STATE_COUNT];
    int32_t counts[JOB_STATE_COUNT], job_count;
    int64_t served, joined_at; /* tokens, and what that count began at */
    uint64_t ticket;           /* lower for a share that joined earlier */
    int64_t encoder_turn;      /* lower for a share whose next image is encoded sooner */
    int32_t passes;            /* of its less urgent jobs */
    TAILQ_ENTRY(scheduler_share) link;

    /* While a step is planned. */
    scheduler_job *candidate; /* the next to be tried */
    scheduler_job *unfit;     /* the first that did not fit */
    int32_t refusals;
    int32_t yielding; /* its last running jobs, back to `last_yielding` */
    scheduler_job *last_yielding;
    bool is_passed_over; /* it has prompts, and they got no rows */
} scheduler_share;

/* Whose turn a job takes. */
typedef struct scheduler_claim {
    uint64_t share;
    int32_t priority;
} scheduler_claim;

/* The time that rows take. Work is counted in rows at position 0. */
typedef struct scheduler_pace {
    double seconds_per_work; /* a guess at first, which measured steps correct */
    double doubling_depth;   /* the position at which attention doubles a row's cost */
} scheduler_pace;

typedef struct scheduler {
    /* The pages hold a whole context; tokens - span_tokens and logits >= sequences. */
    step_limits limits;
    scheduler_pace pace;
    kv_pools pools;
    TAILQ_HEAD(, scheduler_share) shares;
    int64_t most_served;  /* of any share so far */
    int64_t encoded_rows; /* of all shares' images */
    int32_t counts[JOB_STATE_COUNT];
    struct scheduler_jobs holders; /* not running, with pages: ending, then longest idle first */
    uint64_t tickets;
    uint64_t preemptions;
    int32_t short_steps; /* to come, for the sake of an answer that has only just paused */
    bool has_blocked;    /* a job, since the owner last cleared this */
    /* NULL, or the job that is blocked while its stored tokens are loaded, and the room kept for
     * it. */
    scheduler_job *loading;
    kv_amount reserved;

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

/* Adds a zeroed job, which is paused and has no tokens. Fails only if memory runs out. */
bool scheduler_add(scheduler *self, scheduler_job *job, kv_scope scope, scheduler_claim claim);
/* Frees its tokens and releases its pages. */
void scheduler_remove(scheduler *self, scheduler_job *job);
void scheduler_pause(scheduler *self, scheduler_job *job);
/* Puts a paused job at the end of the line. */
void scheduler_resume(scheduler *self, scheduler_job *job);
/* Gives up the job's place in the batch, so that the next step need not wait for its results. */
void scheduler_end(scheduler *self, scheduler_job *job);
/* `awaited` is the image that it waits for, or 0. */
void scheduler_block(scheduler *self, scheduler_job *job, int32_t awaited);
void scheduler_unblock(scheduler *self, scheduler_job *job);

/* The jobs in a state, share by share: the first if `job` is NULL, and NULL after the last. */
scheduler_job *scheduler_next(const scheduler *self, job_state state, const scheduler_job *job);
/* Whether a job has a better claim to a place than another. */
bool scheduler_precedes(const scheduler_job *job, const scheduler_job *other);

/* The image whose features the job needs next, or 0. It is blocked rather than started without. */
static inline int32_t scheduler_next_item(const scheduler_job *job) {
    const kv_span *span = spans_from(&job->sequence.spans, job->sequence.computed);
    return span ? span->image : 0;
}

static inline int32_t scheduler_tokens_left(const scheduler_job *job) {
    return job->sequence.count - job->sequence.computed;
}

/* Plans a step, and returns false if no job can run. Before the next is planned, the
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
