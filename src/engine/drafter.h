/* A small model that drafts the next tokens. It has a scheduler and a KV cache of its own, and
 * reads a text only when a draft token is wanted. It samples with the request's own settings and
 * noise, so the closer the two models are, the more often they draw the same token. */
#pragma once

#include "engine/forecast.h"
#include "engine/scheduler.h"

enum { DRAFTER_CLASSES = 4 };

typedef struct drafter_options {
    step_runner runner; /* `submit` is NULL if there is no draft model */
    step_limits limits; /* the engine's, though the context may be shorter */
    scheduler_pace pace;
    int32_t vocab_size;   /* may differ from the engine's in its padding */
    double cost_estimate; /* its step's time, as a share of the engine's */
} drafter_options;

/* The draft model's side of one text. It is paused between steps. */
typedef struct drafter_job {
    scheduler_job job;
    step_output question; /* how to sample the draft token */
    int32_t draft_token;  /* after a step; -1 if it has not got that far */
    int32_t draft_class;  /* by how sure the draft model was of it */
    forecast_odds odds, class_odds[DRAFTER_CLASSES];
    bool is_unfit; /* the draft model cannot work on this text */
} drafter_job;

typedef struct drafter {
    drafter_options options;
    scheduler schedule;
} drafter;

/* How many of the text's tokens the draft model has yet to read, or 0 if it cannot draft. */
int32_t drafter_backlog(const drafter *self, const drafter_job *job, const kv_sequence *text);
/* Keeps no more than the text's first `count` tokens. */
void drafter_rewind(drafter_job *job, int32_t count);

/* The chance that a draft token is right, if those before it are: before it is made, and after. */
double drafter_chance(const drafter_job *job);
double drafter_token_chance(const drafter_job *job);
void drafter_score(drafter_job *job, int32_t draft_class, bool hit);

/* A step: ask for draft tokens; fill `batch` and run it, unless nothing was asked; then collect. */
void drafter_ask(drafter *self, drafter_job *job, const kv_sequence *text,
                 const step_output *question);
bool drafter_plan(drafter *self, step *batch);
void drafter_collect(drafter *self, const step *batch, double seconds);
