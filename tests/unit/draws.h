/* Sets a device's sampler against the reference's, which sorts. */
#pragma once

#include "device.h"

enum { DRAW_ROWS = 48, DRAW_HISTORY = 40 };

#define PICK(seed, ...)                          \
    ((const float[]){__VA_ARGS__})[random_below( \
        seed, (int32_t)(sizeof((const float[]){__VA_ARGS__}) / sizeof(float)))]

/* Token t's logits are row t, by way of a matrix of ones and zeros. */
static inline void add_sampler(program *code, const float *logits, int32_t vocab) {
    float *identity = constants(code, (size_t)DRAW_ROWS * DRAW_ROWS, sizeof(float));
    float *columns = constants(code, (size_t)vocab * DRAW_ROWS, sizeof(float));
    for (int32_t row = 0; row < DRAW_ROWS; row++) {
        identity[row * DRAW_ROWS + row] = 1;
        for (int32_t token = 0; token < vocab; token++)
            columns[token * DRAW_ROWS + row] = logits[row * vocab + token];
    }
    weight *head = constants(code, 1, sizeof *head);
    *head = (weight){"head", vocab, DRAW_ROWS, .data.values = (const uint8_t *)columns};
    view rows = add_gather(code, add_inputs(code, identity, DRAW_ROWS, DRAW_ROWS));
    view results = program_add_buffer(code, ROWS_LOGITS, vocab);
    program_add(code, (op){OP_MATMUL, rows, results, .matmul = {{{head}}, 1}});
    program_add(code, (op){OP_SAMPLE, results});
}

static inline void run_sampler(const char *name, const program *code, const step_output *wanted,
                               step_output *outputs) {
    step_limits limits = {DRAW_ROWS, 1, DRAW_ROWS, DRAW_ROWS, DRAW_ROWS, 1};
    backend *device = open_device(name, (backend_options){0}, code, limits);
    int32_t tokens[DRAW_ROWS], page = 0;
    for (int32_t row = 0; row < DRAW_ROWS; row++)
        tokens[row] = row;
    memcpy(outputs, wanted, DRAW_ROWS * sizeof *outputs);
    step_sequence sequence = {0, DRAW_ROWS, 0, &page};
    step batch = {DRAW_ROWS, tokens, 1, &sequence, DRAW_ROWS, DRAW_ROWS, outputs};
    run_step(device, &batch);
    backend_close(device);
}

/* Returns the reference's first token. */
static inline int32_t compare_samplers(device_list *devices, const program *code,
                                       const step_output *wanted) {
    step_output expected[DRAW_ROWS], got[DRAW_ROWS];
    run_sampler("reference", code, wanted, expected);
    device_name name;
    for (int32_t i = 0; devices(i, &name); i++) {
        run_sampler(name.text, code, wanted, got);
        for (int32_t row = 0; row < DRAW_ROWS; row++) {
            assert_int_equal(got[row].token, expected[row].token);
            if (expected[row].token < 0)
                continue;
            if (wanted[row].mask && wanted[row].sampling)
                assert_true(wanted[row].mask[got[row].token / 32] >> got[row].token % 32 & 1);
            assert_true(fabsf(got[row].logprob - expected[row].logprob) < 1e-5f);
            for (int32_t at = 0; at < wanted[row].top_count; at++) {
                assert_int_equal(got[row].top[at].token, expected[row].top[at].token);
                assert_true(fabsf(got[row].top[at].value - expected[row].top[at].value) < 1e-5f);
            }
        }
    }
    return expected[0].token;
}

static inline ingle_sampling random_settings(int32_t vocab, uint64_t *seed) {
    ingle_sampling next = {.has_seed = true};
    next.temperature = PICK(seed, 0, 1e-40f, 0.05f, 0.7f, 1, 1, 2, 100);
    next.top_k = (int32_t)PICK(seed, 0, 0, 0, 1, 20, (float)vocab - 1, 2 * (float)vocab);
    next.top_p = PICK(seed, 1, 1, 0.95f, 0.5f, 0.03f, 1e-9f);
    next.min_p = PICK(seed, 0, 0, 0.05f, 1);
    next.repetition_penalty = PICK(seed, 1, 1, 1.3f, 0.2f);
    next.presence_penalty = PICK(seed, 0, 0, -2);
    next.frequency_penalty = PICK(seed, 0, 0, -0.5f);
    next.logit_bias_count = (size_t)PICK(seed, 0, 0, 3);
    return next;
}

