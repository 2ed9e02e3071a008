/* Every table's sampler against the reference, which sorts. */
#include "device.h"

enum { VOCAB = 1237, ROWS = 48, HISTORY = 40 };

#define PICK(seed, ...)                          \
    ((const float[]){__VA_ARGS__})[random_below( \
        seed, (int32_t)(sizeof((const float[]){__VA_ARGS__}) / sizeof(float)))]

/* Token t's logits are row t, by way of a matrix of ones and zeros. */
static void build(program *code, const float *logits) {
    float *identity = constants(code, (size_t)ROWS * ROWS, sizeof(float));
    float *columns = constants(code, (size_t)VOCAB * ROWS, sizeof(float));
    for (int32_t row = 0; row < ROWS; row++) {
        identity[row * ROWS + row] = 1;
        for (int32_t token = 0; token < VOCAB; token++)
            columns[token * ROWS + row] = logits[row * VOCAB + token];
    }
    weight *head = constants(code, 1, sizeof *head);
    *head = (weight){"head", VOCAB, ROWS, .data.values = (const uint8_t *)columns};
    view rows = add_gather(code, add_inputs(code, identity, ROWS, ROWS));
    view results = program_add_buffer(code, ROWS_LOGITS, VOCAB);
    program_add(code, (op){OP_MATMUL, rows, results, .matmul = {{{head}}, 1}});
    program_add(code, (op){OP_SAMPLE, results});
}

static void run(const char *name, const program *code, const step_output *wanted,
                step_output *outputs) {
    backend *device =
        open_device(name, (backend_options){2}, code, (step_limits){ROWS, 1, ROWS, ROWS, ROWS, 1});
    int32_t tokens[ROWS], page = 0;
    for (int32_t row = 0; row < ROWS; row++)
        tokens[row] = row;
    memcpy(outputs, wanted, ROWS * sizeof *outputs);
    step_sequence sequence = {0, ROWS, 0, &page};
    step batch = {ROWS, tokens, 1, &sequence, ROWS, ROWS, outputs};
    assert_true(device->type->run(device, &batch, NULL));
    backend_close(device);
}

static void compare(const program *code, const step_output *wanted, step_output *expected) {
    run("reference", code, wanted, expected);
    device_name name;
    for (int32_t i = 0; cpu_device(i, &name); i++) {
        step_output got[ROWS];
        run(name.text, code, wanted, got);
        for (int32_t row = 0; row < ROWS; row++) {
            assert_int_equal(got[row].token, expected[row].token);
            assert_true(fabsf(got[row].logprob - expected[row].logprob) < 1e-5f);
            for (int32_t at = 0; at < wanted[row].top_count; at++) {
                assert_int_equal(got[row].top[at].token, expected[row].top[at].token);
                assert_true(fabsf(got[row].top[at].value - expected[row].top[at].value) < 1e-5f);
            }
        }
    }
}

TEST(random_settings_give_the_same_tokens) {
    static const ingle_token_value biases[] = {{0, 4}, {VOCAB - 1, 6}, {5, -INFINITY}};
    for (uint64_t trial = 0, seed = 1; trial < 12; trial++) {
        program code = {0};
        float *logits = random_floats(&code, (size_t)ROWS * VOCAB, PICK(&seed, 0.5f, 4, 12), &seed);
        for (int32_t i = 0; trial % 3 == 0 && i < ROWS * VOCAB; i++)
            logits[i] = rintf(logits[i] * 4) / 4; /* ties */
        build(&code, logits);
        int32_t history[HISTORY];
        for (int32_t i = 0; i < HISTORY; i++)
            history[i] = random_below(&seed, i % 2 ? VOCAB : 6);
        ingle_sampling settings[ROWS];
        step_output wanted[ROWS], expected[ROWS];
        for (int32_t row = 0; row < ROWS; row++) {
            ingle_sampling *next = &settings[row];
            *next = (ingle_sampling){.has_seed = true, .seed = trial, .logit_bias = biases};
            next->temperature = PICK(&seed, 0, 1e-40f, 0.05f, 0.7f, 1, 1, 2, 100);
            next->top_k = (int32_t)PICK(&seed, 0, 0, 0, 1, 20, VOCAB - 1, 2 * VOCAB);
            next->top_p = PICK(&seed, 1, 1, 0.95f, 0.5f, 0.03f, 1e-9f);
            next->min_p = PICK(&seed, 0, 0, 0.05f, 1);
            next->repetition_penalty = PICK(&seed, 1, 1, 1.3f, 0.2f);
            next->presence_penalty = PICK(&seed, 0, 0, -2);
            next->frequency_penalty = PICK(&seed, 0, 0, -0.5f);
            next->logit_bias_count = (size_t)PICK(&seed, 0, 0, 3);
            wanted[row] = (step_output){row,
                                        .sampling = row % 8 ? next : NULL,
                                        .history = history,
                                        .history_count = HISTORY,
                                        .answer_start = 9,
                                        .draw = row,
                                        .wants_logprob = true,
                                        .top_count = row % 21,
                                        .token = row};
        }
        compare(&code, wanted, expected);
        program_free(&code);
    }
}

TEST(logits_that_are_not_finite_give_no_token) {
    program code = {0};
    uint64_t seed = 1;
    float *logits = random_floats(&code, (size_t)ROWS * VOCAB, 1, &seed);
    logits[VOCAB - 1] = -INFINITY; /* and NaN in the other rows, where it is multiplied by zero */
    build(&code, logits);
    step_output wanted[ROWS], expected[ROWS];
    for (int32_t row = 0; row < ROWS; row++)
        wanted[row] = (step_output){.row = row};
    compare(&code, wanted, expected);
    assert_int_equal(expected[0].token, -1);
    assert_int_equal(expected[1].token, -1);
    program_free(&code);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_settings_give_the_same_tokens),
        cmocka_unit_test(logits_that_are_not_finite_give_no_token),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
