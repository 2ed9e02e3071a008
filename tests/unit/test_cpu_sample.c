/* Every table's sampler against the reference. */
#include "draws.h"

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

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_settings_give_the_same_tokens),
        cmocka_unit_test(masks_give_the_same_tokens),
        cmocka_unit_test(logits_that_are_not_finite_give_no_token),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
