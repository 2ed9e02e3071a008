/* Every table's matmuls against the reference. */
#include "mixers.h"

#include "backend/cpu/matrix.h"
#include "checkpoint/codebook.h"
#include "checkpoint/ggml.h"

enum { TOKENS = 29 };
static const int32_t CHUNKS[] = {1, 2, 3, 7, 13, 0};
static const float ROUNDING = 1e-5f, SHORT_ROUNDING = 2e-4f;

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

/* The same for AVX2's halves, in which many large inputs would make steps coarser: each half of
 * every `span` has one 127, beside a 0, and otherwise small numbers. */
static float *spiky_inputs(program *code, int32_t tokens, int32_t columns, int32_t span,
                           uint64_t *seed) {
    float *values = random_floats(code, (size_t)tokens * columns, 16, seed);
    for (int32_t i = 0; i < tokens * columns; i++) {
        int32_t token = i / columns, apart = (i % span ^ (token + i / span * 4) % span) & ~2;
        float whole = apart == 0 ? copysignf(127, values[i]) : apart == 1 ? 0 : rintf(values[i]);
        values[i] = whole * ldexpf(1, (token + i / 32) % 3 - 7);
    }
    return values;
}

static float *inputs_for(program *code, weight_format format, int32_t columns, uint64_t *seed) {
    return format_has_runs(format)
               ? spiky_inputs(code, TOKENS, columns, format_bits(format) == 8 ? 8 : 16, seed)
               : exact_inputs(code, columns, seed);
}

/* Any format. Its first two rows have only the lowest and only the highest codes. */
static const weight *any_matrix(program *code, int32_t rows, int32_t columns, weight_format format,
                                uint64_t *seed) {
    if (format_mode(format) != MODE_NONE)
        return random_matrix(code, rows, columns, format, seed);
    weight *matrix = constants(code, 1, sizeof *matrix);
    *matrix = (weight){"matrix", rows, columns, format, WEIGHT_RANDOM, .seed = random_next(seed)};
    const row_sizes sizes = weight_row_sizes(matrix);
    uint8_t *values = constants(code, (size_t)rows, sizes.values);
    uint8_t *scales = constants(code, (size_t)rows, sizes.scales + 1);
    void *scratch = constants(code, weight_scratch_bytes(matrix) / 4 + 1, 4);
    for (int32_t i = 0; i < rows; i++) {
        weight_row row = weight_read_row(matrix, i, scratch);
        memcpy(values + i * sizes.values, row.values, sizes.values);
        memcpy(scales + i * sizes.scales, row.scales, sizes.scales);
    }
    const format_traits *traits = &format_table[format.id];
    memset(values, 0, sizes.values);
    memset(values + sizes.values, traits->codes == CODES_E4M3 ? 0xFE : 0xFF, sizes.values);
    for (size_t at = 0; traits->codes == CODES_BOOK && at < 2 * sizes.values;
         at += (size_t)traits->block_bytes)
        codebook_set_unit(format.id, values + at, 1e-4f);
    matrix->source = WEIGHT_STORED;
    matrix->data = (weight_row){values, scales};
    return matrix;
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
    if (format_mode(matmul.parts[0].matrix->format) != MODE_AFFINE &&
        matmul.epilogue == MATMUL_STORE)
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
    op_matmul matmul = {{{any_matrix(&code, rows, columns, format, &seed)}}, 1};
    check_matmul(what, &code, inputs_for(&code, format, columns, &seed), matmul, ROUNDING);
}

TEST(float_weights_of_odd_sizes) {
    for (float_type type = FLOAT_F32; type <= FLOAT_BF16; type++) {
        check_format((weight_format){type}, 1, 1);
        check_format((weight_format){type}, 37, 45);
        check_format((weight_format){type}, 64, 160);
    }
}

TEST(floats_that_may_be_rounded) {
    const int32_t widths[] = {1, 45, SHORT_SPAN, 2 * SHORT_SPAN + 76};
    for (size_t i = 0; i < 3 * COUNT_OF(widths); i++) {
        program code = {.may_round_floats = true};
        uint64_t seed = i;
        int32_t columns = widths[i / 3];
        op_matmul matmul = {.part_count = 2, .epilogue = i % 2 ? MATMUL_SWIGLU : MATMUL_STORE};
        for (int32_t part = 0; part < 2; part++)
            matmul.parts[part] =
                (matmul_part){any_matrix(&code, 141, columns, (weight_format){i % 3}, &seed),
                              random_floats(&code, 141, 0.1f, &seed)};
        check_matmul("shorts", &code, random_floats(&code, (size_t)TOKENS * columns, 1, &seed),
                     matmul, SHORT_ROUNDING);
    }
}

