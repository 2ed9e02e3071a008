/* Matmuls and experts for a few tokens, which stream their weights, against the reference. */

/* As in test_cuda_matmul.c. */
#define ROUNDING 1e-3f
#include "matmul.h"
#include "mixers.h"

TEST(three_to_eight_tokens_in_every_format) {
    for (format_id id = FORMAT_FLOATS; id < FORMAT_COUNT; id++) {
        weight_format format = {FLOAT_F16, id, format_table[id].group};
        int32_t chunk = 6 + (int32_t)id % 3,
                unit = id == FORMAT_FLOATS ? 45 : format_column_step(format);
        check_format(format, 134 + (int32_t)id, 5 * unit, SIZES(2 * chunk - 3, chunk));
    }
    check_format((weight_format){FLOAT_BF16, FORMAT_AFFINE4, 32}, 70, 224, SIZES(11, 7));
}

/* Warps go from row to row in the middle of a batch of tiles, and end with part of one. */
TEST(many_rows_of_an_odd_depth) {
    check_format(format_usual(FORMAT_AFFINE4), 30011, 7 * 64, SIZES(12, 1, 2, 8));
    check_format(format_usual(FORMAT_AFFINE3), 9000, 45 * 64, SIZES(7, 5));
}

TEST(long_rows_are_split_over_blocks) {
    check_format(format_usual(FORMAT_AFFINE4), 2100, 223 * 64, SIZES(12, 8));
    check_format(format_usual(FORMAT_AFFINE8), 37, 301 * 64, SIZES(10, 7));
    check_format((weight_format){FLOAT_F16, FORMAT_Q6_K, format_table[FORMAT_Q6_K].group}, 150,
                 43 * SUPER_COLUMNS, SIZES(9, 5));
}

/* A norm, a gated matmul, and one that takes its results packed. */
static void check_gated(int32_t hidden, int32_t inner, float outlier) {
    enum { TOKENS = 4, ROWS = 50 };
    const weight_format format = format_usual(FORMAT_AFFINE4);
    program code = {0};
    uint64_t seed = 8;
    float *values = (float *)random_floats(&code, (size_t)TOKENS * hidden, 3e5f, &seed);
    for (int32_t at = 0; at < TOKENS * hidden; at += 333)
        values[at] *= outlier;
    view input = add_inputs(&code, values, TOKENS, hidden);
    view normed = program_add_buffer(&code, ROWS_TOKENS, hidden);
    view gated = program_add_buffer(&code, ROWS_TOKENS, inner);
    view output = program_add_buffer(&code, ROWS_TOKENS, ROWS);
    op_norm norm = {random_floats(&code, (size_t)hidden, 1, &seed), hidden, 1e-6f};
    op_matmul matmul = {.part_count = 2, .epilogue = MATMUL_SWIGLU};
    for (int32_t i = 0; i < 2; i++)
        matmul.parts[i].matrix = centred_matrix(&code, inner, hidden, format, &seed);
    const weight *last = centred_matrix(&code, ROWS, inner, format, &seed);
    program_add(&code, (op){OP_NORM, input, normed, .norm = norm});
    program_add(&code, (op){OP_MATMUL, normed, gated, .matmul = matmul});
    program_add(&code, (op){OP_MATMUL, gated, output, .matmul = {{{last}}, 1}});
    add_export(&code, output);
    check_on_card("gated", &code, (run_plan){.tokens = TOKENS}, (const int32_t[]){1, 4, 0},
                  2 * ROUNDING);
}

/* Also where a few inputs dwarf their neighbours, with whom they share a unit. */
TEST(one_token_as_integers) {
    const weight_format format = format_usual(FORMAT_AFFINE4);
    check_format(format, 37, 256, SIZES(3, 1));
    check_format(format, 9001, 11 * 256, SIZES(2, 1));
    check_format(format, 70, 67 * 256, SIZES(2, 1));
    check_gated(4352, 17 * 256, 1);
    check_gated(512, 256, 3000);
    const experts_case cases[] = {
        {512, 256, format, {128, 8, .normalizes = true}},
        {256, 512, format, {9, 3, true, true, .shared = SHARED_GATED}, .biases = true},
        {256, 256, format, {7, 1, true}, .biases = true, .weighs_input = true}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        program code = experts_program(5, cases[i]);
        check_on_card("experts", &code, (run_plan){.tokens = 5}, (const int32_t[]){1, 3, 0},
                      2 * ROUNDING);
    }
    program code = heads_program(3, (heads_case){5, 64, 130, 512, format});
    check_on_card("heads", &code, (run_plan){.tokens = 3}, (const int32_t[]){2, 0}, ROUNDING);
}

/* Rows whose sizes differ by far show whether each gets its own norm. */
TEST(each_token_has_its_own_norm) {
    enum { TOKENS = 9, ROWS = 50 };
    const int32_t widths[] = {45, 4096, 9002};
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        program code = {0};
        uint64_t seed = i;
        int32_t width = widths[i];
        float *values = (float *)random_floats(&code, (size_t)TOKENS * width, 1, &seed);
        for (int32_t at = 0; at < TOKENS * width; at++)
            values[at] = ldexpf(values[at], 3 * (at / width) - 4);
        view input = add_inputs(&code, values, TOKENS, width);
        view normed = program_add_buffer(&code, ROWS_TOKENS, width);
        view output = program_add_buffer(&code, ROWS_TOKENS, ROWS);
        op_norm norm = {random_floats(&code, (size_t)width, 1, &seed), width, 1e-6f};
        const weight *matrix = random_matrix(&code, ROWS, width, (weight_format){FLOAT_F16}, &seed);
        program_add(&code, (op){OP_NORM, input, normed, .norm = norm});
        program_add(&code, (op){OP_MATMUL, normed, output, .matmul = {{{matrix}}, 1}});
        add_export(&code, output);
        check_on_card("norm", &code, (run_plan){.tokens = TOKENS}, (const int32_t[]){2, 3, 5, 0},
                      ROUNDING);
    }
}

/* Pair by pair, and then in runs, of which a shared expert has several. */
TEST(experts_and_heads) {
    for (size_t i = 0; i < COUNT_OF(EXPERTS_CASES); i++) {
        program code = experts_program(34, EXPERTS_CASES[i]);
        check_on_card("experts", &code, (run_plan){.tokens = 34}, (const int32_t[]){1, 7, 29, 0},
                      2 * ROUNDING);
    }
    for (size_t i = 0; i < COUNT_OF(HEADS_CASES); i++) {
        program code = heads_program(23, HEADS_CASES[i]);
        check_on_card("heads", &code, (run_plan){.tokens = 23}, (const int32_t[]){15, 0}, ROUNDING);
    }
}

/* An argument is a pattern for the tests to run. */
int main(int count, char **arguments) {
    cmocka_set_test_filter(count > 1 ? arguments[1] : NULL);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(three_to_eight_tokens_in_every_format),
        cmocka_unit_test(many_rows_of_an_odd_depth),
        cmocka_unit_test(long_rows_are_split_over_blocks),
        cmocka_unit_test(one_token_as_integers),
        cmocka_unit_test(each_token_has_its_own_norm),
        cmocka_unit_test(experts_and_heads),
    };
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
