/* Hopper's 8-bit products against the reference. Most inputs here are such that rounding them to
 * E4M3 changes nothing, so that a fault cannot hide behind the rounding. */

/* FP8 tensor cores keep 14 bits of their sums. */
#define ROUNDING 4e-3f
#include "matmul.h"

#include "checkpoint/small_floats.h"

enum { SLAB = 128, SPAN = 512, WIDE = 2048 };

static const weight_format FP8 = {FLOAT_F32, FORMAT_FP8, SLAB};

/* Each span of a row has a scale of its own; some are all zeros. */
static float *exact_inputs(program *code, int32_t tokens, int32_t columns, uint64_t *seed) {
    size_t count = (size_t)tokens * (size_t)columns;
    float *values = constants(code, count, sizeof *values);
    float scale = 0;
    for (float *slab = values; slab < values + count; slab += SLAB) {
        if ((slab - values) % columns % SPAN == 0)
            scale = (float)random_below(seed, 16) / 4096;
        for (int32_t i = 0; i < SLAB; i++)
            slab[i] = scale * float_from_e4m3(float_to_e4m3(300 * random_signed(seed)));
        slab[random_below(seed, SLAB)] = scale * 448;
    }
    return values;
}

static void check_exact(const char *what, program *code, op_matmul matmul, int32_t tokens,
                        const int32_t *chunks) {
    uint64_t seed = 1;
    int32_t columns = matmul.parts[0].matrix->columns, width = 0;
    for (int32_t i = 0; i < matmul.part_count; i++)
        width += matmul.parts[i].matrix->rows;
    view input = add_inputs(code, exact_inputs(code, tokens, columns, &seed), tokens, columns);
    int32_t all = width + (width % 2 ? 6 : 40); /* as in check_matmul */
    view whole = add_inputs(code, random_floats(code, (size_t)tokens * all, 1, &seed), tokens, all);
    program_add(code, (op){OP_MATMUL, input, view_slice(whole, 6, width), .matmul = matmul});
    add_export(code, whole);
    check_on_card(what, code, (run_plan){.tokens = tokens}, chunks, ROUNDING);
}

static void check_sizes(int32_t rows, int32_t columns, int32_t tokens, const int32_t *chunks) {
    program code = {0};
    uint64_t seed = (uint64_t)rows;
    op_matmul matmul = {
        {{any_matrix(&code, rows, columns, FP8, &seed)}}, 1, rows % 2 ? MATMUL_STORE : MATMUL_ADD};
    check_exact("sizes", &code, matmul, tokens, chunks);
}

TEST(long_rows_are_split) {
    check_sizes(135, 115 * SLAB, SIZES(257, 65, 129, 256, 257));
    check_sizes(4096, 17 * SLAB, SIZES(200, 200, 100));
}

TEST(more_rows_or_tokens_than_one_wave_holds) {
    check_sizes(17200, WIDE, SIZES(67, 67));
    check_sizes(301, WIDE, SIZES(2400, 2400, 1111));
}

TEST(parts_differ_in_their_scales_and_biases) {
    program code = {0};
    uint64_t seed = 3;
    op_matmul matmul = {.part_count = 3};
    for (int32_t i = 0; i < 3; i++) {
        weight_format format = {(float_type)((i + 2) % 3), FORMAT_FP8, SLAB};
        matmul.parts[i] = (matmul_part){any_matrix(&code, 200 - 50 * i, WIDE, format, &seed),
                                        i == 1 ? NULL : random_floats(&code, 200, 1, &seed)};
    }
    check_exact("parts", &code, matmul, SIZES(300, 300, 150));
}