/* A product is largest where the input is the row itself, be that even or have a few peaks. */
TEST(no_sum_of_shorts_overflows_or_loses_a_nan) {
    program code = {.may_round_floats = true};
    float *rows = constants(&code, (size_t)TOKENS * SHORT_SPAN, sizeof *rows);
    for (int32_t i = 0; i < TOKENS * SHORT_SPAN; i++)
        rows[i] = i % SHORT_SPAN >= 1 << i / SHORT_SPAN % 9 ? 0 : i / SHORT_SPAN % 2 ? -1 : 1;
    weight matrix = {"matrix",    TOKENS,        SHORT_SPAN,
                     {FLOAT_F32}, WEIGHT_STORED, .data = {(const uint8_t *)rows}};
    view output = program_add_buffer(&code, ROWS_TOKENS, TOKENS);
    float *inputs = constants(&code, (size_t)TOKENS * SHORT_SPAN, sizeof *inputs);
    memcpy(inputs, rows, (size_t)TOKENS * SHORT_SPAN * sizeof *inputs);
    inputs[TOKENS * SHORT_SPAN - 1] = NAN;
    program_add(&code, (op){OP_MATMUL, add_inputs(&code, inputs, TOKENS, SHORT_SPAN), output,
                            .matmul = {{{&matrix}}, 1}});
    add_export(&code, output);
    device_name name;
    for (int32_t i = 0; cpu_device(i, &name); i++) {
        float *results = run_tokens(&code, (run_plan){name.text, {1}, TOKENS, TOKENS});
        for (int32_t token = 0; token < TOKENS; token++) {
            float share = results[token * TOKENS + token] / (float)(1 << token % 9);
            if (token == TOKENS - 1 ? !isnan(share) : !(fabsf(share - 1) < SHORT_ROUNDING))
                fail_msg("token %d gives %g on %s", token, share, name.text);
        }
        free(results);
    }
    program_free(&code);
}

/* A run is 256 columns, so these rows have whole ones, and the end of one if they can. */
TEST(every_format_group_and_type_of_scale) {
    for (format_id id = FORMAT_FLOATS + 1; id < FORMAT_COUNT; id++)
        for (int32_t group = 16; group <= format_table[id].max_group; group *= 2)
            for (float_type type = FLOAT_F32; type <= FLOAT_BF16; type++) {
                weight_format format = {type, id, group};
                int32_t least = format_column_step(format);
                if (format_has_group(id, group) &&
                    (type == FLOAT_F16 || format_table[id].scale_bytes == ONE_FLOAT))
                    check_format(format, 34 + (int32_t)id % 16,
                                 least == SUPER_COLUMNS    ? 2 * least
                                 : format_has_runs(format) ? SUPER_COLUMNS + 3 * least
                                                           : 3 * least);
            }
}

/* Inputs of one sign meet the largest codes: all of a span's, or only a few neighbours, or a few
 * that are four apart. Where sums have 16 bits, equal inputs round alike to as few as 31 steps. */
TEST(no_sum_overflows) {
    for (format_id id = FORMAT_FLOATS + 1; id < FORMAT_COUNT; id++) {
        weight_format format = format_usual(id);
        if (!format_has_runs(format))
            continue;
        program code = {0};
        uint64_t seed = id;
        float *inputs = constants(&code, (size_t)TOKENS * SUPER_COLUMNS, sizeof *inputs);
        for (int32_t i = 0; i < TOKENS * SUPER_COLUMNS; i++) {
            int32_t token = i / SUPER_COLUMNS, count = 1 << token / 4 % 6, at = i % 32;
            inputs[i] = (token & 2 ? at : at % 4 * 8 + at / 4) >= count ? 0 : token & 1 ? -1 : 1;
        }
        op_matmul matmul = {{{any_matrix(&code, 16, SUPER_COLUMNS, format, &seed)}}, 1};
        check_matmul(format_name(format), &code, inputs, matmul, 0.5f / 31);
    }
}

