/* The card's matmuls and embeddings against the reference. */

/* Inputs and weights are each rounded to f16, to within 2^-11 of themselves. */
#define ROUNDING 1e-3f
#include "matmul.h"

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
            if (card_has_format(format))
                check_format(format, 134 + (int32_t)id, 5 * format.group,
                             SIZES(chunk + 1 + turn % 2, chunk));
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

/* A norm, a gated matmul and a second matmul, which are fused where the widths allow. */
static void check_gated(int32_t hidden, int32_t inner, float size) {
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
        matmul.parts[i] = (matmul_part){
            random_matrix(&code, inner, hidden,
                          (weight_format){FLOAT_BF16, i ? FORMAT_AFFINE8 : FORMAT_AFFINE4, 64},
                          &seed),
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
    check_gated(64, 75, 1);
    check_gated(8256, 192, 1);
}

TEST(gated_values_may_pass_the_range_of_f16) {
    check_gated(64, 128, 400);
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

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_table_is_read_back_from_its_tiles),
        cmocka_unit_test(float_weights_of_odd_sizes),
        cmocka_unit_test(every_format_group_and_type_of_scale),
        cmocka_unit_test(small_floats),
        cmocka_unit_test(long_rows_are_split),
        cmocka_unit_test(more_rows_and_tokens_than_one_wave_holds),
        cmocka_unit_test(parts_of_different_formats_with_biases),
        cmocka_unit_test(gated_parts),
        cmocka_unit_test(gated_values_may_pass_the_range_of_f16),
    };
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
