/* The card's norms, rotations and attention against the reference. */
#include "gpu.h"
#include "heads.h"

/* Queries and softmax weights are rounded to f16, and a score's error is exponentiated. */
static const float ROUNDING = 2e-3f;

static const attention_case DEEP_CASES[] = {
    {1100, 4, {2, 128, 128}},
    {1000, 2, {1, 256, 200}, .page_size = 32},
    {1200, 20, {1, 64, 64}, .sliding_window = 900},
};

static void check_attention(attention_case test, bool int8) {
    program code = attention_program(test);
    char what[128];
    run_plan plan = attention_plan(test, int8, what);
    /* The second size gives long runs, and then a short one. The third is as of drafts. */
    const int32_t chunks[] = {1, MAX(test.tokens / 2 - 5, 7), int8 ? 3 : 0, 0};
    check_on_card(what, &code, plan, chunks, ROUNDING);
}

TEST(attention_over_a_16_bit_cache) {
    for (size_t i = 0; i < COUNT_OF(ATTENTION_CASES); i++)
        check_attention(ATTENTION_CASES[i], false);
}

TEST(attention_over_an_8_bit_cache) {
    for (size_t i = 0; i < COUNT_OF(ATTENTION_CASES); i++)
        check_attention(ATTENTION_CASES[i], true);
}

/* Scales of zero, or far from one. */
TEST(an_8_bit_cache_holds_values_of_any_size) {
    enum { TOKENS = 200, GROUP = 4, SIZE = 128, WIDTH = (GROUP + 2) * SIZE };
    for (int exponent = -14; exponent <= 10; exponent += 24) {
        attention_case test = {TOKENS, GROUP, {1, SIZE, SIZE}, .sinks = true};
        program code = attention_program(test);
        float *inputs = (float *)code.ops[0].embed.table->data.values;
        for (int32_t token = 0; token < TOKENS; token++) {
            float *key = inputs + token * WIDTH + GROUP * SIZE, *value = key + SIZE;
            for (int32_t i = 0; i < SIZE; i++) {
                key[i] = ldexpf(key[i], token / 50 - 3);
                value[i] = token % 5 && token > 20 ? ldexpf(value[i], exponent) : 0;
            }
        }
        char what[128];
        check_on_card(what, &code, attention_plan(test, true, what), (const int32_t[]){1, 4, 90, 0},
                      ROUNDING);
    }
}

TEST(sinks_chunks_and_wide_heads) {
    for (size_t i = 0; i < COUNT_OF(FURTHER_ATTENTION_CASES); i++)
        for (int int8 = 0; int8 <= 1; int8++)
            check_attention(FURTHER_ATTENTION_CASES[i], int8);
}

TEST(a_short_prompt_after_many_keys_is_split) {
    const attention_case cases[] = {{2000, 4, {1, 128, 128}, .sinks = true},
                                    {1500, 2, {1, 256, 40}}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        program code = attention_program(cases[i]);
        check_on_card("deep", &code, (run_plan){.tokens = cases[i].tokens},
                      (const int32_t[]){57, 0}, ROUNDING);
    }
}

TEST(keys_are_split_when_there_are_many) {
    for (size_t i = 0; i < COUNT_OF(DEEP_CASES); i++)
        check_attention(DEEP_CASES[i], i == 1);
    check_attention(DEEP_CASES[0], true);
}

TEST(norms_and_rotations_of_odd_sizes) {
    static const int32_t sizes[][2] = {
        {2, 1}, {22, 11}, {80, 20}, {128, 64}, {1100, 64}}; /* head, pairs */
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        program code = rows_program(37, sizes[i][0], sizes[i][1]);
        check_on_card("rows", &code, (run_plan){.tokens = 37}, (const int32_t[]){18, 0}, 1e-3f);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(attention_over_a_16_bit_cache),
        cmocka_unit_test(attention_over_an_8_bit_cache),
        cmocka_unit_test(an_8_bit_cache_holds_values_of_any_size),
        cmocka_unit_test(sinks_chunks_and_wide_heads),
        cmocka_unit_test(a_short_prompt_after_many_keys_is_split),
        cmocka_unit_test(keys_are_split_when_there_are_many),
        cmocka_unit_test(norms_and_rotations_of_odd_sizes),
    };
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
