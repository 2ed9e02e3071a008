/* Divides the engine between shares, by the tokens that each has been served. A share that joins
 * starts level with the one that has had most, so nothing is earned by being idle. Part of the
 * scheduler: it orders shares and chooses among their jobs, and moves none. */
#pragma once

#include "engine/scheduler.h"

/* The tokens that a place in the batch counts for, and so the least that a share gets in its turn
 * when there are too few places for each to have one. */
enum { FAIRNESS_SLICE = 256 };

/* Counts a further job in a share. NULL if memory runs out. */
scheduler_share *fairness_join(scheduler *self, uint64_t id);
/* Frees the shares that have no jobs. */
void fairness_tidy(scheduler *self);

/* Whether a share has a better claim than another to a place and pages; to the rows for prompts. */
bool fairness_gets_place_first(const scheduler_share *share, const scheduler_share *other);
bool fairness_gets_rows_first(const scheduler_share *share, const scheduler_share *other);

/* The running job that gives up its pages when another must grow. */
scheduler_job *fairness_last_running(const scheduler *self);
/* Takes the `candidate` with the best claim from its share; in a full batch, only one that has the
 * right to another share's place. NULL if there is none. */
scheduler_job *fairness_next_candidate(scheduler *self);
/* Sets each share's `yielding`: how many of its last running jobs must make way, so that a waiting
 * job has a place and what is `needed`. Returns false if it has no right to that many. */
bool fairness_choose_yielding(scheduler *self, const scheduler_job *job, kv_amount needed);

/* Counts the tokens of the planned step, whose batch still has the jobs that got no rows. */
void fairness_charge(scheduler *self);
/* Counts an image that the encoder has begun. Others may have as many rows before the share's next.
 */
void fairness_charge_encoding(scheduler *self, scheduler_share *share, int32_t rows);