/* Bell-shaped inputs, with no outliers, are what sums in 16 bits cost the most. */
TEST(even_inputs_keep_enough_steps) {
    enum { ROWS = 32, COUNT = TOKENS * SUPER_COLUMNS };
    for (format_id id = FORMAT_SYMMETRIC4; id < FORMAT_COUNT; id++) {
        program code = {0};
        uint64_t seed = id;
        float *inputs = random_floats(&code, COUNT, 1, &seed);
        for (int32_t i = 0; i < 5 * COUNT; i++)
            inputs[i % COUNT] += random_signed(&seed);
        weight matrix = {"matrix", ROWS, SUPER_COLUMNS, format_usual(id), WEIGHT_RANDOM};
        view input = add_inputs(&code, inputs, TOKENS, SUPER_COLUMNS);
        view output = program_add_buffer(&code, ROWS_TOKENS, ROWS);
        program_add(&code, (op){OP_MATMUL, input, output, .matmul = {{{&matrix}}, 1}});
        add_export(&code, output);
        float *expected = run_tokens(&code, (run_plan){"reference", {1}, TOKENS, TOKENS});
        device_name name;
        for (int32_t i = 0; cpu_device(i, &name); i++) {
            float *got = run_tokens(&code, (run_plan){name.text, {1}, TOKENS, TOKENS});
            float errors = 0, sizes = 0;
            for (int32_t at = 0; at < TOKENS * ROWS; at++) {
                errors += powf(got[at] - expected[at], 2);
                sizes += powf(expected[at], 2);
            }
            bool is_wide = format_table[id].codes == CODES_IQ4 || id == FORMAT_IQ3_XXS;
            if (!(sqrtf(errors / sizes) < (is_wide ? 0.0085f : 0.006f)))
                fail_msg("%s on %s: %g", format_table[id].name, name.text, sqrtf(errors / sizes));
            free(got);
        }
        free(expected);
        program_free(&code);
    }
}

/* There are too many tokens for one band, and the last tile has one. */
TEST(bands_of_runs) {
    enum { MANY = 361 };
    program code = {0};
    uint64_t seed = 11;
    op_matmul matmul = {.part_count = 2, .epilogue = MATMUL_SWIGLU};
    for (int32_t i = 0; i < 2; i++)
        matmul.parts[i].matrix =
            any_matrix(&code, 260, SUPER_COLUMNS, format_usual(FORMAT_Q4_K), &seed);
    view input =
        add_inputs(&code, spiky_inputs(&code, MANY, SUPER_COLUMNS, 16, &seed), MANY, SUPER_COLUMNS);
    view output = program_add_buffer(&code, ROWS_TOKENS, 260);
    program_add(&code, (op){OP_MATMUL, input, output, .matmul = matmul});
    add_export(&code, output);
    check_program("bands", &code, (run_plan){.tokens = MANY}, (const int32_t[]){0}, ROUNDING);
    program_free(&code);
}

TEST(runs_beside_other_formats) {
    static const format_id mixtures[][3] = {{FORMAT_Q4_K, FORMAT_Q6_K, FORMAT_AFFINE4},
                                            {FORMAT_FLOATS, FORMAT_IQ2_S, FORMAT_SYMMETRIC8},
                                            {FORMAT_IQ3_XXS, FORMAT_IQ3_S, FORMAT_Q5_K}};
    for (size_t i = 0; i < 2 * COUNT_OF(mixtures); i++) {
        program code = {0};
        uint64_t seed = i;
        op_matmul matmul = {.part_count = i % 2 ? 2 : 3, .epilogue = i % 2 ? MATMUL_SWIGLU : 0};
        for (int32_t part = 0; part < matmul.part_count; part++) {
            weight_format format = format_usual(mixtures[i / 2][part]);
            format.group = MIN(format.group, 32);
            matmul.parts[part] = (matmul_part){any_matrix(&code, 37, SUPER_COLUMNS, format, &seed),
                                               random_floats(&code, 37, 1, &seed)};
        }
        check_matmul("mixture", &code,
                     spiky_inputs(&code, TOKENS, SUPER_COLUMNS, i / 2 == 1 ? 8 : 16, &seed), matmul,
                     ROUNDING);
    }
}

static void map_experts(backend *device) {
    device->maps_experts = true;
}