/* It allows from one token to nearly all, singly or in whole words. */
static inline const uint32_t *random_mask(program *code, int32_t vocab, uint64_t *seed) {
    uint32_t *mask = constants(code, (size_t)vocab / 32 + 1, sizeof *mask);
    int32_t one_in = (int32_t)PICK(seed, 1e9f, 300, 20, 2, -100),
            run = (int32_t)PICK(seed, 1, 1, 64);
    bool is_allowed = false;
    for (int32_t token = 0; token < vocab; token++) {
        if (token % run == 0)
            is_allowed = (random_below(seed, abs(one_in)) == 0) == (one_in > 0);
        mask[token / 32] |= (uint32_t)is_allowed << token % 32;
    }
    int32_t sure = 6 + random_below(seed, vocab - 6); /* which no bias bans */
    mask[sure / 32] |= 1u << sure % 32;
    return mask;
}

/* Every third trial has many ties. With `halves`, the logits are ones that f16 holds. */
static inline void check_draws(device_list *devices, int32_t vocab, uint64_t trial, bool halves,
                               bool with_masks) {
    const ingle_token_value biases[] = {{0, 4}, {vocab - 1, 6}, {5, -INFINITY}};
    program code = {0};
    uint64_t seed = trial;
    float *logits =
        random_floats(&code, (size_t)DRAW_ROWS * vocab, PICK(&seed, 0.5f, 4, 12), &seed);
    for (int32_t i = 0; i < DRAW_ROWS * vocab; i++)
        logits[i] = trial % 3 == 0 ? rintf(logits[i] * 4) / 4
                    : halves       ? float_from_f16(float_to_f16(logits[i]))
                                   : logits[i];
    add_sampler(&code, logits, vocab);
    int32_t history[DRAW_HISTORY];
    for (int32_t i = 0; i < DRAW_HISTORY; i++)
        history[i] = random_below(&seed, i % 2 ? vocab : 6);
    ingle_sampling settings[DRAW_ROWS];
    step_output wanted[DRAW_ROWS];
    for (int32_t row = 0; row < DRAW_ROWS; row++) {
        settings[row] = random_settings(vocab, &seed);
        settings[row].seed = trial;
        settings[row].logit_bias = biases;
        wanted[row] = (step_output){row,
                                    .sampling = row % 8 ? &settings[row] : NULL,
                                    .history = history,
                                    .history_count = DRAW_HISTORY,
                                    .answer_start = 9,
                                    .draw = row,
                                    .wants_logprob = true,
                                    .top_count = row % 21,
                                    .token = row};
        if (with_masks && row % 5)
            wanted[row].mask = random_mask(&code, vocab, &seed);
    }
    compare_samplers(devices, &code, wanted);
    program_free(&code);
}

static inline void check_random_draws(device_list *devices, int32_t vocab, uint64_t trial,
                                      bool halves) {
    check_draws(devices, vocab, trial, halves, false);
}

static inline void check_logits_that_are_not_finite(device_list *devices, int32_t vocab) {
    program code = {0};
    uint64_t seed = 1;
    float *logits = random_floats(&code, (size_t)DRAW_ROWS * vocab, 1, &seed);
    logits[vocab - 1] = -INFINITY; /* and NaN in the other rows, where it is multiplied by zero */
    add_sampler(&code, logits, vocab);
    step_output wanted[DRAW_ROWS];
    for (int32_t row = 0; row < DRAW_ROWS; row++)
        wanted[row] = (step_output){.row = row};
    assert_int_equal(compare_samplers(devices, &code, wanted), -1);
    program_free(&code);
}
