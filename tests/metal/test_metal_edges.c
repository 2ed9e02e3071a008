/* Sizes at which the Metal kernels change their ways, beyond those of tests/portable. */
#include "draws.h"
#include "gpu.h"
#include "heads.h"
#include "mixers.h"

static void check(const char *what, program code, int32_t tokens, int32_t chunk, bool int8) {
    run_plan plan = {.options.int8_cache = int8, .tokens = tokens};
    check_on_card(what, &code, plan, (const int32_t[]){chunk, 0}, 2e-5f);
}

/* The most that take 16 queries, 8 and 4: each fills threadgroup memory or the registers. */
TEST(the_widest_heads) {
    static const program_kv_cache caches[] = {{1, 336, 256}, {1, 344, 8},  {1, 800, 512},
                                              {1, 808, 8},   {1, 8, 1024}, {1, 1024, 1024}};
    for (size_t i = 0; i < COUNT_OF(caches); i++)
        check("wide", attention_program((attention_case){7, 3, caches[i]}), 7, 6, i % 2);
}

/* There are too many heads for splits, so a simdgroup decodes several rounds of keys. */
TEST(long_runs_of_keys) {
    check("long", attention_program((attention_case){131, 1, {257, 4, 4}}), 131, 130, false);
}

TEST(the_most_experts_and_picks) {
    op_router router = {ROUTER_MAX_EXPERTS, ROUTER_MAX_CHOSEN,     true, true, .groups = 32,
                        .kept_groups = 2,   .shared = SHARED_GATED};
    check("experts", experts_program(130, (experts_case){8, 4, {FLOAT_F16}, router}), 130, 129,
          false);
}

TEST(the_largest_state) {
    check("state", delta_net_program(19, (program_state){1, 2, 512, 17, 16}), 19, 17, false);
}

TEST(a_vocabulary_that_overflows_the_threads_lists) {
    check_draws(gpu_device, 9001, 2, false, true);
    check_draws(gpu_device, 5003, 3, false, false);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_widest_heads),
        cmocka_unit_test(long_runs_of_keys),
        cmocka_unit_test(the_most_experts_and_picks),
        cmocka_unit_test(the_largest_state),
        cmocka_unit_test(a_vocabulary_that_overflows_the_threads_lists),
    };
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
