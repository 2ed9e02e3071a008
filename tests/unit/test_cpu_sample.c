/* Every table's sampler against the reference. */
#include "distribution.h"

enum { VOCAB = 1237 };

TEST(random_settings_give_the_same_tokens) {
    for (uint64_t trial = 0; trial < 12; trial++)
        check_random_draws(cpu_device, VOCAB, trial, false);
}

TEST(masks_give_the_same_tokens) {
    for (uint64_t trial = 0; trial < 12; trial++)
        check_draws(cpu_device, VOCAB, trial, false, true);
}

TEST(logits_that_are_not_finite_give_no_token) {
    check_logits_that_are_not_finite(cpu_device, VOCAB);
}

TEST(tokens_have_the_exact_distribution) {
    check_distribution(cpu_device);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_settings_give_the_same_tokens),
        cmocka_unit_test(masks_give_the_same_tokens),
        cmocka_unit_test(logits_that_are_not_finite_give_no_token),
        cmocka_unit_test(tokens_have_the_exact_distribution),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
