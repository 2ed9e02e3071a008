/* The card's sampler against the reference. */
#include "distribution.h"
#include "gpu.h"

TEST(random_settings_give_the_same_tokens) {
    for (uint64_t trial = 0; trial < 6; trial++)
        check_random_draws(gpu_device, 1237, trial, true);
}

TEST(a_vocabulary_longer_than_the_shortlist_gives_the_same_tokens) {
    for (uint64_t trial = 0; trial < 6; trial++)
        check_random_draws(gpu_device, 50001, trial, true);
}

TEST(masks_give_the_same_tokens) {
    for (uint64_t trial = 0; trial < 8; trial++)
        check_draws(gpu_device, trial % 2 ? 50001 : 1237, trial, true, true);
}

enum { LONG_VOCAB = 50001, FEW_ROWS = 6 };

/* Plain draws, beside one that is not, in steps of few rows. */
static void draw_in_small_steps(const char *name, const program *code, uint64_t seed,
                                int32_t *results) {
    step_limits limits = {DRAW_ROWS, 1, DRAW_ROWS, DRAW_ROWS, DRAW_ROWS, 1};
    backend *device = open_device(name, (backend_options){0}, code, limits);
    for (int32_t first = 0; first < DRAW_ROWS; first += FEW_ROWS) {
        int32_t tokens[FEW_ROWS], page = 0;
        ingle_sampling settings[FEW_ROWS];
        step_output outputs[FEW_ROWS];
        for (int32_t row = 0; row < FEW_ROWS; row++) {
            ingle_sampling any = random_settings(LONG_VOCAB, &seed);
            settings[row] = (ingle_sampling){any.temperature, row ? 0 : 20, any.top_p, any.min_p,
                                             .repetition_penalty = 1};
            tokens[row] = first + row;
            outputs[row] = (step_output){row, .sampling = &settings[row], .draw = first + row};
        }
        step_sequence sequence = {0, FEW_ROWS, 0, &page};
        run_step(device, &(step){FEW_ROWS, tokens, 1, &sequence, FEW_ROWS, FEW_ROWS, outputs});
        for (int32_t row = 0; row < FEW_ROWS; row++)
            results[first + row] = outputs[row].token;
    }
    backend_close(device);
}

/* The first trial has many ties, and the last has logits that are not finite. */
TEST(rows_that_are_scouted_give_the_same_tokens) {
    for (uint64_t trial = 0; trial < 5; trial++) {
        program code = {0};
        uint64_t seed = trial;
        float *logits =
            random_floats(&code, (size_t)DRAW_ROWS * LONG_VOCAB, (float)(1 + trial * trial), &seed);
        for (int32_t i = 0; i < DRAW_ROWS * LONG_VOCAB; i++)
            logits[i] = trial ? float_from_f16(float_to_f16(logits[i])) : rintf(logits[i] * 4) / 4;
        for (int32_t row = 1; row < DRAW_ROWS; row += 5) /* in the last slice's odd end */
            logits[row * LONG_VOCAB + LONG_VOCAB - 1] = trial == 4 ? -INFINITY : 30;
        add_sampler(&code, logits, LONG_VOCAB);
        int32_t expected[DRAW_ROWS], got[DRAW_ROWS];
        draw_in_small_steps("reference", &code, seed, expected);
        device_name name;
        for (int32_t i = 0; gpu_device(i, &name); i++) {
            draw_in_small_steps(name.text, &code, seed, got);
            assert_memory_equal(got, expected, sizeof got);
        }
        program_free(&code);
    }
}

TEST(logits_that_are_not_finite_give_no_token) {
    check_logits_that_are_not_finite(gpu_device, 1237);
}

TEST(tokens_have_the_exact_distribution) {
    check_distribution(gpu_device);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_settings_give_the_same_tokens),
        cmocka_unit_test(a_vocabulary_longer_than_the_shortlist_gives_the_same_tokens),
        cmocka_unit_test(masks_give_the_same_tokens),
        cmocka_unit_test(rows_that_are_scouted_give_the_same_tokens),
        cmocka_unit_test(logits_that_are_not_finite_give_no_token),
        cmocka_unit_test(tokens_have_the_exact_distribution),
    };
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
