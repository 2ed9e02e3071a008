/* Every table's norms, rotations and attention against the reference. */
#include "device.h"

static const float ROUNDING = 2e-5f;

typedef struct attention_case {
    int32_t tokens;
    int32_t group;
    program_cache cache;
    int32_t window;
    int32_t page_size;
} attention_case;

/* Keys and values are ones that the cache holds exactly, so that only the sums' rounding is left.
 */
static void check_attention(attention_case test, bool int8) {
    program code = {0};
    uint64_t seed = (uint64_t)test.tokens;
    program_cache sizes = test.cache;
    int32_t queries = sizes.heads * test.group * sizes.key_size,
            keys = sizes.heads * sizes.key_size;
    int32_t width = queries + keys + sizes.heads * sizes.value_size;
    float *values = random_floats(&code, (size_t)test.tokens * width, 2, &seed);
    for (int32_t i = 0; i < test.tokens * width; i++) {
        int32_t column = i % width - queries;
        bool first =
            column < keys ? column % sizes.key_size == 0 : (column - keys) % sizes.value_size == 0;
        if (column >= 0)
            values[i] = (first ? copysignf(127, values[i]) : rintf(values[i] * 63)) *
                        ldexpf(1, i / width % 2 - 6);
    }
    view inputs = add_inputs(&code, values, test.tokens, width);
    view output =
        program_add_buffer(&code, ROWS_TOKENS, sizes.heads * test.group * sizes.value_size);
    int32_t cache = program_add_cache(&code, sizes);
    program_add(&code,
                (op){OP_KV_WRITE, view_slice(inputs, queries, width - queries), .cache = cache});
    op_attend attend = {cache, test.window, 1 / sqrtf((float)sizes.key_size)};
    program_add(&code, (op){OP_ATTEND, view_slice(inputs, 0, queries), output, .attend = attend});
    add_export(&code, output);

    char what[128];
    snprintf(what, sizeof what, "%d tokens, group %d, keys of %d, window %d, int8 %d", test.tokens,
             test.group, sizes.key_size, test.window, int8);
    run_plan plan = {
        .options.int8_cache = int8, .tokens = test.tokens, .page_size = test.page_size};
    check_program(what, &code, plan, (const int32_t[]){1, 5, 67, 0}, ROUNDING);
    program_free(&code);
}

static const attention_case CASES[] = {
    {1, 1, {1, 2, 1}},
    {70, 1, {3, 24, 24}},
    {131, 2, {2, 128, 128}},
    {75, 3, {1, 80, 80}, .page_size = 48},
    {66, 7, {1, 40, 72}},
    {21, 8, {2, 64, 64}},
    {18, 53, {1, 16, 16}},
    {600, 2, {1, 32, 16}},
    {90, 4, {1, 16, 16}, .window = 1},
    {590, 1, {2, 16, 16}, .window = 70, .page_size = 32},
    {560, 3, {1, 16, 16}, .window = 290},
};

TEST(attention_over_a_16_bit_cache) {
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        check_attention(CASES[i], false);
}

TEST(attention_over_an_8_bit_cache) {
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        check_attention(CASES[i], true);
}

TEST(values_too_large_for_the_cache_are_clamped) {
    device_name name;
    for (int32_t i = 0; cpu_device(i, &name); i++) {
        program code = {0};
        view inputs = add_inputs(&code, (const float[]){1, 1e9f, 1e9f, -1e9f}, 1, 4);
        view output = program_add_buffer(&code, ROWS_TOKENS, 2);
        int32_t cache = program_add_cache(&code, (program_cache){1, 1, 2});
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
        program code = {0};
        uint64_t seed = i;
        int32_t head = sizes[i][0], width = 3 * head + 1;
        view inputs = add_inputs(&code, random_floats(&code, (size_t)TOKENS * width, 3, &seed),
                                 TOKENS, width);
        view normed = program_add_buffer(&code, ROWS_TOKENS, width);
        view heads = view_slice(normed, 1, 2 * head);
        const float *gains = random_floats(&code, (size_t)width, 2, &seed);
        program_add(&code, (op){OP_NORM, inputs, normed, .norm = {gains, width, 1e-2f}});
        program_add(&code, (op){OP_NORM, heads, heads, .norm = {gains, head, 1e-6f}});
        for (int32_t turn = 0; turn < 2; turn++) { /* the second has frequencies of its own */
            op_rope rope = {random_floats(&code, 64, 1, &seed), sizes[i][1], head, 1.25f};
            program_add(&code, (op){OP_ROPE, heads, heads, .rope = rope});
        }
        add_export(&code, normed);
        check_program("rows", &code, (run_plan){.tokens = TOKENS}, (const int32_t[]){1, 17, 0},
                      ROUNDING);
        program_free(&code);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(attention_over_a_16_bit_cache),
        cmocka_unit_test(attention_over_an_8_bit_cache),
        cmocka_unit_test(values_too_large_for_the_cache_are_clamped),
        cmocka_unit_test(norms_and_rotations_of_odd_sizes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
