#include "backend/sampling.h"

/* Each of these counts the tokens, then penalizes each where it first appears, clearing its count
 * as it does. */

static void penalize_history(const step_output *output, float *logits, int32_t *counts) {
    float penalty = output->sampling->repetition_penalty;
    for (int32_t i = 0; i < output->history_count; i++)
        counts[output->history[i]]++;
    for (int32_t i = 0; i < output->history_count; i++) {
        int32_t token = output->history[i];
        if (counts[token])
            logits[token] = logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty;
        counts[token] = 0;
    }
}

static void penalize_answer(const step_output *output, float *logits, int32_t *counts) {
    const ingle_sampling *settings = output->sampling;
    for (int32_t i = output->answer_start; i < output->history_count; i++)
        counts[output->history[i]]++;
    for (int32_t i = output->answer_start; i < output->history_count; i++) {
        int32_t token = output->history[i];
        if (counts[token])
            logits[token] -=
                settings->presence_penalty + settings->frequency_penalty * (float)counts[token];
        counts[token] = 0;
    }
}

void sampling_adjust(const step_output *output, float *logits, int32_t *counts) {
    const ingle_sampling *settings = output->sampling;
    for (size_t i = 0; i < settings->logit_bias_count; i++)
        logits[settings->logit_bias[i].token] += settings->logit_bias[i].value;
    if (settings->repetition_penalty != 1)
        penalize_history(output, logits, counts);
    if (settings->presence_penalty != 0 || settings->frequency_penalty != 0)
        penalize_answer(output, logits, counts);
}
