/* Matmuls of odd sizes against the reference, on the back ends of src/backend/gpu. Steps of 1,
 * up to 24, up to 96 and more tokens each have a kernel of their own. */
#define ROUNDING 2e-5f /* everything is float32, summed in another order */
#include "matmul.h"

TEST(float_weights_of_odd_sizes) {
    check_format((weight_format){FLOAT_F32}, 1, 1, SIZES(4, 3));
    if (getenv("INGLE_ONLY_SUBGROUPS")) /* which tiles do not use */
        return;
    check_format((weight_format){FLOAT_F16}, 37, 45, SIZES(34, 33));
    check_format((weight_format){FLOAT_BF16}, 140, 1030, SIZES(31, 25));
}

TEST(several_tiles_each_way) {
    if (getenv("INGLE_ONLY_SUBGROUPS"))
        skip();
    check_format((weight_format){FLOAT_BF16, FORMAT_AFFINE4, 64}, 135, 128, SIZES(175, 135));
}

TEST(long_rows) {
    check_format((weight_format){FLOAT_BF16, FORMAT_AFFINE4, 64}, 19, 4160, SIZES(8, 7));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(float_weights_of_odd_sizes),
        cmocka_unit_test(several_tiles_each_way),
        cmocka_unit_test(long_rows),
    };
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
