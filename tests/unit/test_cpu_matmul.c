/* Every table's matmuls against the reference. */
#include "device.h"

enum { TOKENS = 29 };
static const int32_t CHUNKS[] = {1, 2, 3, 7, 13, 0};
static const float ROUNDING = 1e-5f;

/* Whole numbers that reach 127 in every 16, which int8 holds exactly. That lets a quantized matmul
 * be held to the tolerance of a float one. */
static float *exact_inputs(program *code, int32_t columns, uint64_t *seed) {
    float *values = random_floats(code, (size_t)TOKENS * columns, 127, seed);
    for (int32_t i = 0; i < TOKENS * columns; i++) {
        int32_t token = i / columns;
        float whole = i % columns % 16 == token % 16 ? copysignf(127, values[i]) : rintf(values[i]);
        values[i] = (token == 0 ? 127 : token == 1 ? -127 : whole) * ldexpf(1, token % 3 - 7);
    }
    return values;
}

static void check_matmul(const char *what, program *code, const float *inputs, op_matmul matmul,
                         float tolerance) {
    view input = add_inputs(code, inputs, TOKENS, matmul.parts[0].matrix->columns);
    int32_t width = 0;
    for (int32_t i = 0; i < (matmul.epilogue == MATMUL_SWIGLU ? 1 : matmul.part_count); i++)
        width += matmul.parts[i].matrix->rows;
    /* The columns on either side show any write that strays. */
    uint64_t seed = 1;
    const float *before = random_floats(code, (size_t)TOKENS * (width + 40), 1, &seed);
    if (format_mode(matmul.parts[0].matrix->format) && matmul.epilogue == MATMUL_STORE)
        before = constants(code, (size_t)TOKENS * (width + 40), sizeof *before); /* may be tiny */
    view whole = add_inputs(code, before, TOKENS, width + 40);
    program_add(code, (op){OP_MATMUL, input, view_slice(whole, 3, width), .matmul = matmul});
    add_export(code, whole);
    check_program(what, code, (run_plan){.tokens = TOKENS}, CHUNKS, tolerance);
    program_free(code);
}

static void check_format(weight_format format, int32_t rows, int32_t columns) {
    program code = {0};
    uint64_t seed = (uint64_t)rows * 1000 + columns + format_bits(format);
    char what[128];
    snprintf(what, sizeof what, "%d by %d, %s, group %d, type %d", rows, columns,
             format_name(format), format.group, format.type);
    op_matmul matmul = {{{random_matrix(&code, rows, columns, format, &seed)}}, 1};
    check_matmul(what, &code, exact_inputs(&code, columns, &seed), matmul, ROUNDING);
}

TEST(float_weights_of_odd_sizes) {
    for (float_type type = FLOAT_F32; type <= FLOAT_BF16; type++) {
        check_format((weight_format){type}, 1, 1);
        check_format((weight_format){type}, 37, 45);
        check_format((weight_format){type}, 64, 160);
    }
}

TEST(every_format_group_and_type_of_scale) {
    for (format_id id = FORMAT_FLOATS + 1; id < FORMAT_COUNT; id++)
        for (int32_t group = format_table[id].block; format_has_group(id, group); group *= 2)
            for (float_type type = FLOAT_F32; type <= FLOAT_BF16; type++)
                if (device_has_format("cpu", (weight_format){type, id, group}))
                    check_format((weight_format){type, id, group}, 34 + (int32_t)id, 3 * group);
}

TEST(small_floats) {
    for (size_t i = 0; i < COUNT_OF(FLOAT_MODES); i++)
        for (int32_t groups = 1; groups <= 10; groups += 3)
            check_format(FLOAT_MODES[i], 37, groups * FLOAT_MODES[i].group);
}

