/* The ops of encoders, and the one that brings their results into a language model. */
#include "backend/reference/reference.h"

#include <math.h>

void reference_supply(const reference_job *work, int32_t row) {
    const op *action = work->action;
    const float *supplied = work->batch->rows ? work->batch->rows[row].supplied : NULL;
    float *output = reference_row(work, action->output, row);
    for (int32_t i = 0; supplied && i < action->output.width; i++)
        output[i] = (action->supply.adds ? output[i] : 0) + supplied[action->supply.column + i];
}

void reference_layer_norm(const reference_job *work, int32_t row) {
    op_layer_norm settings = work->action->layer_norm;
    int32_t width = work->action->input.width;
    const float *input = reference_row(work, work->action->input, row);
    float *output = reference_row(work, work->action->output, row);
    double mean = 0, variance = 0;
    for (int32_t i = 0; i < width; i++)
        mean += (double)input[i] / width;
    for (int32_t i = 0; i < width; i++)
        variance += (input[i] - mean) * (input[i] - mean) / width;
    double scale = 1 / sqrt(variance + settings.epsilon);
    for (int32_t i = 0; i < width; i++)
        output[i] = (float)((input[i] - mean) * scale) * settings.gain[i] + settings.bias[i];
}

static float activation(const op_activate *settings, int32_t column, float x) {
    switch (settings->kind) {
    case ACTIVATION_SILU:
        return x / (1 + expf(-x));
    case ACTIVATION_QUICK_GELU:
        return x / (1 + expf(-1.702f * x));
    case ACTIVATION_GELU_TANH:
        return reference_gate((op_gate){GATE_GELU}, x, 1);
    case ACTIVATION_GELU_ERF:
        return x * (1 + erff(x * (float)M_SQRT1_2)) / 2;
    case ACTIVATION_CLAMP:
        return x < settings->low ? settings->low : x > settings->high ? settings->high : x;
    case ACTIVATION_AFFINE:
        break;
    }
    return x * settings->gain[column] + settings->bias[column];
}

void reference_activate(const reference_job *work, int32_t row) {
    const float *input = reference_row(work, work->action->input, row);
    float *output = reference_row(work, work->action->output, row);
    for (int32_t i = 0; i < work->action->input.width; i++)
        output[i] = activation(&work->action->activate, i, input[i]);
}

void reference_merge(const reference_job *work, int32_t row) {
    const op *action = work->action;
    op_merge settings = action->merge;
    int32_t width = action->input.width;
    float *output = reference_row(work, action->output, row);
    for (int32_t at = 0; at < settings.rows; at++) {
        const float *input = reference_row(work, action->input, work->batch->outputs[row].row + at);
        for (int32_t i = 0; i < width; i++)
            if (settings.averages)
                output[i] = (at ? output[i] : 0) + input[i] / (float)settings.rows;
            else
                output[at * width + i] = input[i];
    }
}
