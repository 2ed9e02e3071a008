/* The oracle for every other back end: each op by itself, in plain float32. */
#pragma once

#include "backend/backend.h"
#include "base/team.h"

/* What one thread works in. */
typedef struct reference_room {
    void *scratch;             /* for reading a row of weights */
    float *weights;            /* that row */
    float *scores;             /* [context] */
    float *adjusted;           /* [vocabulary]: logits after the bias and the penalties */
    int32_t *counts;           /* [vocabulary], all zero between uses */
    ingle_token_value *ranked; /* [vocabulary] */
} reference_room;

typedef struct reference_cache {
    float *slots; /* [pages][page_size][every head's key, then every head's value] */
    size_t bytes;
} reference_cache;

typedef struct reference {
    backend base;
    team *workers;
    const program *code;
    int32_t page_size;
    buffer_place *places;
    arena memory; /* holds the arrays below */
    float *activations;
    reference_cache *caches;
    reference_room *rooms; /* [threads] */
} reference;

void reference_run_op(const reference *device, const op *action, step *batch);

/* Fills in an output's results. */
void reference_sample(step_output *output, const float *logits, int32_t count,
                      reference_room *room);
