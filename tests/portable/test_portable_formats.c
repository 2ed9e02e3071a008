/* Every format of weights against the reference, on the back ends of src/backend/gpu. */
#define ROUNDING 2e-6f /* everything is float32, summed in another order */
#include "matmul.h"
#include "mixers.h"

static const weight_format Q4_K = {FLOAT_F16, FORMAT_Q4_K, 32}, Q6_K = {FLOAT_F16, FORMAT_Q6_K, 16},
                           IQ4_XS = {FLOAT_F16, FORMAT_IQ4_XS, 32},
                           SCALED_NVFP4 = {FLOAT_F32, FORMAT_NVFP4_SCALED, 16};

/* A software adapter takes a third of a second to compile each kernel. */
static bool compiles_slowly;

static const weight *invented(program *code, int32_t rows, int32_t columns, weight_format format,
                              float spread) {
    weight *matrix = constants(code, 1, sizeof *matrix);
    *matrix = (weight){"matrix",        rows,          columns,
                       format,          WEIGHT_RANDOM, .seed = (uint64_t)rows * 1000 + format.id,
                       .spread = spread};
    return matrix;
}

static bool is_codebook(weight_format format) {
    return format_table[format.id].codes == CODES_BOOK;
}

/* An odd number of steps, so that rows' scales begin anywhere in a word. */
static int32_t columns_for(weight_format format) {
    int32_t each = format_column_step(format);
    return (each == SUPER_COLUMNS ? 3 : 7) * each;
}

static void check_one(weight_format format, int32_t rows, int32_t tokens, const int32_t *chunks) {
    program code = {0};
    uint64_t seed = (uint64_t)rows;
    int32_t columns = columns_for(format);
    const weight *matrix = format_mode(format) == MODE_NONE
                               ? invented(&code, rows, columns, format, 0)
                               : random_matrix(&code, rows, columns, format, &seed);
    check_matmul(format_name(format), &code, (op_matmul){{{matrix}}, 1}, tokens, chunks);
}

TEST(only_codebooks_are_refused) {
    for (int32_t i = 0; i < FORMAT_EXAMPLES; i++)
        assert_int_equal(card_has_format(format_example(i)), !is_codebook(format_example(i)));
}

/* One token streams the weights, and 25 take tiles. Both read a unit in the same way, so a slow
 * compiler is spared the tiles of float scales with no bias, whose codes other formats have. */
TEST(matmuls_in_every_format) {
    for (int32_t i = 0; i < FORMAT_EXAMPLES; i++) {
        weight_format format = format_example(i);
        const format_traits *traits = &format_table[format.id];
        if (!format_is_quantized(format) || is_codebook(format))
            continue;
        if (compiles_slowly && traits->scales == SCALES_FLOAT && traits->offset != OFFSET_BIAS)
            check_one(format, 21 + i, SIZES(2, 1));
        else
            check_one(format, 21 + i, SIZES(26, 25));
    }
}

/* The kernels for a few tokens and for many read weights as those two do. */
TEST(the_other_sizes_of_step) {
    const weight_format formats[] = {Q6_K, Q4_K, IQ4_XS, SCALED_NVFP4};
    for (size_t i = 0; i < (compiles_slowly ? 1 : COUNT_OF(formats)); i++)
        check_one(formats[i], 19, SIZES(100, 97));
}

/* These are so small that f16 scales are subnormal. */
static void check_table(weight_format format, bool mapped) {
    enum { ROWS = 5 };
    program code = {0};
    const weight *table = invented(&code, ROWS, columns_for(format), format, 2e-4f);
    view rows = program_add_buffer(&code, ROWS_TOKENS, table->columns);
    program_add(&code, (op){OP_EMBED, .output = rows, .embed = {table, .stays_mapped = mapped}});
    add_export(&code, rows);
    /* A product of the others' terms has too few bits to be rounded. */
    const format_traits *traits = &format_table[format.id];
    bool rounds = traits->offset >= OFFSET_BIAS || traits->scales == SCALES_E4M3_TIMES ||
                  (traits->scales == SCALES_FLOAT && format.type == FLOAT_F32);
    check_on_card(format_name(format), &code, (run_plan){.tokens = ROWS},
                  (const int32_t[]){ROWS, 0}, rounds && !mapped ? 3e-7f : 0);
}

