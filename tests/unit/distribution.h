/* A chi-squared test of a device's sampler, against the filters as their papers define them. */
#pragma once

#include "draws.h"

enum { DISTRIBUTION_VOCAB = 60, DISTRIBUTION_STEPS = 250 };

/* Of logits that fall from first to last. */
static inline void exact_shares(const float *logits, ingle_sampling settings, double *shares) {
    int32_t kept = settings.top_k ? settings.top_k : DISTRIBUTION_VOCAB;
    double total = 0, before = 0, left = 0;
    for (int32_t i = 0; i < DISTRIBUTION_VOCAB; i++)
        total += shares[i] = i < kept ? expf((logits[i] - logits[0]) / settings.temperature) : 0;
    for (int32_t i = 0; i < kept; i++) {
        bool is_kept = before < settings.top_p * total && shares[i] >= settings.min_p;
        before += shares[i];
        left += shares[i] = is_kept ? shares[i] : 0;
    }
    for (int32_t i = 0; i < kept; i++)
        shares[i] /= left;
}

/* In standard deviations above its mean, by Wilson and Hilferty's approximation. */
static inline double chi_squared_excess(const int32_t *counts, const double *shares) {
    double sum = 0, freedom = -1;
    for (int32_t i = 0; i < DISTRIBUTION_VOCAB; i++) {
        double expected = shares[i] * DRAW_ROWS * DISTRIBUTION_STEPS;
        assert_true(expected > 5 || (expected == 0 && !counts[i]));
        sum += expected ? pow(counts[i] - expected, 2) / expected : 0;
        freedom += expected > 0;
    }
    double variance = 2 / (9 * freedom);
    return (cbrt(sum / freedom) - (1 - variance)) / sqrt(variance);
}

static inline void count_draws(backend *device, const ingle_sampling *settings, int32_t *counts) {
    int32_t tokens[DRAW_ROWS] = {0}, page = 0;
    step_output outputs[DRAW_ROWS];
    step_sequence sequence = {0, DRAW_ROWS, 0, &page};
    for (int32_t done = 0; done < DISTRIBUTION_STEPS; done++) {
        for (int32_t row = 0; row < DRAW_ROWS; row++)
            outputs[row] = (step_output){row, .sampling = settings, .draw = done * DRAW_ROWS + row};
        run_step(device, &(step){DRAW_ROWS, tokens, 1, &sequence, DRAW_ROWS, DRAW_ROWS, outputs});
        for (int32_t row = 0; row < DRAW_ROWS; row++)
            counts[outputs[row].token]++;
    }
}

static inline void check_distribution(device_list *devices) {
    static const ingle_sampling trials[] = {
        {.temperature = 1, .top_p = 1},
        {.temperature = 0.7f, .top_p = 0.9f},
        {.temperature = 2, .top_p = 0.2f},
        {.temperature = 0.7f, .top_k = 20, .top_p = 1},
        {.temperature = 1, .top_p = 1, .min_p = 0.1f},
        {.temperature = 0.7f, .top_k = 20, .top_p = 0.8f, .min_p = 0.4f},
    };
    program code = {0};
    float *logits = constants(&code, (size_t)DRAW_ROWS * DISTRIBUTION_VOCAB, sizeof *logits);
    for (int32_t i = 0; i < DISTRIBUTION_VOCAB; i++)
        logits[i] = 3 - (float)i / 16;
    add_sampler(&code, logits, DISTRIBUTION_VOCAB);
    device_name name;
    for (int32_t i = 0; devices(i, &name); i++) {
        backend *device =
            open_device(name.text, (backend_options){0}, &code,
                        (step_limits){DRAW_ROWS, 1, DRAW_ROWS, DRAW_ROWS, DRAW_ROWS, 1});
        for (size_t trial = 0; trial < COUNT_OF(trials); trial++) {
            ingle_sampling settings = trials[trial];
            settings.repetition_penalty = 1;
            settings.seed = trial;
            int32_t counts[DISTRIBUTION_VOCAB] = {0};
            double shares[DISTRIBUTION_VOCAB];
            count_draws(device, &settings, counts);
            exact_shares(logits, settings, shares);
            assert_true(chi_squared_excess(counts, shares) < 3);
        }
        backend_close(device);
    }
    program_free(&code);
}
