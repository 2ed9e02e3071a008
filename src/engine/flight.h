/* A step, from its plan to its results.
 *
 * If the runner overlaps steps, the host is a stage ahead of the device. While step n + 1 runs its
 * layers, the host reads the results of step n, has step n + 1 sample, and plans and submits step
 * n + 2. So tokens are always sampled in full knowledge of the text before them. All that a plan
 * assumes is that each answer goes on, by a token that the device will know; if one has ended
 * instead, its row is ignored. A device runs steps in order, so pages and states may be published,
 * released and taken again as soon as the step that writes them has been submitted.
 *
 * All but the first two functions need the engine's lock, and let go of it for a while. */
#pragma once

#include "program/step.h"

struct engine;
struct engine_task;

/* A task's part in a step. */
typedef struct flight_part {
    struct engine_task *task;
    int32_t end; /* the position after its rows, were there no drafts */
    int32_t drafts;
    int32_t first_output, output_count;
    int32_t used_outputs;
} flight_part;

typedef struct flight {
    struct engine *core;
    step batch;
    flight_part *parts; /* [batch.sequence_count] */
    step_row *rows;     /* for `batch`; NULL unless the model has images or a table of positions */
    ingle_step_report report;
    double work;         /* as the scheduler counts it */
    double planned_at;   /* by the system's clock */
    double submitted_at; /* by the engine's */
    double host_seconds; /* that submitting took */
    int32_t head_depth;  /* the drafts that a draft head was to make for each of its answers */
    bool is_followed;    /* by that head's step, before its results came */
} flight;

/* Fails only if memory runs out. Free it either way. */
bool flight_init(flight *self, struct engine *core);
void flight_free(flight *self);

/* Takes up the step that the scheduler has planned, and starts it unless its runner needs to know
 * how to sample. Fails, and stops the engine, if the draft model's device does. */
bool flight_start(flight *self);
/* Starts the rest. The step before must have ended. */
void flight_sample(flight *self);
/* Whether another step may be submitted before it has ended. */
bool flight_can_overlap(const flight *self);
/* Brings the sequences to where the step will leave them, so that the next can be planned before it
 * has ended. Returns false, having done nothing, if that needs its results. */
bool flight_go_ahead(flight *self);
/* Waits for the results, and hands them to the tasks. `went_ahead` is what the last returned. */
void flight_end(flight *self, bool went_ahead);

/* Runs a step of the draft model or a draft head. Fails as flight_start does. */
bool flight_run_draft(struct engine *core, step_runner runner, step *batch, double *seconds);
