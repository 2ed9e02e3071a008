/* Every table's norms, rotations and attention against the reference. */
#include "heads.h"

static const float ROUNDING = 2e-5f;

static void check_attention(attention_case test, bool int8) {
    program code = attention_program(test);
    char what[128];
    run_plan plan = attention_plan(test, int8, what);
    check_program(what, &code, plan, (const int32_t[]){1, 5, 67, 0}, ROUNDING);
    program_free(&code);
}

TEST(sinks_chunks_and_wide_heads) {
    for (size_t i = 0; i < COUNT_OF(FURTHER_ATTENTION_CASES); i++) {
        attention_case test = FURTHER_ATTENTION_CASES[i];
        test.tokens = test.cache.key_size > 256 ? 40 : test.tokens;
        check_attention(test, i == 2);
    }
}

/* The last begins in the middle of a tile of the keys, and so is stored again. */
TEST(values_that_are_the_ends_of_keys) {
    static const int32_t sizes[][2] = {{96, 64}, {16, 16}, {57, 41}, {50, 32}};
    for (size_t i = 0; i < 2 * COUNT_OF(sizes) - 1; i++) {
        program_kv_cache cache = {1, sizes[i / 2][0], sizes[i / 2][1], .values_in_keys = true};
        check_attention((attention_case){i ? 83 : 300, 3, cache}, i % 2);
    }
}

TEST(attention_over_a_16_bit_cache) {
    for (size_t i = 0; i < COUNT_OF(ATTENTION_CASES); i++)
        check_attention(ATTENTION_CASES[i], false);
}

TEST(attention_over_an_8_bit_cache) {
    for (size_t i = 0; i < COUNT_OF(ATTENTION_CASES); i++)
        check_attention(ATTENTION_CASES[i], true);
}

TEST(values_too_large_for_the_cache_are_clamped) {
    device_name name;
    for (int32_t i = 0; cpu_device(i, &name); i++) {
        program code = {0};
        view inputs = add_inputs(&code, (const float[]){1, 1e9f, 1e9f, -1e9f}, 1, 4);
        view output = program_add_buffer(&code, ROWS_TOKENS, 2);
        int32_t cache = program_add_kv_cache(&code, (program_kv_cache){1, 1, 2});
        program_add(&code, (op){OP_KV_WRITE, view_slice(inputs, 1, 3), .cache = cache});
        program_add(&code,
                    (op){OP_ATTEND, view_slice(inputs, 0, 1), output, .attend = {cache, 0, 1}});
        add_export(&code, output);
        float *results = run_tokens(&code, (run_plan){name.text, {1}, 1, 1});
        assert_near(name.text, results, (const float[]){65504, -65504}, 2, 0);
        free(results);
        program_free(&code);
    }
}

TEST(norms_and_rotations_of_odd_sizes) {
    enum { TOKENS = 37 };
    static const int32_t sizes[][2] = {{2, 1}, {22, 11}, {80, 20}, {128, 64}}; /* head, pairs */
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        program code = rows_program(TOKENS, sizes[i][0], sizes[i][1]);
        check_program("rows", &code, (run_plan){.tokens = TOKENS}, (const int32_t[]){1, 17, 0},
                      ROUNDING);
        program_free(&code);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sinks_chunks_and_wide_heads),
        cmocka_unit_test(values_that_are_the_ends_of_keys),
        cmocka_unit_test(attention_over_a_16_bit_cache),
        cmocka_unit_test(attention_over_an_8_bit_cache),
        cmocka_unit_test(values_too_large_for_the_cache_are_clamped),
        cmocka_unit_test(norms_and_rotations_of_odd_sizes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