/* A norm, a gated matmul, and a last matmul that takes its packed rows. */
static void check_gated(int32_t inner, weight_format format, float tolerance, int32_t tokens,
                        const int32_t *chunks) {
    program code = {0};
    uint64_t seed = 8;
    float *values = exact_inputs(&code, tokens, WIDE, &seed);
    float *gain = constants(&code, WIDE, sizeof *gain);
    for (size_t i = 0; i < WIDE; i++)
        gain[i] = ldexpf(1, random_below(&seed, 3) - 1);
    for (size_t i = 0; i < (size_t)tokens * WIDE; i++)
        values[i] *= 64 / gain[i % WIDE];
    view input = add_inputs(&code, values, tokens, WIDE);
    view normed = program_add_buffer(&code, ROWS_TOKENS, WIDE);
    view gated = program_add_buffer(&code, ROWS_TOKENS, inner);
    view output = program_add_buffer(&code, ROWS_TOKENS, 200);
    op_matmul matmul = {.part_count = 2, .epilogue = MATMUL_SWIGLU};
    for (int32_t i = 0; i < 2; i++)
        matmul.parts[i] = (matmul_part){any_matrix(&code, inner, WIDE, FP8, &seed),
                                        random_floats(&code, (size_t)inner, 1, &seed)};
    const weight *last = any_matrix(&code, 200, inner, format, &seed);
    program_add(&code, (op){OP_NORM, input, normed, .norm = {gain, WIDE, 1e-6f}});
    program_add(&code, (op){OP_MATMUL, normed, gated, .matmul = matmul});
    program_add(&code, (op){OP_MATMUL, gated, output, .matmul = {{{last}}, 1}});
    add_export(&code, output);
    check_on_card("gated", &code, (run_plan){.tokens = tokens}, chunks, tolerance);
}

TEST(gated_parts) {
    check_gated(192, (weight_format){FLOAT_BF16}, ROUNDING, SIZES(333, 333, 99));
    check_gated(75, (weight_format){FLOAT_BF16}, ROUNDING, SIZES(99, 99));
}

/* Here E4M3's three digits do show. */
TEST(packed_rows_are_rounded) {
    check_gated(WIDE + SLAB, FP8, 0.04f, SIZES(140, 140, 70));
}

/* Of a product, as a share of its root mean square. */
static double error_of(const char *device, int32_t columns, int32_t tokens, bool is_exact) {
    enum { ROWS = 4250 };
    program code = {0};
    uint64_t seed = 5;
    float *values = is_exact ? exact_inputs(&code, tokens, columns, &seed)
                             : random_floats(&code, (size_t)tokens * (size_t)columns, 1, &seed);
    view input = add_inputs(&code, values, tokens, columns);
    view output = program_add_buffer(&code, ROWS_TOKENS, ROWS);
    program_add(&code, (op){OP_MATMUL, input, output,
                            .matmul = {{{any_matrix(&code, ROWS, columns, FP8, &seed)}}, 1}});
    add_export(&code, output);
    float *got = run_tokens(&code, (run_plan){device, .tokens = tokens, .chunk = tokens});
    float *exact =
        run_tokens(&code, (run_plan){"cuda:portable", .tokens = tokens, .chunk = tokens});
    double errors = 0, squares = 0;
    for (size_t i = 0; i < (size_t)ROWS * (size_t)tokens; i++)
        errors += pow((double)got[i] - exact[i], 2), squares += pow(exact[i], 2);
    free(got);
    free(exact);
    program_free(&code);
    return sqrt(errors / squares);
}

/* Evenly spread values lose 2.4% to E4M3. The longest sums, unsplit, add little to that. */
TEST(errors_are_those_of_rounding_the_inputs) {
    assert_true(error_of("cuda", 14336, 1000, true) < 0.005);
    assert_true(error_of("cuda", 4096, 1000, false) < 0.025);
}

/* An argument is a pattern for the tests to run. */
int main(int count, char **arguments) {
    cmocka_set_test_filter(count > 1 ? arguments[1] : NULL);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(long_rows_are_split),
        cmocka_unit_test(more_rows_or_tokens_than_one_wave_holds),
        cmocka_unit_test(parts_differ_in_their_scales_and_biases),
        cmocka_unit_test(gated_parts),
        cmocka_unit_test(errors_are_those_of_rounding_the_inputs),
        cmocka_unit_test(packed_rows_are_rounded),
    };
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