/* Each matrix has one scale, so that no larger one can hide a mistake in it. */
TEST(small_floats_with_every_kind_of_scale) {
    static const uint8_t e4m3[] = {1, 7, 8, 9, 0x10, 0x3B, 0x7E, 0x83, 0xC5};
    static const uint8_t e8m0[] = {40, 64, 100, 126, 127, 128, 129, 170, 200};
    for (size_t i = 0; i < COUNT_OF(FLOAT_MODES) * COUNT_OF(e4m3); i++) {
        program code = {0};
        uint64_t seed = i;
        weight_format format = FLOAT_MODES[i / COUNT_OF(e4m3)];
        const weight *matrix = random_matrix(&code, 9, 64, format, &seed);
        size_t count = 9 * weight_row_sizes(matrix).scales;
        uint8_t *scales = (uint8_t *)matrix->data.scales;
        memset(scales, (format_mode(format) == MODE_NVFP4 ? e4m3 : e8m0)[i % COUNT_OF(e4m3)],
               count);
        scales[count - 1] = 0;
        /* Nor may large codes hide the subnormal ones. */
        for (size_t at = 0;
             format_bits(format) == 8 && i % 2 && at < 9 * weight_row_sizes(matrix).values; at++)
            ((uint8_t *)matrix->data.values)[at] &= 0x8F;
        check_matmul("scales", &code, exact_inputs(&code, 64, &seed), (op_matmul){{{matrix}}, 1},
                     ROUNDING);
    }
}

TEST(rows_too_long_for_one_band) {
    check_format((weight_format){FLOAT_BF16, FORMAT_AFFINE4, 64}, 19, 20480);
}

TEST(parts_of_different_formats_with_biases) {
    for (matmul_epilogue epilogue = MATMUL_STORE; epilogue <= MATMUL_ADD; epilogue++) {
        program code = {0};
        uint64_t seed = 7;
        const weight_format formats[] = {
            {FLOAT_BF16, FORMAT_AFFINE4, 64}, {FLOAT_F16}, {FLOAT_F16, FORMAT_AFFINE6, 64}};
        op_matmul matmul = {.part_count = 3, .epilogue = epilogue};
        for (int32_t i = 0; i < 3; i++)
            matmul.parts[i] =
                (matmul_part){random_matrix(&code, 50 - 17 * i, 128, formats[i], &seed),
                              i == 1 ? NULL : random_floats(&code, 50, 1, &seed)};
        check_matmul("parts", &code, exact_inputs(&code, 128, &seed), matmul, ROUNDING);
    }
}

/* With enough panels, a lone tile takes two at once: of one part or of two, alike or not. */
TEST(panels_in_pairs) {
    const weight_format formats[] = {{FLOAT_BF16, FORMAT_AFFINE4, 64},
                                     {FLOAT_F16, FORMAT_AFFINE4, 64},
                                     {FLOAT_F16},
                                     FLOAT_MODES[0],
                                     FLOAT_MODES[1],
                                     FLOAT_MODES[2]};
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        program code = {0};
        uint64_t seed = i;
        op_matmul matmul = {.part_count = 2, .epilogue = MATMUL_ADD};
        for (int32_t part = 0; part < 2; part++) {
            int32_t rows = part ? 85 : 500;
            weight_format format = formats[part && i == 1 ? 0 : i];
            matmul.parts[part] = (matmul_part){random_matrix(&code, rows, 128, format, &seed),
                                               random_floats(&code, (size_t)rows, 1, &seed)};
        }
        check_matmul("pairs", &code, exact_inputs(&code, 128, &seed), matmul, ROUNDING);
    }
}

TEST(gated_parts) {
    program code = {0};
    uint64_t seed = 8;
    op_matmul matmul = {.part_count = 2, .epilogue = MATMUL_SWIGLU};
    for (int32_t i = 0; i < 2; i++) {
        weight_format format = {FLOAT_BF16, i ? FORMAT_AFFINE8 : FORMAT_AFFINE4, 64};
        matmul.parts[i] = (matmul_part){random_matrix(&code, 75, 64, format, &seed),
                                        random_floats(&code, 75, i ? 1 : 150, &seed)};
    }
    check_matmul("swiglu", &code, exact_inputs(&code, 64, &seed), matmul, ROUNDING);
}

