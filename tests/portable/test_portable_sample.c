/* The sampler against the reference's, on the back ends of src/backend/gpu. */
#include "draws.h"
#include "gpu.h"

TEST(random_settings_and_masks_give_the_same_tokens) {
    check_draws(gpu_device, 237, 1, false, true);
}

TEST(so_do_ties_in_a_vocabulary_longer_than_the_shortlist) {
    check_draws(gpu_device, 2601, 0, false, true);
}

TEST(logits_that_are_not_finite_give_no_token) {
    check_logits_that_are_not_finite(gpu_device, 37);
}

TEST(rows_whose_penalties_overflow_the_step_give_the_same_tokens) {
    enum { VOCAB = 2400 };
    program code = {0};
    uint64_t seed = 1;
    add_sampler(&code, random_floats(&code, (size_t)DRAW_ROWS * VOCAB, 4, &seed), VOCAB);
    int32_t *history = constants(&code, VOCAB, sizeof *history);
    for (int32_t token = 0; token < VOCAB; token++)
        history[token] = token;
    ingle_sampling settings = {.temperature = 1, .top_p = 1, .repetition_penalty = 3};
    step_output wanted[DRAW_ROWS];
    for (int32_t row = 0; row < DRAW_ROWS; row++)
        wanted[row] = (step_output){row, .sampling = &settings, .history = history,
                                    .history_count = VOCAB - row, .draw = row};
    compare_samplers(gpu_device, &code, wanted);
    program_free(&code);
}

TEST(so_do_the_most_extreme_settings) {
    enum { VOCAB = 1500 };
    program code = {0};
    uint64_t seed = 2;
    add_sampler(&code, random_floats(&code, (size_t)DRAW_ROWS * VOCAB, 4, &seed), VOCAB);
    ingle_sampling settings[DRAW_ROWS];
    step_output wanted[DRAW_ROWS];
    const int32_t history[] = {0, 1, 1, 7};
    for (int32_t row = 0; row < DRAW_ROWS; row++) {
        /* Every token is biased alike, or all but the last few. */
        ingle_token_value *biases = constants(&code, VOCAB, sizeof *biases);
        float bias = PICK(&seed, -INFINITY, -1e30f, -100, 100);
        for (int32_t token = 0; token < VOCAB; token++)
            biases[token] = (ingle_token_value){token, bias};
        settings[row] = random_settings(VOCAB, &seed);
        settings[row].temperature = PICK(&seed, 0, 1e-44f, 1e-20f, 1, 1000);
        settings[row].repetition_penalty = PICK(&seed, 1, 0.01f, 100);
        settings[row].logit_bias = biases;
        settings[row].logit_bias_count = (size_t)(VOCAB - row % 3);
        wanted[row] = (step_output){row, .sampling = &settings[row], .history = history,
                                    .history_count = COUNT_OF(history), .draw = row};
    }
    compare_samplers(gpu_device, &code, wanted);
    program_free(&code);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_settings_and_masks_give_the_same_tokens),
        cmocka_unit_test(so_do_ties_in_a_vocabulary_longer_than_the_shortlist),
        cmocka_unit_test(logits_that_are_not_finite_give_no_token),
        cmocka_unit_test(rows_whose_penalties_overflow_the_step_give_the_same_tokens),
        cmocka_unit_test(so_do_the_most_extreme_settings),
    };
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
