/* The input is config.json and preprocessor_config.json, with a form feed between them. What opens
 * then lays out and encodes a few images and a recording, on random weights. */
#include "folder.h"

#include "base/memory.h"
#include "models/audio/audio_tower.h"

#include <string.h>

enum { MAX_RUN_BYTES = 400000, MAX_RUN_TOKENS = 256, SIDE = 40, SAMPLES = 900 };

int LLVMFuzzerInitialize(int *count, char ***words) {
    (void)count, (void)words;
    make_folder();
    return 0;
}

static void encode(const senses *eyes, int32_t width, int32_t height, int32_t rows) {
    static uint8_t pixels[SIDE * SIDE * 3];
    stage_runner where = {.limits = vision_limits(eyes, rows)};
    if (where.limits.tokens > MAX_RUN_TOKENS || senses_weight_bytes(eyes) > MAX_RUN_BYTES)
        return;
    float *features =
        mem_array((size_t)rows, (size_t)senses_describe(eyes)->feature_width * sizeof(float));
    backend *device = backend_open("cpu", &(backend_options){.threads = 1}, NULL);
    if (features && device &&
        device->type->compile(device, vision_program(eyes), &where.limits, NULL)) {
        where.runner = backend_runner(device);
        bool ok = vision_encode(eyes, &(bitmap){width, height, pixels}, where, features, NULL);
        assert(ok);
    }
    backend_close(device);
    free(features);
}

static stage_runner runner_of(void *devices, int32_t stage) {
    return (stage_runner){backend_runner(((backend **)devices)[stage])};
}

static void hear(senses *ears) {
    static const float samples[SAMPLES];
    media_item clip = {.kind = MEDIUM_AUDIO, samples, SAMPLES};
    media_layout layout;
    if (!senses_lay_out(ears, &clip, &layout, NULL, NULL))
        return;
    audio_tower *tower = senses_audio(ears);
    int32_t width = senses_describe(ears)[MEDIUM_AUDIO].feature_width;
    float *features = mem_array((size_t)layout.rows, (size_t)width * sizeof(float));
    backend *devices[MEDIA_MAX_STAGES] = {0};
    bool ok = features && audio_prepare(tower, NULL);
    for (int32_t i = 0; ok && senses_stage(ears, MEDIUM_AUDIO, i); i++) {
        step_limits limits = audio_limits(tower, i);
        ok = (devices[i] = backend_open("cpu", &(backend_options){.threads = 1}, NULL)) &&
             devices[i]->type->compile(devices[i], &tower->stages[i], &limits, NULL);
    }
    if (ok)
        audio_encode(tower, &clip, (stage_runners){runner_of, devices}, features, width, NULL);
    for (size_t i = 0; i < COUNT_OF(devices); i++)
        backend_close(devices[i]);
    free(features);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const int32_t sizes[][2] = {{1, 1}, {SIDE, 7}, {3, 600}, {65535, 1}, {9000, 9000}};
    const uint8_t *end = memchr(data, '\f', size);
    size_t first = end ? (size_t)(end - data) : size, second = first + (end != NULL);
    write_file("config.json", data, first);
    write_file("preprocessor_config.json", data + second, size - second);
    ingle_error error = {0};
    senses *eyes = senses_open(folder, NULL, true, &error);
    assert(eyes || (error.status != INGLE_OK && error.message[0]));
    for (size_t i = 0; !senses_lack(eyes, NULL, MEDIUM_IMAGE) && i < COUNT_OF(sizes); i++) {
        media_layout layout;
        if (!vision_lay_out(eyes, sizes[i][0], sizes[i][1], &layout, NULL, NULL))
            continue;
        assert(layout.rows > 0 && layout.rows <= senses_describe(eyes)->most_rows);
        if (sizes[i][0] <= SIDE && sizes[i][1] <= SIDE)
            encode(eyes, sizes[i][0], sizes[i][1], layout.rows);
    }
    if (!senses_lack(eyes, NULL, MEDIUM_AUDIO) && senses_weight_bytes(eyes) <= MAX_RUN_BYTES)
        hear(eyes);
    senses_close(eyes);
    return 0;
}
