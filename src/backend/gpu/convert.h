/* Between the program's and the step's terms and those of forms.h. */
#pragma once

#include "backend/gpu/forms.h"
#include "program/step.h"

#include <float.h>
#include <math.h>

_Static_assert((int)GPU_MAX_TOP == (int)INGLE_MAX_TOP_LOGPROBS, "a result holds every alternative");

static inline gpu_gate gpu_gate_of(op_gate gate) {
    if (gate.kind == GATE_CLAMPED)
        return (gpu_gate){gate.sharpness, 0, gate.limit, 1};
    if (gate.kind == GATE_GELU) { /* as 1 + tanh(x) is 2 sigmoid(2 x) */
        float sharpness = 2 * sqrtf(2 / (float)M_PI);
        return (gpu_gate){sharpness, sharpness * 0.044715f, FLT_MAX};
    }
    return (gpu_gate){1, 0, FLT_MAX, .plain = gate.kind == GATE_SIGMOID};
}

static inline gpu_activation gpu_activation_of(op_activate activate) {
    gpu_gate gelu = gpu_gate_of((op_gate){GATE_GELU});
    switch (activate.kind) {
    case ACTIVATION_SILU:
        return (gpu_activation){GPU_BY_SIGMOID, 1};
    case ACTIVATION_QUICK_GELU:
        return (gpu_activation){GPU_BY_SIGMOID, 1.702f};
    case ACTIVATION_GELU_TANH:
        return (gpu_activation){GPU_BY_SIGMOID, gelu.sharpness, gelu.cubic};
    case ACTIVATION_GELU_ERF:
        return (gpu_activation){GPU_BY_ERF};
    case ACTIVATION_CLAMP:
        return (gpu_activation){GPU_BY_CLAMP, .low = fmaxf(activate.low, -FLT_MAX),
                                .high = fminf(activate.high, FLT_MAX)};
    case ACTIVATION_AFFINE:
        break;
    }
    return (gpu_activation){GPU_BY_AFFINE};
}

typedef struct gpu_affine {
    const float *gain, *bias; /* [column], or NULL */
} gpu_affine;

/* Of a LAYER_NORM or an ACTIVATE. */
static inline gpu_affine gpu_affine_of(const op *source) {
    if (source->kind == OP_LAYER_NORM)
        return (gpu_affine){source->layer_norm.gain, source->layer_norm.bias};
    return source->activate.kind == ACTIVATION_AFFINE
               ? (gpu_affine){source->activate.gain, source->activate.bias}
               : (gpu_affine){0};
}

static inline bool gpu_turns_alike(const op_rope *a, const op_rope *b) {
    return a->frequencies == b->frequencies && a->pairs == b->pairs && a->scale == b->scale &&
           a->axes == b->axes;
}

/* An op's scale of 0 means 1. */
static inline float gpu_scale_of(float scale) {
    return scale != 0 ? scale : 1;
}

/* A program with no EMBED needs no tokens. */
static inline int32_t gpu_token_of(const step *batch, int32_t row) {
    return batch->tokens ? batch->tokens[row] : 0;
}

static inline int32_t gpu_slot_of(const int32_t *pages, int32_t position, int32_t page_size) {
    return pages[position / page_size] * page_size + position % page_size;
}

static inline void gpu_collect(const gpu_result *result, step_output *output) {
    if (output->sampling || result->token < 0)
        output->token = result->token;
    if (output->wants_logprob)
        output->logprob = result->logprob;
    for (int32_t i = 0; i < output->top_count; i++)
        output->top[i] = (ingle_token_value){result->top[i].token, result->top[i].logprob};
}