/* Through an identity matrix, the error is that of rounding to the nearest of 255 steps. */
TEST(inputs_are_rounded_to_the_nearest_step) {
    enum { SIZE = 64 };
    for (int32_t bits = 4; bits <= 8; bits += 4) {
        program code = {0};
        uint64_t seed = 9;
        uint8_t *codes = constants(&code, SIZE, SIZE);
        float *scales = constants(&code, 2 * (size_t)SIZE, sizeof(float));
        for (int32_t i = 0; i < SIZE; i++) {
            int32_t bit = (i * SIZE + i) * bits;
            codes[bit / 8] = (uint8_t)(1 << bit % 8);
            scales[i] = 1;
        }
        weight identity = {"identity",
                           SIZE,
                           SIZE,
                           {FLOAT_F32, bits == 4 ? FORMAT_AFFINE4 : FORMAT_AFFINE8, SIZE},
                           .data = {codes, (uint8_t *)scales, (uint8_t *)(scales + SIZE)}};
        float *inputs = random_floats(&code, (size_t)TOKENS * SIZE, 1, &seed);
        memset(inputs, 0, SIZE * sizeof *inputs);
        check_matmul("identity", &code, inputs, (op_matmul){{{&identity}}, 1}, 0.501f / 127);
    }
}

TEST(a_tied_table_is_read_back_from_its_panels) {
    for (int32_t i = 0; i < FORMAT_EXAMPLES; i++) {
        if (!device_has_format("cpu", format_example(i)))
            continue;
        program code = {0};
        uint64_t seed = (uint64_t)i;
        int32_t columns = 3 * MAX(format_example(i).group, 64);
        const weight *table = random_matrix(&code, 45, columns, format_example(i), &seed);
        view rows = program_add_buffer(&code, ROWS_TOKENS, columns);
        program_add(&code, (op){OP_EMBED, .output = rows, .embed = {table}});
        program_add(&code, (op){OP_MATMUL, rows, program_add_buffer(&code, ROWS_TOKENS, 45),
                                .matmul = {{{table}}, 1}});
        add_export(&code, rows);
        check_program("tied", &code, (run_plan){.tokens = 45}, (const int32_t[]){0}, 0);
        program_free(&code);
    }
}

TEST(a_nan_is_not_lost_in_rounding) {
    device_name name;
    for (int32_t i = 0; cpu_device(i, &name); i++) {
        program code = {0};
        uint64_t seed = 3;
        float *inputs = random_floats(&code, 128, 1, &seed);
        inputs[70] = NAN;
        const weight *matrix =
            random_matrix(&code, 4, 64, (weight_format){FLOAT_F16, FORMAT_AFFINE4, 64}, &seed);
        view input = add_inputs(&code, inputs, 2, 64);
        view output = program_add_buffer(&code, ROWS_TOKENS, 4);
        program_add(&code, (op){OP_MATMUL, input, output, .matmul = {{{matrix}}, 1}});
        add_export(&code, output);
        float *results = run_tokens(&code, (run_plan){name.text, {1}, 2, 2});
        assert_true(isfinite(results[3]) && isnan(results[7]));
        free(results);
        program_free(&code);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(float_weights_of_odd_sizes),
        cmocka_unit_test(every_format_group_and_type_of_scale),
        cmocka_unit_test(small_floats),
        cmocka_unit_test(small_floats_with_every_kind_of_scale),
        cmocka_unit_test(rows_too_long_for_one_band),
        cmocka_unit_test(parts_of_different_formats_with_biases),
        cmocka_unit_test(panels_in_pairs),
        cmocka_unit_test(gated_parts),
        cmocka_unit_test(inputs_are_rounded_to_the_nearest_step),
        cmocka_unit_test(a_tied_table_is_read_back_from_its_panels),
        cmocka_unit_test(a_nan_is_not_lost_in_rounding),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
