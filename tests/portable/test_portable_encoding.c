/* What images and the disk cache need of the back ends of src/backend/gpu, against the reference.
 */
#include "encoding.h"
#include "gpu.h"
#include "transfers.h"

#include "backend/gpu/driver.h"

static const float ROUNDING = 2e-6f, CACHE_ROUNDING = 1e-3f, ENCODER_ROUNDING = 3e-4f;

/* What adds nothing to the other tests' use of subgroups. */
static void skip_if_repeated(void) {
    if (getenv("INGLE_ONLY_SUBGROUPS"))
        skip();
}

TEST(layer_norms_and_activations) {
    check_mappings(gpu_device, 3, 301, 0, 6, ROUNDING);
    check_mappings(gpu_device, 2, 7, 0, 3e5f, ROUNDING);
    check_mappings(gpu_device, 2, 588, 300, 1, 2e-4f);
}

TEST(supplied_and_merged_rows) {
    skip_if_repeated();
    check_supply(gpu_device, 15);
    check_merges(gpu_device, 27, 301, 9);
}

TEST(more_rows_than_a_grid_holds) {
    skip_if_repeated();
    if (((backend *)*state)->type == &backend_metal) /* whose grids have no such limit */
        skip();
    check_merges(gpu_device, GPU_MAX_GRID + 5, 1, 1);
}

TEST(rotations_by_axes) {
    skip_if_repeated();
    check_axes(gpu_device, ROUNDING);
    check_fused_axes(gpu_device, 16, CACHE_ROUNDING);
}

/* The first sequence's keys are split, and the second's few queries take the narrow kernel. */
TEST(masks) {
    skip_if_repeated();
    for (attend_mask mask = MASK_CAUSAL_AND_SPAN; mask <= MASK_SEQUENCE; mask++) {
        scene play = {{{140, 7}, {12, 4}, {1, 1}, {2}}, 37, 1, mask == MASK_SPAN, true};
        int32_t window = mask < MASK_SPAN ? 20 : 0;
        check_mask(gpu_device, (attention_case){0, window ? 2 : 1, {1, 16, 16, window}, window},
                   mask, play, 1e-5f);
    }
}

TEST(encoders) {
    skip_if_repeated();
    scene play = {{{20, 8}}, 14};
    check_encoder(gpu_device, (encoder_case){44, 1, 72, 43}, play, ENCODER_ROUNDING);
    check_encoder(gpu_device, (encoder_case){12, 1, 16, 43, 1e5f}, play, ENCODER_ROUNDING);
}

TEST(an_encoder_works_in_pieces) {
    skip_if_repeated();
    device_name name;
    gpu_device(0, &name);
    check_pauses(name.text, (encoder_case){12, 1, 16, 43}, (scene){{{32, 4}}, 14});
}

/* The pool's three heads then lie in two shards. */
static void shrink_bindings(backend *device) {
    gpu_driver_of(device)->binding_bytes = (uint64_t)2 * LARGER_POOL * 16 * 64;
}

TEST(a_sequence_moves_to_another_device) {
    skip_if_repeated();
    device_name name;
    gpu_device(0, &name);
    check_transfers(name.text, 16, DELTA_CASES[0]);
    program code = caches_program(SAVED_PAGES * 16 + MOVED_TOKENS, 16);
    check_transfer(name.text, &code, 16, true, false, shrink_bindings);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(layer_norms_and_activations),
        cmocka_unit_test(supplied_and_merged_rows),
        cmocka_unit_test(more_rows_than_a_grid_holds),
        cmocka_unit_test(rotations_by_axes),
        cmocka_unit_test(masks),
        cmocka_unit_test(encoders),
        cmocka_unit_test(an_encoder_works_in_pieces),
        cmocka_unit_test(a_sequence_moves_to_another_device),
    };
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
