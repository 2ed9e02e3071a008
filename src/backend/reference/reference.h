/* The oracle for every other back end: each op by itself, in plain float32. */
#pragma once

#include "backend/backend.h"
#include "base/thread_pool.h"

/* What one thread works in. */
typedef struct reference_room {
    void *scratch;             /* for reading a row of weights */
    float *weights;            /* that row */
    float *values;             /* for an expert's or a DeltaNet's results on their way */
    float *scores;             /* [context] */
    float *adjusted;           /* [vocabulary]: logits after the bias and the penalties */
    int32_t *counts;           /* [vocabulary], all zero between uses */
    ingle_token_value *ranked; /* [vocabulary] */
} reference_room;

typedef struct reference_cache {
    float *slots; /* [pages][page_size][every head's key, then any head's value] */
    size_t bytes;
} reference_cache;

typedef struct reference {
    backend base;
    thread_pool *workers;
    const program *code;
    step_limits limits;
    buffer_place *places;
    arena memory; /* holds the arrays below */
    float *activations;
    reference_cache *caches;
    reference_cache *states; /* each is [slot][matrices, then inputs [tap][channel]] */
    reference_room *rooms;   /* [threads] */
} reference;

/* One op in one step. */
typedef struct reference_job {
    const reference *device;
    const op *action;
    step *batch;
} reference_job;

static inline float *reference_row(const reference_job *work, view part, int32_t row) {
    buffer_place place = work->device->places[part.buffer];
    return work->device->activations + place.offset + (size_t)row * place.stride + part.column;
}

/* Of the sequence that a row of the op's output is for. */
int32_t reference_adapter(const reference_job *work, int32_t row);
float reference_dot(const float *a, const float *b, int32_t count);
float reference_gate(op_gate gate, float opening, float value);

/* mixers.c. Each says how many of a room's `values` it needs. */
void reference_heads(const reference_job *work, int32_t row, reference_room *room);
size_t reference_experts_floats(const op *action);
void reference_experts(const reference_job *work, int32_t row, reference_room *room);
size_t reference_delta_net_floats(const program_state *shape);
void reference_delta_net(const reference_job *work, const step_sequence *sequence,
                         reference_room *room);

/* encoding.c */
void reference_supply(const reference_job *work, int32_t row);
void reference_layer_norm(const reference_job *work, int32_t row);
void reference_activate(const reference_job *work, int32_t row);
void reference_merge(const reference_job *work, int32_t row);

/* nearby.c */
void reference_nearby(const reference_job *work, const step_sequence *sequence);

void reference_run_op(const reference *device, const op *action, step *batch);

/* Fills in an output's results. */
void reference_sample(step_output *output, const float *logits, int32_t count,
                      reference_room *room);
