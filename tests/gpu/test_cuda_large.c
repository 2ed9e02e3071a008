/* Steps and transfers too large for the reference. These also pass on the stand-in for the driver,
 * where test_cuda_host.py reads their launches. */
#include "encoding.h"
#include "gpu.h"
#include "transfers.h"

static void encode(encoder_case test, scene play) {
    device_name name;
    gpu_device(0, &name);
    program code = encoder_program(test);
    scene_results got = run_scene(&code, name.text, with_patches(play, &code, test));
    for (size_t i = 0; i < got.rows * got.width; i++)
        assert_true(isfinite(got.values[i]));
    free(got.values);
    program_free(&code);
}

TEST(a_megapixel) {
    encode((encoder_case){768, 16, 64, 1024}, (scene){{{4096}}, 62});
}

TEST(the_most_patches) {
    adjust_device = seem_slow;
    for (int32_t allowed = INT32_MAX; allowed; allowed = allowed > 1) {
        pause_count count = {0, allowed};
        encode((encoder_case){12, 2, 16, 43},
               (scene){{{65536}}, 62, .pause = count_pause, .user = &count});
        assert_in_range(count.pauses, 2, allowed > 1 ? INT32_MAX : 2);
    }
    adjust_device = NULL;
}

/* They go in one order, and come back in another. */
TEST(more_pages_than_are_pinned_at_once) {
    enum { PAGES = 250 };
    device_name name;
    gpu_device(0, &name);
    program code = caches_program(16, 128);
    home place = {.limits = {16, 1, 1, 16, 32, PAGES}};
    open_home(&place, name.text, &code, true);
    size_t size = backend_transfer_bytes(&place.needs, &place.limits, POOL_PAGES);
    uint8_t *sent = mem_array((size_t)2 * PAGES, size), *back = sent + PAGES * size;
    for (size_t i = 0; i < PAGES * size; i++)
        sent[i] = (uint8_t)hash_mix(i);
    int32_t numbers[2][PAGES];
    for (int32_t i = 0; i < PAGES; i++)
        numbers[0][i] = numbers[1][PAGES - 1 - i] = i * 7 % PAGES;
    for (int way = 0; way < 2; way++) {
        step_transfer copy = {POOL_PAGES, numbers[way], PAGES, way ? back : sent, !way};
        assert_true(place.device->type->transfer(place.device, &copy, NULL));
    }
    for (size_t i = 0; i < PAGES; i++)
        assert_true(memcmp(sent + i * size, back + (PAGES - 1 - i) * size, size) == 0);
    free(sent);
    backend_close(place.device);
    program_free(&code);
}

/* Takes the name of one test. */
int main(int count, char **words) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_megapixel),
        cmocka_unit_test(the_most_patches),
        cmocka_unit_test(more_pages_than_are_pinned_at_once),
    };
    if (count > 1)
        cmocka_set_test_filter(words[1]);
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
