/* What images and the disk cache need of the card, against the reference. */
#include "encoding.h"
#include "gpu.h"
#include "transfers.h"

#include <pthread.h>
#include <stdatomic.h>

/* As in test_cuda_attention.c; an encoder also rounds the inputs of ten matmuls. */
static const float ROUNDING = 1e-5f, ATTENTION_ROUNDING = 2e-3f, ENCODER_ROUNDING = 5e-3f;

TEST(layer_norms_and_activations) {
    check_mappings(gpu_device, 5, 301, 0, 6, ROUNDING);
    check_mappings(gpu_device, 200, 4304, 0, 6, ROUNDING);
    check_mappings(gpu_device, 3, 7, 0, 3e5f, ROUNDING);
    check_mappings(gpu_device, 3, 1176, 300, 1, 2e-4f);
}

/* The steps without an image's rows replay graphs. */
TEST(supplied_and_merged_rows) {
    check_supply(gpu_device, 15);
    check_supply(gpu_device, 400);
    check_merges(gpu_device, 27, 301, 9);
    check_merges(gpu_device, 1600, 3420, 4);
    check_merges(gpu_device, 65536, 5, 16);
}

TEST(rotations_by_axes) {
    check_axes(gpu_device, 1e-3f);
    for (int32_t size = 64; size <= 512; size *= 2)
        check_fused_axes(gpu_device, size, 2 * ATTENTION_ROUNDING);
}

/* Long runs beside short ones, short ones alone, and single tokens; then keys that are split. */
TEST(masks) {
    static const attention_case cases[] = {{0, 1, {3, 64, 64}},
                                           {0, 1, {2, 72, 72}},
                                           {0, 2, {1, 256, 256}},
                                           {0, 4, {1, 512, 512}},
                                           {0, 5, {1, 576, 512, .values_in_keys = true}}};
    static const scene scenes[] = {{{{300, 7}, {20, 31}, {1, 1}, {2}}, 37, .ends_plain = true},
                                   {{{1300}, {40, 3}, {25}, {1}}, 256}};
    for (attend_mask mask = MASK_CAUSAL_AND_SPAN; mask <= MASK_SEQUENCE; mask++)
        for (size_t i = 0; i < 2 * COUNT_OF(cases); i++)
            for (size_t at = 0; at < (i < 6 ? COUNT_OF(scenes) : 1); at++) {
                attention_case test = cases[i / 2];
                scene play = scenes[at];
                play.int8_cache = i % 2;
                check_mask(gpu_device, test, mask, play, ATTENTION_ROUNDING);
                test.sliding_window = test.cache.sliding_window = 20;
                if (mask < MASK_SPAN)
                    check_mask(gpu_device, test, mask, play, ATTENTION_ROUNDING);
            }
}

TEST(encoders) {
    static const encoder_case cases[] = {
        {588, 2, 64, 3420}, {1176, 8, 72, 4304}, {768, 4, 80, 171}, {588, 1, 88, 64},
        {12, 2, 96, 43},    {588, 8, 104, 107},  {48, 1, 128, 256}, {12, 2, 16, 43, 1e5f}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        check_encoder(gpu_device, cases[i], (scene){{{200, 8}}, 62}, ENCODER_ROUNDING);
        check_encoder(gpu_device, cases[i], (scene){{{4}}, 2}, ENCODER_ROUNDING);
    }
}

/* It has more blocks of attention than any card has multiprocessors. */
TEST(an_encoder_works_in_pieces) {
    device_name name;
    for (int32_t i = 0; gpu_device(i, &name); i++)
        check_pauses(name.text, (encoder_case){12, 16, 16, 43}, (scene){{{4096}}, 62});
}

static atomic_bool has_encoded;

static void *encode(void *name) {
    encoder_case test = {588, 4, 64, 512};
    for (int i = 0; i < 3; i++) {
        program code = encoder_program(test);
        free(run_scene(&code, name, with_patches((scene){{{4096}}, 62}, &code, test)).values);
        program_free(&code);
    }
    has_encoded = true;
    return NULL;
}

/* Which captures its graphs, and replays them. */
TEST(encoders_come_and_go_beside_a_model) {
    device_name name;
    gpu_device(0, &name);
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, encode, name.text), 0);
    do
        check_fused_axes(gpu_device, 64, 2 * ATTENTION_ROUNDING);
    while (!has_encoded);
    pthread_join(thread, NULL);
}

TEST(a_sequence_moves_to_another_device) {
    device_name name;
    for (int32_t i = 0; gpu_device(i, &name); i++)
        check_transfers(name.text, 72, DELTA_CASES[1]);
}

/* Takes a pattern for the names of the tests to run. */
int main(int count, char **words) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(layer_norms_and_activations),
        cmocka_unit_test(supplied_and_merged_rows),
        cmocka_unit_test(rotations_by_axes),
        cmocka_unit_test(masks),
        cmocka_unit_test(encoders),
        cmocka_unit_test(an_encoder_works_in_pieces),
        cmocka_unit_test(encoders_come_and_go_beside_a_model),
        cmocka_unit_test(a_sequence_moves_to_another_device),
    };
    if (count > 1)
        cmocka_set_test_filter(words[1]);
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
