/* Runs a checkpoint's audio encoder. Each line of input is a JSON object:
 *
 *   model, audio, device   a checkpoint, a file of sound and a back end
 *   out                    the file that receives the features
 *   is_random              the weights are, so that config.json is enough
 *   starves                first, each allocation fails in turn, and must be reported
 *   pauses                 after so many, it abandons the recording */
#include "answering.h"
#include "base/json.h"
#include "base/memory.h"
#include "models/audio/audio_tower.h"

#include <stdio.h>
#include <string.h>

typedef struct devices {
    backend *stages[MEDIA_MAX_STAGES];
    int32_t pauses;
} devices;

static bool count_down(void *user) {
    return ((devices *)user)->pauses-- != 0;
}

static stage_runner runner_of(void *user, int32_t stage) {
    return (stage_runner){backend_runner(((devices *)user)->stages[stage]), {0}, count_down, user};
}

static bool encode(senses *half, const media_item *clip, const json_object *request, int32_t rows,
                   ingle_error *error) {
    json_object *pauses = json_get(request, "pauses");
    devices on = {.pauses = pauses ? json_object_get_int(pauses) : -1};
    audio_tower *tower = senses_audio(half);
    int32_t width = senses_describe(half)[MEDIUM_AUDIO].feature_width;
    float *features = mem_array((size_t)rows * (size_t)width, sizeof *features);
    bool ok = (features || error_memory(error)) && audio_prepare(tower, error);
    for (int32_t i = 0; ok && senses_stage(half, MEDIUM_AUDIO, i); i++) {
        step_limits limits = audio_limits(tower, i);
        backend *device = on.stages[i] =
            backend_open(json_get_string(request, "device"), &(backend_options){2}, error);
        ok = device && device->type->compile(device, &tower->stages[i], &limits, error);
    }
    ok = ok && audio_encode(tower, clip, (stage_runners){runner_of, &on}, features, width, error);
    FILE *file = ok ? fopen(json_get_string(request, "out"), "wb") : NULL;
    if (file) {
        fwrite(features, sizeof *features, (size_t)rows * (size_t)width, file);
        fclose(file);
    }
    for (size_t i = 0; i < COUNT_OF(on.stages); i++)
        backend_close(on.stages[i]);
    free(features);
    return ok;
}

static bool answer(const json_object *request, json_object *reply, ingle_error *error) {
    senses *half =
        senses_open(json_get_string(request, "model"), NULL, json_get(request, "is_random"), error);
    ingle_audio given = {.path = json_get_string(request, "audio")};
    media_item *clip = NULL;
    media_layout layout;
    bool ok = half && error_pass(senses_fault(half, MEDIUM_AUDIO), error) &&
              (clip = media_open_audio(&given, senses_describe(half)[MEDIUM_AUDIO].most_seconds,
                                       error)) &&
              senses_lay_out(half, clip, &layout, NULL, error) &&
              encode(half, clip, request, layout.rows, error);
    if (ok)
        json_put_integer(reply, "rows", layout.rows);
    media_release(clip);
    senses_close(half);
    return ok;
}

int main(void) {
    return answer_lines(answer);
}
