/* What an op must do in a step, whichever device runs it. */
#pragma once

#include "program/program.h"
#include "program/step.h"

typedef struct op_cost {
    const char *kind;  /* static; the same pointer for all ops of a kind */
    double bytes;      /* of weights, logits and cache, each counted once */
    double operations; /* a multiply and an add count as two; elementwise work is left out */
} op_cost;

uint64_t program_expert_bytes(const program *code);

/* `cache_bytes_per_token` is the device's, for all layers together. */
op_cost program_cost(const program *code, const op *source, const step *batch,
                     uint64_t cache_bytes_per_token);
