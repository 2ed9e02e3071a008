/* Runs a checkpoint's processor and encoder. Each line of input is a JSON object:
 *
 *   model, width, height   always
 *   pixels                 a file of [height][width][3] bytes; without it, only the text is made
 *   device                 a back end, to write the features; without it, the patches are written
 *   out                    the file that receives those floats
 *   tiles                  the most in a step
 *   starves                first, each allocation fails in turn, and must be reported
 *   pauses                 after so many, it abandons the image
 *
 * A patch is its row and column as RoPE has them, and then its pixels. */
#include "answering.h"
#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "checkpoint/checkpoint.h"
#include "models/senses.h"

#include <stdio.h>
#include <string.h>

typedef struct recorder {
    FILE *file;
    size_t width;
    int32_t pauses;
} recorder;

static void record(void *self, step *batch) {
    const recorder *to = self;
    for (size_t row = 0; row < (size_t)batch->token_count; row++) {
        float place[] = {(float)batch->rows[row].rotary[1], (float)batch->rows[row].rotary[2]};
        fwrite(place, sizeof place, 1, to->file);
        fwrite(batch->ports[0].rows + row * to->width, sizeof(float), to->width, to->file);
    }
}

static bool count_down(void *user) {
    return ((recorder *)user)->pauses-- != 0;
}

static int32_t get_int(const json_object *request, const char *key, int32_t usual) {
    return json_get(request, key) ? json_object_get_int(json_get(request, key)) : usual;
}

static bool encode(const senses *eyes, const json_object *request, const bitmap *picture,
                   int32_t rows, ingle_error *error) {
    const program *code = vision_program(eyes);
    const char *name = json_get_string(request, "device");
    recorder to = {fopen(json_get_string(request, "out"), "wb"), (size_t)code->ops->output.width,
                   get_int(request, "pauses", -1)};
    stage_runner where = {
        {record, backend_wait_on_host, &to}, vision_limits(eyes, rows), count_down, &to};
    where.limits.sequences = MIN(where.limits.sequences, get_int(request, "tiles", INT32_MAX));
    size_t count = (size_t)rows * (size_t)senses_describe(eyes)->feature_width;
    float *features = mem_array(count, sizeof *features);
    backend *device = name ? backend_open(name, &(backend_options){2}, error) : NULL;
    bool ok = to.file && (features || error_memory(error)) &&
              (!name || (device && device->type->compile(device, code, &where.limits, error)));
    if (ok && device)
        where.runner = backend_runner(device);
    ok = ok && vision_encode(eyes, picture, where, features, error);
    if (ok && device)
        fwrite(features, sizeof *features, count, to.file);
    backend_close(device);
    free(features);
    if (to.file)
        fclose(to.file);
    return ok;
}

static bool answer(const json_object *request, json_object *reply, ingle_error *error) {
    const char *path = json_get_string(request, "pixels");
    senses *eyes = senses_open(json_get_string(request, "model"), NULL, !path, error);
    bitmap picture = {get_int(request, "width", 1), get_int(request, "height", 1)};
    media_layout layout;
    buffer text = {0};
    file_map map = {0};
    bool ok = eyes && vision_lay_out(eyes, picture.width, picture.height, &layout, &text, error) &&
              (!path || file_map_open(path, &map, error));
    picture.pixels = (uint8_t *)map.data;
    if ((ok = ok && (!path || encode(eyes, request, &picture, layout.rows, error)))) {
        const media_traits *traits = senses_describe(eyes);
        json_put_string(reply, "text", buffer_string(&text));
        json_put_string(reply, "marker", traits->marker);
        json_put_integer(reply, "token", traits->token);
        json_put_integer(reply, "most_rows", traits->most_rows);
        json_put_integer(reply, "rows", layout.rows);
        json_put_integer(reply, "grid_width", layout.grid_width);
        json_put_integer(reply, "parameters", (int64_t)senses_checkpoint(eyes)->parameters);
        json_put_integer(reply, "patch_floats", vision_program(eyes)->ops->output.width);
    }
    file_map_close(&map);
    buffer_free(&text);
    senses_close(eyes);
    return ok;
}

int main(void) {
    return answer_lines(answer);
}
