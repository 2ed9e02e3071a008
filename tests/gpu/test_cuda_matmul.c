/* The card's matmuls and embeddings against the reference. */

/* Inputs and weights are each rounded to f16, to within 2^-11 of themselves. */
#define ROUNDING 1e-3f
#include "matmul.h"
#include "mixers.h"

/* The floats are of this type, where the format lets them differ. */
static weight_format usual(format_id id, float_type type) {
    return (weight_format){type, id, format_table[id].group};
}

static op *find_op(const program *code, op_kind kind) {
    op *found = code->ops;
    while (found->kind != kind)
        found++;
    return found;
}

TEST(float_weights_of_odd_sizes) {
    check_format((weight_format){FLOAT_F32}, 1, 1, SIZES(5, 3));
    check_format((weight_format){FLOAT_F16}, 37, 45, SIZES(30, 29));
    check_format((weight_format){FLOAT_BF16}, 300, 1000, SIZES(71, 2, 69));
}

TEST(every_format_group_and_type_of_scale) {
    for (format_id id = FORMAT_FLOATS + 1; id < FORMAT_COUNT; id++)
        for (int32_t turn = 0; turn < 3; turn++) {
            const format_traits *traits = &format_table[id];
            weight_format format = {(float_type)((id + turn) % 3), id,
                                    MIN(traits->block << turn, traits->max_group)};
            int32_t chunk = (const int32_t[]){13, 50, 130}[turn];
            check_format(format, 134 + (int32_t)id, 5 * format_column_step(format),
                         SIZES(chunk + 1 + turn % 2, chunk));
        }
}

/* Of multiplying by the identity, over that of rounding each weight to f16's 11 bits. */
static double operand_error(weight_format format, const char *device, int32_t chunk) {
    enum { ROWS = 48, COLUMNS = 256 };
    program code = {0};
    uint64_t seed = format.id;
    const weight matrix = {"matrix", ROWS, COLUMNS, format, WEIGHT_RANDOM, .seed = seed};
    float *identity = constants(&code, (size_t)COLUMNS * COLUMNS, sizeof *identity);
    for (size_t i = 0; i < COLUMNS; i++)
        identity[i * COLUMNS + i] = 1;
    view input = add_inputs(&code, identity, COLUMNS, COLUMNS);
    view output = program_add_buffer(&code, ROWS_TOKENS, ROWS);
    program_add(&code, (op){OP_MATMUL, input, output, .matmul = {{{&matrix}}, 1}});
    add_export(&code, output);
    float *got = run_tokens(&code, (run_plan){device, .tokens = COLUMNS, .chunk = chunk});
    float *exact = run_tokens(&code, (run_plan){"reference", .tokens = COLUMNS, .chunk = COLUMNS});
    double errors = 0, roundings = 0;
    for (size_t i = 0; i < (size_t)ROWS * COLUMNS; i++) {
        errors += pow((double)got[i] - exact[i], 2);
        roundings += exact[i] == 0 ? 0 : ldexp(1, 2 * (ilogbf(exact[i]) - 10)) / 12;
    }
    free(got);
    free(exact);
    program_free(&code);
    return sqrt(errors / roundings);
}

TEST(weights_are_rounded_once) {
    device_name name;
    for (int32_t i = 0; i < 2 && gpu_device(i, &name); i++) /* tiled, and then streamed */
        for (format_id id = FORMAT_FLOATS; id < FORMAT_COUNT; id++) {
            weight_format format = usual(id, id == FORMAT_FP8 ? FLOAT_F32 : FLOAT_F16);
            double error = operand_error(format, name.text, i ? 2 : 256);
            /* These two have products of a level and a count that f16 rounds. */
            bool is_long = id == FORMAT_Q6_K || id == FORMAT_IQ4_XS;
            if (!(error < (is_long ? 1.4 : id == FORMAT_Q2_K ? 1.2 : 1.1)))
                fail_msg("%s on %s: %.2f roundings", format_name(format), name.text, error);
        }
}

TEST(small_floats) {
    for (size_t i = 0; i < COUNT_OF(FLOAT_MODES); i++) {
        weight_format format = FLOAT_MODES[i];
        check_format(format, 135, 7 * format.group, SIZES(14, 13, 2));
        check_format(format, 300, 640, SIZES(180, 130));
    }
}

TEST(long_rows_are_split) {
    check_format((weight_format){FLOAT_BF16, FORMAT_AFFINE4, 64}, 150, 20480, SIZES(26, 1, 24, 7));
    check_format((weight_format){FLOAT_BF16, FORMAT_AFFINE8, 64}, 260, 4096, SIZES(190, 128, 160));
    check_format((weight_format){FLOAT_BF16, FORMAT_AFFINE4, 64}, 16, 131072, SIZES(3, 2));
    const format_id stepped[] = {FORMAT_Q4_K, FORMAT_Q6_K, FORMAT_IQ3_S};
    for (size_t i = 0; i < COUNT_OF(stepped); i++)
        check_format(usual(stepped[i], FLOAT_F16), 150, 43 * SUPER_COLUMNS, SIZES(26, 2, 25));
}

