/* Speculative decoding: adds draft tokens to a planned step, where they are likely to pay. The step
 * computes a draft token's row too, and that row's result counts if the draft proves to be the very
 * token that the row before it sampled. Drafts live for one step, in rows and pages that are to
 * spare. */
#pragma once

#include "engine/draft_head.h"
#include "engine/drafter.h"
#include "engine/ngram.h"

struct engine;
struct engine_task;

enum { SPECULATION_MAX_DRAFTS = DEPTHS_MOST }; /* for one task in a step */

/* A task's part. */
typedef struct task_drafts {
    ngram_drafter ngram;
    drafter_job model;
    draft_seed head;
    int32_t all_drafted, all_accepted;
    bool is_forced; /* its next token is given, so it takes no drafts */

    /* In the present step. */
    int32_t limit;
    int32_t count;    /* the last tokens of the task's sequence */
    int32_t accepted; /* how many of those, from the first on, were right */
    double chance;    /* that they all are */
    const struct proposer *source;
    uint8_t classes[SPECULATION_MAX_DRAFTS]; /* of the draft model's drafts */
    bool is_chosen;                          /* for the draft model's next step */
} task_drafts;

typedef struct speculation {
    forecast_costs costs;
    drafter model;
    draft_head head;
    size_t turn;            /* in the table of proposers */
    uint64_t forced_random; /* decides forced acceptance */
    double tokens, cost;    /* that the present step is expected to give, and to take */
    double usual_gain;      /* of n-gram drafts in the last few steps, as a share of their speed */
} speculation;

/* These fail only if memory runs out, or the draft model's device fails. All need the lock. */
bool speculation_init(struct engine *core);
void speculation_free(struct engine *core);

bool speculation_add(struct engine_task *task);
void speculation_remove(struct engine_task *task);
/* For when a task's tokens have changed other than by growing, or will not follow its drafts. */
void speculation_forget(struct engine_task *task);

/* Adds drafts to the planned step. Lets go of the lock while the draft model runs `scratch`, so the
 * batch's tasks must be in a step. */
bool speculation_draft(struct engine *core, step *scratch);
/* Drafts follow a token that the host knows, and decide where the step after theirs begins, so
 * neither step can be planned ahead. Returns whether drafts are likely to gain more than the
 * device would lose by waiting for the host. */
bool speculation_is_due(struct engine *core);
/* Sets and returns a task's `accepted`, given its outputs. Needs no lock. */
int32_t speculation_check(struct engine_task *task, const step *batch, const step_output *outputs);
/* Learns from a task's drafts, and takes them off its sequence, whose pages still hold their rows.
 */
void speculation_settle(struct engine_task *task);
