/* The small layers between a text's pooled hidden state and its embedding or its score. They run
 * once for each text, on the host. */
#pragma once

#include "checkpoint/checkpoint.h"

enum { READOUT_MAX_STEPS = 24, READOUT_MAX_SIZE = 1 << 16 };

typedef enum readout_kind {
    READOUT_NOTHING,
    READOUT_TANH,
    READOUT_RELU,
    READOUT_GELU,
    READOUT_SILU,
    READOUT_SIGMOID,
    READOUT_LINEAR,
    READOUT_LAYER_NORM,
    READOUT_NORMALIZE, /* to a length of 1 */
} readout_kind;

typedef struct readout_step {
    readout_kind kind;
    int32_t outputs;      /* 0: as many as its inputs */
    const float *weights; /* LINEAR: [outputs][inputs]. LAYER_NORM: the gains */
    const float *bias;    /* or NULL */
    float epsilon;
} readout_step;

typedef struct readout {
    readout_step steps[READOUT_MAX_STEPS];
    int32_t count;
    int32_t inputs, size, widest; /* before the first step, after the last, and after any */
    arena memory;                 /* of the steps' floats */
} readout;

/* Has no steps. */
readout readout_start(int32_t inputs);

/* Errors are sticky, in the checkpoint, whose floats are copied. Names are given in full. */
void readout_add(readout *self, checkpoint *source, readout_step step);
void readout_add_linear(readout *self, checkpoint *source, const char *module, int32_t outputs,
                        bool bias);
void readout_add_layer_norm(readout *self, checkpoint *source, const char *module, bool bias,
                            double epsilon);
/* A linear step with one output: that of row `first`, less that of `second` unless it is negative.
 */
void readout_add_difference(readout *self, checkpoint *source, const weight *matrix,
                            const float *bias, int32_t first, int32_t second);

/* `values` has room for twice `widest`, and begins with the inputs, and then with the results. */
void readout_apply(const readout *self, float *values);

/* Reads rows as floats, unless only sizes are wanted. */
void readout_read_rows(checkpoint *source, const weight *matrix, int32_t first, int32_t count,
                       float *values);
