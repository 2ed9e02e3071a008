/* Matmuls and embeddings against the reference, on the back ends of src/backend/gpu. Steps of 1,
 * up to 24, up to 96 and more tokens each have a kernel of their own. */
#define ROUNDING 2e-5f /* everything is float32, summed in another order */
#include "matmul.h"

static const int32_t WIDTHS[] = {2, 3, 4, 5, 6, 8};

TEST(float_weights_of_odd_sizes) {
    check_format((weight_format){FLOAT_F32}, 1, 1, SIZES(4, 3));
    check_format((weight_format){FLOAT_F16}, 37, 45, SIZES(34, 33));
    check_format((weight_format){FLOAT_BF16}, 140, 1030, SIZES(31, 25));
}

TEST(every_width_group_and_type_of_scale) {
    for (int32_t i = 0; i < (int32_t)COUNT_OF(WIDTHS); i++) {
        weight_format format = {(float_type)(i % 3), WIDTHS[i], 32 << (i + 2) % 3};
        check_format(format, 21 + i, 5 * format.group, SIZES(26, 25));
    }
}

TEST(small_floats) {
    for (size_t i = 0; i < COUNT_OF(FLOAT_MODES); i++)
        check_format(FLOAT_MODES[i], 35, 7 * FLOAT_MODES[i].group, SIZES(26, 25));
}

TEST(several_tiles_each_way) {
    check_format((weight_format){FLOAT_BF16, 4, 64}, 135, 128, SIZES(175, 135));
}

TEST(long_rows) {
    check_format((weight_format){FLOAT_BF16, 4, 64}, 19, 4160, SIZES(8, 7));
}

TEST(parts_of_different_formats_with_biases) {
    check_mixed_parts(SIZES(2, 1));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(float_weights_of_odd_sizes),
        cmocka_unit_test(every_width_group_and_type_of_scale),
        cmocka_unit_test(small_floats),
        cmocka_unit_test(several_tiles_each_way),
        cmocka_unit_test(long_rows),
        cmocka_unit_test(parts_of_different_formats_with_biases),
    };
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
