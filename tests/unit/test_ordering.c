/* Weights with their columns out of order give what they would in order. */
#include "mixers.h"
#include "models/passes.h"

enum { TOKENS = 5, COLUMNS = 24, ROWS = 16 };

/* With a stride other than 0, column i is column i * stride of the matrix that the seed gives. */
static const weight *shuffled(program *code, int32_t rows, uint64_t seed, int32_t stride) {
    const float *values = random_floats(code, (size_t)rows * COLUMNS, 1, &seed);
    float *moved = constants(code, (size_t)rows * COLUMNS, sizeof *moved);
    int32_t *order = constants(code, COLUMNS, sizeof *order);
    for (int32_t i = 0; i < rows * COLUMNS; i++) {
        order[i % COLUMNS] = i * MAX(stride, 1) % COLUMNS;
        moved[i] = values[i - i % COLUMNS + order[i % COLUMNS]];
    }
    weight *matrix = constants(code, 1, sizeof *matrix);
    *matrix = (weight){"matrix", rows, COLUMNS, .data.values = (const uint8_t *)moved,
                       .input_order = stride ? order : NULL};
    return matrix;
}

typedef struct matmul_case {
    matmul_epilogue epilogue;
    int32_t count, strides[MATMUL_MAX_PARTS];
    size_t added_ops;
} matmul_case;

static float *run_matmul(matmul_case test) {
    program code = {0};
    checkpoint source = {0};
    uint64_t seed = 1;
    view input = random_inputs(&code, TOKENS, COLUMNS, 1, &seed);
    view output = random_inputs(
        &code, TOKENS, test.epilogue == MATMUL_SWIGLU ? ROWS : test.count * ROWS, 1, &seed);
    op_matmul matmul = {.part_count = test.count, test.epilogue};
    for (int32_t i = 0; i < test.count; i++)
        matmul.parts[i] = (matmul_part){shuffled(&code, ROWS, (uint64_t)i, test.strides[i]),
                                        random_floats(&code, ROWS, 1, &seed)};
    program_add(&code, (op){OP_MATMUL, input, output, .matmul = matmul});
    add_export(&code, output);
    size_t before = code.op_count;
    pass_order_inputs(&code, &source);
    assert_true(checkpoint_ok(&source));
    assert_int_equal(code.op_count - before, test.added_ops);
    float *results = run_tokens(&code, (run_plan){"cpu", {1}, TOKENS, TOKENS});
    program_free(&code);
    return results;
}

TEST(parts_may_have_one_order_or_several_or_none) {
    static const matmul_case cases[] = {
        {MATMUL_STORE, 3, {5, 5, 5}, 1}, {MATMUL_STORE, 4, {5, 0, 7, 7}, 4},
        {MATMUL_ADD, 2, {0, 11}, 2},     {MATMUL_SWIGLU, 2, {7, 7}, 1},
        {MATMUL_SWIGLU, 2, {5, 7}, 4},
    };
    for (const matmul_case *test = cases; test < cases + COUNT_OF(cases); test++) {
        float *got = run_matmul(*test);
        float *expected = run_matmul((matmul_case){test->epilogue, test->count});
        int32_t width = test->epilogue == MATMUL_SWIGLU ? ROWS : test->count * ROWS;
        assert_near("a matmul", got, expected, (size_t)TOKENS * (size_t)width, 2e-6f);
        free(expected);
        free(got);
    }
}

TEST(a_table_out_of_order_is_refused) {
    program code = {0};
    checkpoint source = {0};
    view rows = program_add_buffer(&code, ROWS_TOKENS, COLUMNS);
    program_add(&code, (op){OP_EMBED, .output = rows, .embed = {shuffled(&code, ROWS, 1, 5)}});
    pass_order_inputs(&code, &source);
    assert_non_null(strstr(source.fault.message, "the columns of matrix"));
    program_free(&code);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(parts_may_have_one_order_or_several_or_none),
        cmocka_unit_test(a_table_out_of_order_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
