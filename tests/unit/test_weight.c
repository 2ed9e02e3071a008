/* Rows of weights. Python tests set the rounding against MLX itself. */
#include "base/hash.h"
#include "base/memory.h"
#include "checkpoint/weight.h"
#include "unit.h"

#include <math.h>

enum { COLUMNS = 256 };

static const int32_t widths[] = {2, 3, 4, 5, 6, 8};

/* The scratch memory is exactly as large as it is said to be, for the sanitizers to watch. */
static void read_floats(const weight *matrix, int32_t row, float *values) {
    void *scratch = mem_array(weight_scratch_bytes(matrix), 1);
    weight_read_floats(matrix, row, scratch, values);
    free(scratch);
}

TEST(codes_are_a_little_endian_stream_of_bits) {
    uint64_t random = 1;
    for (size_t i = 0; i < COUNT_OF(widths); i++)
        for (int32_t count = 8, bits = widths[i]; count <= 136; count += 8) {
            uint8_t *stream = mem_array((size_t)(count * bits / 8), 1);
            uint8_t *codes = mem_array((size_t)count, 1), expected[136] = {0};
            for (int32_t bit = 0; bit < count * bits; bit++) {
                int32_t value = random_below(&random, 2);
                stream[bit / 8] |= (uint8_t)(value << bit % 8);
                expected[bit / bits] |= (uint8_t)(value << bit % bits);
            }
            format_unpack_codes(stream, bits, count, codes);
            assert_memory_equal(codes, expected, (size_t)count);
            free(stream);
            free(codes);
        }
}

TEST(rounding_is_off_by_at_most_a_step) {
    float source[2][COLUMNS], values[COLUMNS];
    uint64_t random = 2;
    for (int32_t i = 0; i < COLUMNS; i++)
        source[1][i] = random_signed(&random);
    weight floats = {"", 2, COLUMNS, .data.values = (const uint8_t *)source};
    for (format_id id = FORMAT_AFFINE2; id <= FORMAT_AFFINE8; id++)
        for (int32_t group = 32; group <= 128; group *= 2) {
            weight matrix = weight_rounded(&floats, (weight_format){.id = id, .group = group});
            read_floats(&matrix, 1, values);
            float step = 2.0f / ((1 << format_bits(matrix.format)) - 1);
            for (int32_t at = 0; at < COLUMNS; at++)
                assert_true(fabsf(values[at] - source[1][at]) <= step);
        }
}

TEST(rounding_keeps_a_group_that_is_not_finite_from_its_neighbours) {
    float source[COLUMNS], values[COLUMNS];
    for (int32_t i = 0; i < COLUMNS; i++)
        source[i] = (float)(i % 8);
    source[0] = source[63] = NAN;
    source[128] = source[191] = INFINITY;
    weight floats = {"", 1, COLUMNS, .data.values = (const uint8_t *)source};
    weight matrix = weight_rounded(&floats, format_usual(FORMAT_AFFINE3));
    read_floats(&matrix, 0, values);
    for (int32_t i = 64; i < 128; i++)
        assert_true(values[i] == source[i] && values[i + 128] == source[i + 128]);
}

static void check_random_rows(weight_format format, int32_t columns) {
    weight matrix = {"", 2, columns, format, WEIGHT_RANDOM, .seed = 3};
    float first[COLUMNS], again[COLUMNS], second[COLUMNS], sum = 0, squares = 0;
    read_floats(&matrix, 0, first);
    read_floats(&matrix, 1, second);
    read_floats(&matrix, 0, again);
    assert_memory_equal(first, again, (size_t)columns * sizeof *first);
    assert_memory_not_equal(first, second, (size_t)columns * sizeof *first);
    for (int32_t i = 0; i < columns; i++) {
        assert_int_not_equal(fpclassify(first[i]), FP_SUBNORMAL);
        sum += first[i];
        squares += first[i] * first[i];
    }
    assert_true(fabsf(sum) < 6 && squares > 0.2f && squares < 5);
}

TEST(random_rows_repeat_and_have_about_unit_length) {
    for (float_type type = FLOAT_F32; type <= FLOAT_BF16; type++) {
        check_random_rows((weight_format){type}, COLUMNS - 3);
        for (format_id id = FORMAT_FLOATS + 1; id < FORMAT_COUNT; id++)
            check_random_rows((weight_format){type, id, format_table[id].group}, COLUMNS);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(codes_are_a_little_endian_stream_of_bits),
        cmocka_unit_test(rounding_is_off_by_at_most_a_step),
        cmocka_unit_test(rounding_keeps_a_group_that_is_not_finite_from_its_neighbours),
        cmocka_unit_test(random_rows_repeat_and_have_about_unit_length),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
