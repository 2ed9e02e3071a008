/* The reference sampler, on distributions that can be worked out on paper. */
#include "backend/reference/reference.h"
#include "backend/sampling.h"
#include "unit.h"

enum { COUNT = 6, DRAWS = 20000 };

static const float chances[COUNT] = {0.1f, 0.4f, 0.02f, 0.3f, 0.1f, 0.08f};
static const ingle_sampling plain = {.temperature = 1, .top_p = 1, .repetition_penalty = 1};

static void sample(step_output *output, int32_t spoiled, float spoiler) {
    float logits[COUNT], adjusted[COUNT];
    int32_t counts[COUNT] = {0};
    ingle_token_value ranked[COUNT];
    for (int32_t i = 0; i < COUNT; i++)
        logits[i] = i == spoiled ? spoiler : logf(chances[i]) + 5;
    reference_room room = {.adjusted = adjusted, .counts = counts, .ranked = ranked};
    reference_sample(output, logits, COUNT, &room);
}

/* `odds` need not add up to 1. Each count must be within four standard deviations. */
static void assert_draws(float temperature, int32_t top_k, float top_p, float min_p,
                         const double odds[COUNT]) {
    ingle_sampling settings = {temperature, top_k, top_p, min_p, .repetition_penalty = 1};
    double seen[COUNT] = {0}, total = 0;
    for (int32_t draw = 0; draw < DRAWS; draw++) {
        step_output output = {.sampling = &settings, .draw = draw};
        sample(&output, -1, 0);
        seen[output.token]++;
    }
    for (int32_t i = 0; i < COUNT; i++)
        total += odds[i];
    for (int32_t i = 0; i < COUNT; i++) {
        double expected = DRAWS * odds[i] / total;
        assert_true(fabs(seen[i] - expected) <= 4 * sqrt(expected));
    }
}

TEST(temperature_shapes_the_distribution) {
    assert_draws(1, 0, 1, 0, (double[]){10, 40, 2, 30, 10, 8});
    assert_draws(0.5f, 0, 1, 0, (double[]){100, 1600, 4, 900, 100, 64});
    assert_draws(0, 0, 1, 0, (double[]){0, 1, 0, 0, 0, 0});
    assert_draws(1e-40f, 0, 1, 0, (double[]){0, 1, 0, 0, 0, 0});
}

TEST(filters_keep_ties) {
    assert_draws(1, 2, 1, 0, (double[]){0, 4, 0, 3, 0, 0});
    assert_draws(1, 3, 1, 0, (double[]){1, 4, 0, 3, 1, 0});
    assert_draws(1, 0, 0.69f, 0, (double[]){0, 4, 0, 3, 0, 0});
    assert_draws(1, 0, 0.71f, 0, (double[]){1, 4, 0, 3, 1, 0});
    assert_draws(1, 0, 0, 0, (double[]){0, 1, 0, 0, 0, 0});
    assert_draws(1, 0, 1, 0.22f, (double[]){1, 4, 0, 3, 1, 0});
    assert_draws(1, 0, 1, 1, (double[]){0, 1, 0, 0, 0, 0});
}

TEST(filters_see_what_came_before_them) {
    assert_draws(1, 2, 0.5f, 0, (double[]){0, 1, 0, 0, 0, 0});
    assert_draws(0.5f, 0, 0.5f, 0, (double[]){0, 1, 0, 0, 0, 0});
    assert_draws(0.5f, 0, 1, 0.22f, (double[]){0, 16, 0, 9, 0, 0});
}

TEST(the_bias_comes_before_the_penalties) {
    ingle_sampling settings = {.repetition_penalty = 2,
                               .presence_penalty = 0.5f,
                               .frequency_penalty = 0.25f,
                               .logit_bias = &(ingle_token_value){0, -6},
                               .logit_bias_count = 1};
    step_output output = {.sampling = &settings,
                          .history = (int32_t[]){0, 1, 1, 2, 1, 2},
                          .history_count = 6,
                          .answer_start = 3};
    float logits[] = {4, 4, -4, 4}, expected[] = {-4, 1.25f, -9, 4};
    int32_t counts[4] = {0}, zeros[4] = {0};
    sampling_adjust(&output, logits, counts);
    assert_memory_equal(logits, expected, sizeof logits);
    assert_memory_equal(counts, zeros, sizeof counts);
}

TEST(log_probabilities_are_the_models_own) {
    ingle_sampling settings = plain;
    settings.logit_bias = &(ingle_token_value){2, 100};
    settings.logit_bias_count = 1;
    step_output output = {.sampling = &settings, .wants_logprob = true, .top_count = 4};
    sample(&output, -1, 0);
    assert_int_equal(output.token, 2);
    assert_float_equal(output.logprob, logf(chances[2]), 1e-5);
    const int32_t order[] = {1, 3, 0, 4};
    for (int32_t i = 0; i < output.top_count; i++) {
        assert_int_equal(output.top[i].token, order[i]);
        assert_float_equal(output.top[i].value, logf(chances[order[i]]), 1e-5);
    }
    output = (step_output){.token = 5, .wants_logprob = true};
    sample(&output, -1, 0);
    assert_float_equal(output.logprob, logf(chances[5]), 1e-5);
}

TEST(logits_that_are_not_finite_give_no_token) {
    const float spoilers[] = {NAN, INFINITY, -INFINITY};
    for (int32_t i = 0; i < 3; i++) {
        step_output output = {.sampling = &plain};
        sample(&output, i, spoilers[i]);
        assert_int_equal(output.token, -1);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(temperature_shapes_the_distribution),
        cmocka_unit_test(filters_keep_ties),
        cmocka_unit_test(filters_see_what_came_before_them),
        cmocka_unit_test(the_bias_comes_before_the_penalties),
        cmocka_unit_test(log_probabilities_are_the_models_own),
        cmocka_unit_test(logits_that_are_not_finite_give_no_token),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
