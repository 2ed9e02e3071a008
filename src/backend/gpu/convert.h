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

/* An op's scale of 0 means 1. */
static inline float gpu_scale_of(float scale) {
    return scale != 0 ? scale : 1;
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