TEST(more_rows_and_tokens_than_one_wave_holds) {
    check_format((weight_format){FLOAT_BF16, FORMAT_AFFINE4, 64}, 150001, 64, SIZES(5, 3, 4));
    const format_id ids[] = {FORMAT_FLOATS, FORMAT_AFFINE4, FORMAT_AFFINE8};
    for (size_t i = 0; i < COUNT_OF(ids); i++)
        check_format(format_usual(ids[i]), 6400, 448, SIZES(1300, 1270));
}

TEST(parts_of_different_formats_with_biases) {
    check_mixed_parts(SIZES(29, 27));
}

/* Blocks of threads go from section to section, and from codebook to codebook. */
TEST(parts_keep_their_formats) {
    const struct {
        int32_t rows[MATMUL_MAX_PARTS];
        format_id ids[MATMUL_MAX_PARTS];
    } cases[] = {
        {{4096, 1024, 1024}, {FORMAT_Q4_K, FORMAT_Q4_K, FORMAT_Q6_K}},
        {{1500, 2, 1500, 1501}, {FORMAT_IQ1_M, FORMAT_FLOATS, FORMAT_IQ3_S, FORMAT_IQ2_S}},
        {{30, 34, 16, 1}, {FORMAT_SYMMETRIC8, FORMAT_IQ2_XXS, FORMAT_IQ2_XXS, FORMAT_NVFP4_SCALED}},
        {{21, 20, 9}, {FORMAT_IQ3_XXS, FORMAT_Q2_K, FORMAT_NVFP4_SCALED}}, /* these become f16 */
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        program code = {0};
        uint64_t seed = i;
        op_matmul matmul = {.epilogue = i % 2 ? MATMUL_ADD : MATMUL_STORE};
        for (int32_t part = 0; part < MATMUL_MAX_PARTS && cases[i].rows[part]; part++) {
            int32_t rows = cases[i].rows[part];
            matmul.parts[matmul.part_count++] = (matmul_part){
                any_matrix(&code, rows, 512, usual(cases[i].ids[part], FLOAT_F16), &seed),
                random_floats(&code, (size_t)rows, 1, &seed)};
        }
        check_matmul("sections", &code, matmul, SIZES(i < 2 ? 1001 : 41, i < 2 ? 1000 : 39, 20));
    }
}

TEST(experts_and_heads_in_mixed_formats) {
    enum { COUNT = 6, HIDDEN = 512, TOKENS = 202 };
    const struct {
        int32_t inner;
        format_id ids[EXPERT_PARTS];
    } cases[] = {{256, {FORMAT_Q4_K, FORMAT_Q4_K, FORMAT_Q6_K}},
                 {256, {FORMAT_IQ2_XS, FORMAT_IQ3_XXS, FORMAT_IQ4_XS}},
                 {96, {FORMAT_Q3_K, FORMAT_Q5_K, FORMAT_IQ4_NL}},
                 {37, {FORMAT_NVFP4_SCALED, FORMAT_FP8, FORMAT_FLOATS}}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        uint64_t seed = i;
        int32_t inner = cases[i].inner;
        experts_case test = {HIDDEN,     inner,           {FLOAT_F16, .group = 1}, {COUNT, 2},
                             (int32_t)i, .biases = i % 2, .weighs_input = i == 2};
        program code = experts_program(TOKENS, test);
        for (int part = 0; part < EXPERT_PARTS; part++) {
            const weight **matrix = &find_op(&code, OP_EXPERTS)->experts.parts[part].matrix;
            *matrix = any_matrix(&code, (*matrix)->rows, (*matrix)->columns,
                                 usual(cases[i].ids[part], FLOAT_F32), &seed);
        }
        check_on_card("experts", &code, (run_plan){.tokens = TOKENS}, (const int32_t[]){200, 67, 0},
                      2 * ROUNDING);
        code = heads_program(75, (heads_case){3, 4, 130, 256, {FLOAT_F16}});
        find_op(&code, OP_HEADS)->heads.matrix =
            any_matrix(&code, 3 * 130, 256, usual(cases[i].ids[0], FLOAT_F32), &seed);
        check_on_card("heads", &code, (run_plan){.tokens = 75}, (const int32_t[]){73, 0}, ROUNDING);
    }
}

