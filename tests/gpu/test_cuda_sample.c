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
        cmocka_unit_test(logits_that_are_not_finite_give_no_token),
        cmocka_unit_test(tokens_have_the_exact_distribution),
    };
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
