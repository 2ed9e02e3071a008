/* What images and the disk cache need of the CPU, against the reference. */
#include "encoding.h"
#include "transfers.h"

static const float ROUNDING = 2e-6f, CACHE_ROUNDING = 1e-3f, ENCODER_ROUNDING = 3e-4f;

TEST(layer_norms_and_activations) {
    check_mappings(cpu_device, 5, 301, 0, 6, ROUNDING);
    check_mappings(cpu_device, 3, 7, 0, 3e5f, ROUNDING);
    check_mappings(cpu_device, 3, 1176, 300, 1, 2e-4f);
}

TEST(supplied_and_merged_rows) {
    check_supply(cpu_device, 15);
    check_merges(cpu_device, 27, 301, 9);
}

TEST(rotations_by_axes) {
    check_axes(cpu_device, ROUNDING);
    check_fused_axes(cpu_device, 24, CACHE_ROUNDING);
}

TEST(masks) {
    for (attend_mask mask = MASK_CAUSAL_AND_SPAN; mask <= MASK_SEQUENCE; mask++)
        for (int int8 = 0; int8 <= 1; int8++) {
            scene play = {{{300, 7}, {20, 45}, {1, 1}, {2}}, 37, 1, int8, true};
            int32_t window = mask < MASK_SPAN ? 20 : 0;
            check_mask(cpu_device, (attention_case){0, 1 + int8, {1, 24, 24, window}, window}, mask,
                       play, 1e-5f);
        }
}

TEST(encoders) {
    scene play = {{{36, 8}}, 14};
    check_encoder(cpu_device, (encoder_case){588, 1, 72, 107}, play, ENCODER_ROUNDING);
    check_encoder(cpu_device, (encoder_case){12, 2, 16, 43, 1e5f}, play, ENCODER_ROUNDING);
}

TEST(a_sequence_moves_to_another_device) {
    check_transfers("reference", 20, DELTA_CASES[1]);
    check_transfers("cpu", 20, DELTA_CASES[1]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(layer_norms_and_activations),
        cmocka_unit_test(supplied_and_merged_rows),
        cmocka_unit_test(rotations_by_axes),
        cmocka_unit_test(masks),
        cmocka_unit_test(encoders),
        cmocka_unit_test(a_sequence_moves_to_another_device),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