TEST(tables_give_the_exact_values) {
    for (format_id id = 0; id < FORMAT_COUNT; id++) {
        weight_format format = {FLOAT_F16, id, format_table[id].group};
        if (format_mode(format) == MODE_NONE && !is_codebook(format))
            check_table(format, false);
    }
    check_table((weight_format){FLOAT_F32, FORMAT_FP8, 32}, false);
    check_table((weight_format){FLOAT_BF16, FORMAT_SYMMETRIC4, 128}, false);
    check_table((weight_format){FLOAT_F32, FORMAT_AFFINE4, 128}, false);
    check_table(Q6_K, true);
}

TEST(parts_of_different_formats_with_biases) {
    check_mixed_parts(SIZES(2, 1));
}

/* Neighbours of one format share a sheet. */
TEST(queries_keys_and_values_in_different_formats) {
    program code = {0};
    uint64_t seed = 1;
    const weight_format formats[] = {SCALED_NVFP4, SCALED_NVFP4, Q6_K};
    op_matmul matmul = {.part_count = 3};
    for (int32_t i = 0; i < 3; i++)
        matmul.parts[i] = (matmul_part){invented(&code, 30 - 7 * i, 256, formats[i], 0),
                                        i ? random_floats(&code, 30, 1, &seed) : NULL};
    check_matmul("parts", &code, matmul, SIZES(26, 25));
}

TEST(a_gate_and_its_values_in_different_formats) {
    program code = {0};
    op_matmul matmul = {
        {{invented(&code, 20, 256, IQ4_XS, 0)}, {invented(&code, 20, 256, Q4_K, 0)}},
        2,
        MATMUL_SWIGLU};
    check_matmul("gated", &code, matmul, SIZES(26, 25));
}

TEST(a_sheet_that_is_loaded_in_several_batches) {
    program code = {0};
    op_matmul matmul = {{{invented(&code, 17001, 1008, SCALED_NVFP4, 0)}}, 1};
    check_matmul("batches", &code, matmul, SIZES(1, 1));
}

static op *find_op(const program *code, op_kind kind) {
    op *found = code->ops;
    while (found->kind != kind)
        found++;
    return found;
}

TEST(heads_have_their_own_factors) {
    program code = heads_program(26, (heads_case){3, 4, 7, 48, {FLOAT_F32}});
    find_op(&code, OP_HEADS)->heads.matrix = invented(&code, 3 * 7, 48, SCALED_NVFP4, 0);
    check_on_card("heads", &code, (run_plan){.tokens = 26}, (const int32_t[]){25, 0}, ROUNDING);
}

TEST(experts_whose_parts_are_in_different_formats) {
    enum { COUNT = 3, HIDDEN = 256, INNER = 48 };
    program code = experts_program(8, (experts_case){HIDDEN, INNER, {FLOAT_F16}, {COUNT, 2}});
    matmul_part *parts = find_op(&code, OP_EXPERTS)->experts.parts;
    parts[EXPERT_GATE].matrix = invented(&code, COUNT * INNER, HIDDEN, Q4_K, 0);
    parts[EXPERT_UP].matrix = invented(&code, COUNT * INNER, HIDDEN, Q6_K, 0);
    parts[EXPERT_DOWN].matrix = invented(&code, COUNT * HIDDEN, INNER, SCALED_NVFP4, 0);
    check_on_card("experts", &code, (run_plan){.tokens = 8}, (const int32_t[]){7, 0}, ROUNDING);
}

static int set_up(void **state) {
    int result = hold_card(state);
    compiles_slowly = *state && ((backend *)*state)->software;
    return result;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_codebooks_are_refused),
        cmocka_unit_test(matmuls_in_every_format),
        cmocka_unit_test(the_other_sizes_of_step),
        cmocka_unit_test(tables_give_the_exact_values),
        cmocka_unit_test(parts_of_different_formats_with_biases),
        cmocka_unit_test(queries_keys_and_values_in_different_formats),
        cmocka_unit_test(a_gate_and_its_values_in_different_formats),
        cmocka_unit_test(a_sheet_that_is_loaded_in_several_batches),
        cmocka_unit_test(heads_have_their_own_factors),
        cmocka_unit_test(experts_whose_parts_are_in_different_formats),
    };
    return cmocka_run_group_tests(tests, set_up, free_card);
}