/* The first case has more tokens for an expert than a band holds. Inputs are rounded twice. */
TEST(experts_in_runs) {
    static const format_id mixtures[][EXPERT_PARTS] = {
        {FORMAT_Q4_K, FORMAT_Q4_K, FORMAT_SYMMETRIC5},
        {FORMAT_Q4_K, FORMAT_Q5_K, FORMAT_IQ4_NL},
        {FORMAT_IQ2_XS, FORMAT_IQ2_XS, FORMAT_SYMMETRIC8},
        {FORMAT_NVFP4_SCALED, FORMAT_NVFP4_SCALED, FORMAT_NVFP4_SCALED},
    };
    for (size_t i = 0; i < COUNT_OF(mixtures); i++) {
        const int32_t tokens = i ? 9 : MAX_BAND_TOKENS + 9;
        experts_case test = {SUPER_COLUMNS, 32, FLOAT_MODES[0], {4, 1, .shared = SHARED_PLAIN}};
        program code = experts_program(tokens, test);
        matmul_part *parts = code.ops[code.op_count - 3].experts.parts;
        for (size_t part = 0; part < EXPERT_PARTS; part++) {
            weight *matrix = (weight *)parts[part].matrix;
            *matrix = (weight){"experts",       matrix->rows,
                               matrix->columns, format_usual(mixtures[i][part]),
                               WEIGHT_RANDOM,   .seed = part};
        }
        adjust_device = i % 2 ? map_experts : NULL;
        check_program("experts", &code, (run_plan){.tokens = tokens},
                      (const int32_t[]){i ? 1 : 7, 0}, 2e-2f);
        adjust_device = NULL;
        program_free(&code);
    }
}

TEST(panels_are_hardly_larger_than_the_file) {
    const cpu_kernels *kernels = cpu_kernels_available(0);
    for (uint32_t type = 0; type < 64; type++) {
        const ggml_layout *layout = ggml_layout_find(type);
        if (!layout)
            continue;
        weight matrix = {"matrix", 64, 2048};
        assert_true(ggml_layout_bind(layout, NULL, NULL, &matrix));
        cpu_matrix planned = cpu_matrix_plan(&matrix, matrix.format, 1, kernels);
        size_t stored = ggml_layout_bytes(layout, (size_t)64 * 2048);
        size_t kept = planned.panel_bytes * (size_t)planned.panel_count;
        assert_true(kept >= stored && kept <= stored + stored / 10);
    }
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
                                     FLOAT_MODES[2],
                                     format_usual(FORMAT_NVFP4_SCALED),
                                     format_usual(FORMAT_FP8),
                                     format_usual(FORMAT_SYMMETRIC4),
                                     format_usual(FORMAT_IQ3_S)};
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        program code = {0};
        uint64_t seed = i;
        op_matmul matmul = {.part_count = 2, .epilogue = MATMUL_ADD};
        const int32_t columns = MAX(format_column_step(formats[i]), 128);
        for (int32_t part = 0; part < 2; part++) {
            int32_t rows = part ? 85 : 500;
            weight_format format = formats[part && i == 1 ? 0 : i];
            matmul.parts[part] = (matmul_part){any_matrix(&code, rows, columns, format, &seed),
                                               random_floats(&code, (size_t)rows, 1, &seed)};
        }
        check_matmul("pairs", &code, inputs_for(&code, formats[i], columns, &seed), matmul,
                     ROUNDING);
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
        program code = {0};
        uint64_t seed = (uint64_t)i;
        int32_t columns = 3 * MAX(format_column_step(format_example(i)), 128);
        const weight *table = any_matrix(&code, 45, columns, format_example(i), &seed);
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
    for (int32_t i = 0; cpu_device(i / FORMAT_COUNT, &name); i++) {
        program code = {0};
        uint64_t seed = 3;
        weight_format format = format_usual((format_id)(i % FORMAT_COUNT));
        float *inputs = random_floats(&code, (size_t)2 * SUPER_COLUMNS, 1, &seed);
        inputs[SUPER_COLUMNS + 6] = NAN;
        const weight *matrix = any_matrix(&code, 4, SUPER_COLUMNS, format, &seed);
        view input = add_inputs(&code, inputs, 2, SUPER_COLUMNS);
        view output = program_add_buffer(&code, ROWS_TOKENS, 4);
        program_add(&code, (op){OP_MATMUL, input, output, .matmul = {{{matrix}}, 1}});
        add_export(&code, output);
        float *results = run_tokens(&code, (run_plan){name.text, {1}, 2, 2});
        if (!isfinite(results[3]) || !isnan(results[7]))
            fail_msg("%s on %s", format_name(format), name.text);
        free(results);
        program_free(&code);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(float_weights_of_odd_sizes),
        cmocka_unit_test(floats_that_may_be_rounded),
        cmocka_unit_test(no_sum_of_shorts_overflows_or_loses_a_nan),
        cmocka_unit_test(every_format_group_and_type_of_scale),
        cmocka_unit_test(no_sum_overflows),
        cmocka_unit_test(even_inputs_keep_enough_steps),
        cmocka_unit_test(bands_of_runs),
        cmocka_unit_test(runs_beside_other_formats),
        cmocka_unit_test(experts_in_runs),
        cmocka_unit_test(panels_are_hardly_larger_than_the_file),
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