/* A norm, a gated matmul and a second matmul, which are fused where the widths allow. */
static void check_gated(int32_t hidden, int32_t inner, float size, format_id gate,
                        format_id value) {
    enum { TOKENS = 45 };
    program code = {0};
    uint64_t seed = 8;
    view input = add_inputs(&code, random_floats(&code, (size_t)TOKENS * hidden, 3e5f, &seed),
                            TOKENS, hidden);
    view normed = program_add_buffer(&code, ROWS_TOKENS, hidden);
    view gated = program_add_buffer(&code, ROWS_TOKENS, inner);
    view output = program_add_buffer(&code, ROWS_TOKENS, 50);
    op_norm norm = {random_floats(&code, (size_t)hidden, size, &seed), hidden, 1e-6f};
    op_matmul matmul = {.part_count = 2, .epilogue = MATMUL_SWIGLU};
    for (int32_t i = 0; i < 2; i++)
        matmul.parts[i] =
            (matmul_part){any_matrix(&code, inner, hidden, format_usual(i ? value : gate), &seed),
                          random_floats(&code, (size_t)inner, 1, &seed)};
    const weight *last = random_matrix(&code, 50, inner, (weight_format){FLOAT_BF16}, &seed);
    program_add(&code, (op){OP_NORM, input, normed, .norm = norm});
    program_add(&code, (op){OP_MATMUL, normed, gated, .matmul = matmul});
    program_add(&code, (op){OP_MATMUL, gated, output, .matmul = {{{last}}, 1}});
    add_export(&code, output);
    check_on_card("gated", &code, (run_plan){.tokens = TOKENS}, (const int32_t[]){2, 42, 0},
                  2 * ROUNDING);
}

TEST(gated_parts) {
    for (format_id value = FORMAT_AFFINE4; value <= FORMAT_AFFINE5; value++) {
        check_gated(64, 75, 1, FORMAT_AFFINE4, value);
        check_gated(8256, 192, 1, FORMAT_AFFINE4, value);
    }
    check_gated(256, 1088, 1, FORMAT_Q5_K, FORMAT_Q5_K);
    check_gated(256, 1088, 1, FORMAT_IQ1_S, FORMAT_IQ4_XS);
}

TEST(gated_values_may_pass_the_range_of_f16) {
    check_gated(64, 128, 400, FORMAT_AFFINE8, FORMAT_AFFINE8);
    check_gated(64, 128, 400, FORMAT_AFFINE4, FORMAT_AFFINE8);
}

/* Each row has its own power of two, and so bf16 values of any size come back as they were. */
TEST(a_table_is_read_back_from_its_tiles) {
    for (format_id id = FORMAT_FLOATS; id <= FORMAT_AFFINE8; id++) {
        program code = {0};
        uint64_t seed = id;
        weight_format format = {FLOAT_BF16, id, 32 << (id + 2) % 3};
        const weight *table = random_matrix(&code, 45, 384, format, &seed);
        for (size_t at = 0; !format_is_quantized(format) && at < (size_t)45 * 384; at++)
            float_store(FLOAT_BF16, (void *)table->data.values, at, 1e20f * random_signed(&seed));
        view rows = program_add_buffer(&code, ROWS_TOKENS, 384);
        program_add(&code, (op){OP_EMBED, .output = rows, .embed = {table}});
        add_export(&code, rows);
        check_on_card("table", &code, (run_plan){.tokens = 45}, (const int32_t[]){45, 0}, 1e-7f);
    }
}

/* The weights are so small that their f16 scales are subnormal. FP8's f32 scales keep 22 bits. */
TEST(tables_of_other_formats_keep_their_values) {
    enum { ROWS = 21, COLUMNS = 512 };
    for (format_id id = FORMAT_MXFP4; id < FORMAT_COUNT; id++) {
        program code = {0};
        weight_format format = usual(id, id == FORMAT_FP8 ? FLOAT_F32 : FLOAT_F16);
        const weight table = {"table", ROWS, COLUMNS, format, WEIGHT_RANDOM, .spread = 2e-3f};
        const weight mapped = {"mapped", ROWS, COLUMNS, format, WEIGHT_RANDOM, .spread = 2e-3f};
        view rows = program_add_buffer(&code, ROWS_TOKENS, 2 * COLUMNS);
        program_add(&code,
                    (op){OP_EMBED, .output = view_slice(rows, 0, COLUMNS), .embed = {&table}});
        program_add(&code, (op){OP_EMBED, .output = view_slice(rows, COLUMNS, COLUMNS),
                                .embed = {&mapped, .stays_mapped = true}});
        add_export(&code, rows);
        check_on_card(format_name(format), &code, (run_plan){.tokens = ROWS},
                      (const int32_t[]){ROWS, 0}, 3e-7f);
    }
}

/* An argument is a pattern for the tests to run. */
int main(int count, char **arguments) {
    cmocka_set_test_filter(count > 1 ? arguments[1] : NULL);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_table_is_read_back_from_its_tiles),
        cmocka_unit_test(float_weights_of_odd_sizes),
        cmocka_unit_test(every_format_group_and_type_of_scale),
        cmocka_unit_test(tables_of_other_formats_keep_their_values),
        cmocka_unit_test(weights_are_rounded_once),
        cmocka_unit_test(parts_keep_their_formats),
        cmocka_unit_test(experts_and_heads_in_mixed_formats),
        cmocka_unit_test(small_floats),
        cmocka_unit_test(long_rows_are_split),
        cmocka_unit_test(more_rows_and_tokens_than_one_wave_holds),
        cmocka_unit_test(parts_of_different_formats_with_biases),
        cmocka_unit_test(gated_parts),
        cmocka_unit_test(gated_values_may_pass_the_range_of_f16),
    };
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
