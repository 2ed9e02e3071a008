/* Norms, rotations and attention against the reference, on the back ends of src/backend/gpu. */
#include "gpu.h"
#include "heads.h"

/* The cache holds these keys and values exactly, and the rest is float32. */
static const float ROUNDING = 2e-5f;

static void check_attention(attention_case test, bool int8) {
    program code = attention_program(test);
    char what[128];
    run_plan plan = attention_plan(test, int8, what);
    /* Two long runs, and then a single token. */
    check_on_card(what, &code, plan, (const int32_t[]){MAX((test.tokens - 1) / 2, 1), 0}, ROUNDING);
}

TEST(heads_and_groups_of_odd_sizes) {
    check_attention((attention_case){1, 1, {1, 2, 1}}, false);
    check_attention((attention_case){27, 7, {2, 20, 44}, .page_size = 48}, false);
}

TEST(many_keys_are_split_and_merged) {
    check_attention((attention_case){281, 2, {1, 128, 128}, .sinks = true}, false);
}

TEST(sliding_windows_and_chunks) {
    check_attention((attention_case){291, 1, {2, 16, 16, 140}, 140, 32, .growth = 0.3f}, false);
    check_attention((attention_case){91, 3, {1, 16, 16, 40}, 40, .chunked = true}, true);
}

TEST(values_that_lie_in_wide_keys) {
    check_attention((attention_case){21, 10, {1, 576, 512, .values_in_keys = true}}, false);
    check_attention((attention_case){21, 2, {2, 44, 30, .values_in_keys = true}}, true);
}

TEST(norms_and_rotations_of_odd_sizes) {
    static const int32_t sizes[][2] = {{22, 11}, {600, 70}}; /* head, pairs */
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        program code = rows_program(9, sizes[i][0], sizes[i][1]);
        check_on_card("rows", &code, (run_plan){.tokens = 9}, (const int32_t[]){5, 0}, ROUNDING);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(heads_and_groups_of_odd_sizes),
        cmocka_unit_test(many_keys_are_split_and_merged),
        cmocka_unit_test(sliding_windows_and_chunks),
        cmocka_unit_test(values_that_lie_in_wide_keys),
        cmocka_unit_test(norms_and_rotations_of_odd_sizes),
    };
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
