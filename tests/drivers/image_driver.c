/* Answers each line of standard input, a JSON object, with a line of JSON:
 *
 *   {"files": [path, ...], "raw": [width, height]}   opens them together; "raw" is optional. Gives
 *       each one's "width", "height" and "digest" in "images", and writes its pixels to path.rgb
 *   ... "resize": [width, height, filter]            writes those of a resized copy instead
 *   {"projector": model}                             the "path" of a GGUF model's mmproj file
 *
 * A failure gives {"error": message, "status", "fault": the index of the file}. */
#include "base/gguf_projectors.h"
#include "base/json.h"
#include "base/memory.h"
#include "image/image.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static int32_t item(const json_object *list, size_t index) {
    return list ? json_object_get_int(json_object_array_get_idx(list, index)) : 0;
}

static const char *path_at(const json_object *request, size_t index) {
    return json_object_get_string(json_object_array_get_idx(json_get(request, "files"), index));
}

static void write_pixels(const media_item *picture, const json_object *size, const char *path) {
    bitmap whole, resized = {0};
    bool ok = image_decode(picture, &whole, NULL) &&
              (!size || bitmap_resize(&whole, item(size, 0), item(size, 1),
                                      (resampling)item(size, 2), &resized));
    assert(ok && whole.width == picture->width && whole.height == picture->height);
    const bitmap *result = size ? &resized : &whole;
    char *name = string_format("%s.rgb", path);
    FILE *file = fopen(name, "wb");
    assert(file);
    fwrite(result->pixels, 3, (size_t)result->width * result->height, file);
    fclose(file);
    free(name);
    free(whole.pixels);
    free(resized.pixels);
}

static json_object *describe(const media_item *picture) {
    json_object *about = json_object_new_object();
    char digest[40];
    snprintf(digest, sizeof digest, "%016" PRIx64 "%016" PRIx64, picture->digest.words[0],
             picture->digest.words[1]);
    json_put_integer(about, "width", picture->width);
    json_put_integer(about, "height", picture->height);
    json_put_string(about, "digest", digest);
    return about;
}

static bool open_files(const json_object *request, json_object *answer, ingle_error *error) {
    size_t count = json_length(json_get(request, "files")), fault;
    file_map *files = mem_array(count, sizeof *files);
    ingle_image *given = mem_array(count, sizeof *given);
    media_item **pictures = mem_array(count, sizeof(media_item *));
    const json_object *raw = json_get(request, "raw");
    for (size_t i = 0; i < count; i++) {
        file_map_open(path_at(request, i), &files[i], NULL);
        given[i] = (ingle_image){files[i].data, files[i].size, item(raw, 0), item(raw, 1)};
    }
    bool ok = image_open_all(given, count, 0, pictures, &fault, error);
    json_put(answer, ok ? "images" : "fault",
             ok ? json_object_new_array() : json_object_new_int((int)fault));
    for (size_t i = 0; i < count; i++) {
        file_map_close(&files[i]);
        if (ok) {
            write_pixels(pictures[i], json_get(request, "resize"), path_at(request, i));
            json_append(json_get(answer, "images"), describe(pictures[i]));
        }
        media_release(pictures[i]);
    }
    free(files);
    free(given);
    free(pictures);
    return ok;
}

static bool find_projector(const char *model, json_object *answer, ingle_error *error) {
    gguf_file header;
    char *path = gguf_open(model, &header, error) ? gguf_projector_find(&header, error) : NULL;
    bool ok = path && json_put_string(answer, "path", path);
    free(path);
    gguf_close(&header);
    return ok;
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        json_object *request = NULL, *answer = json_object_new_object();
        ingle_error error = {0};
        bool ok = json_parse(line, (size_t)size, JSON_STRICT, &request, &error);
        const char *model = json_get_string(request, "projector");
        if (!ok || !(model ? find_projector(model, answer, &error)
                           : open_files(request, answer, &error))) {
            json_put_string(answer, "error", error.message);
            json_put_string(answer, "status", ingle_status_text(error.status));
        }
        puts(json_object_to_json_string(answer));
        json_object_put(request);
        json_object_put(answer);
    }
    free(line);
    return 0;
}
