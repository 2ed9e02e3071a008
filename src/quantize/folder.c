#include "quantize/folder.h"

#include "base/memory.h"
#include "base/model_files.h"
#include "checkpoint/quantization.h"
#include "quantize/mirror.h"

#include <stdio.h>
#include <unistd.h>

/* ---- Files ----------------------------------------------------------------------------------- */

static bool write_file(const char *folder, const char *name, const char *data, size_t size,
                       ingle_error *error) {
    char *path = file_join(folder, name);
    if (!path)
        return error_memory(error);
    FILE *file = fopen(path, "wbe");
    bool ok = (file && (!size || fwrite(data, 1, size, file) == size) && fflush(file) == 0 &&
               fsync(fileno(file)) == 0) ||
              error_errno(error, "write", path);
    if (file)
        fclose(file);
    free(path);
    return ok;
}

bool folder_write_json(const char *folder, const char *name, json_object *value,
                       ingle_error *error) {
    const char *text = json_object_to_json_string_ext(
        value, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE);
    return text ? write_file(folder, name, text, strlen(text), error) : error_memory(error);
}

static bool copy_file(const char *source, const char *target, const char *name,
                      ingle_error *error) {
    const char *slash = strchr(name, '/');
    char *from = file_join(source, name);
    char *parent = string_format("%s/%.*s", target, slash ? (int)(slash - name) : 0, name);
    file_map map = {0};
    bool ok = ((from && parent) || error_memory(error)) && file_make_folders(parent, error) &&
              file_map_open(from, &map, error) &&
              write_file(target, name, map.data, map.size, error);
    file_map_close(&map);
    free(from);
    free(parent);
    return ok;
}

bool folder_copy_text(const new_folder *self, const char *source, ingle_error *error) {
    file_list files;
    bool ok = model_files_list(source, MODEL_COPIED, &files, error);
    for (size_t i = 0; ok && i < files.count; i++)
        ok = copy_file(source, self->draft, files.names[i], error);
    file_list_close(&files);
    return ok;
}

/* ---- config.json ----------------------------------------------------------------------------- */

static bool put_quantization(const checkpoint *source, const char *key, weight_format usual) {
    json_object *settings = json_object_new_object();
    bool ok = json_put(source->json, key, settings) && quantization_write(settings, usual);
    for (size_t i = 0; ok && i < source->entry_count; i++) {
        const checkpoint_entry *entry = &source->entries[i];
        usual.type = entry->format.type;
        if (format_is_quantized(entry->format) && !formats_equal(entry->format, usual))
            ok = json_put(settings, entry->path, json_object_new_object()) &&
                 quantization_write(json_get(settings, entry->path), entry->format);
    }
    return ok;
}

static bool put_if_absent(json_object *object, const char *key, json_object *value) {
    return !value || json_get(object, key) || json_put(object, key, json_object_get(value));
}

/* mlx-lm knows some settings only by the names that they had before transformers 5, and would
 * silently use defaults in their place. */
static bool put_older_names(json_object *text) {
    json_object *rope = json_get(text, "rope_parameters");
    const char *kind = json_get_string(rope, "rope_type");
    bool is_scaled = kind && strcmp(kind, "default") != 0;
    return put_if_absent(text, "rope_theta", json_get(rope, "rope_theta")) &&
           put_if_absent(text, "partial_rotary_factor", json_get(rope, "partial_rotary_factor")) &&
           put_if_absent(text, "rope_scaling", is_scaled ? rope : NULL) &&
           put_if_absent(text, "num_experts", json_get(text, "num_local_experts"));
}

static bool put_ties(checkpoint *source, bool is_tied) {
    const char *key = "tie_word_embeddings";
    return json_put(source->json, key, json_object_new_boolean(is_tied)) &&
           json_put((json_object *)source->text.object, key, json_object_new_boolean(is_tied));
}

static void drop_quantization(checkpoint *source) {
    json_object_object_del(source->json, "quantization");
    json_object_object_del(source->json, "quantization_config");
}

static bool has_codes(const checkpoint *source) {
    for (size_t i = 0; i < source->entry_count; i++)
        if (format_is_quantized(source->entries[i].format))
            return true;
    return false;
}

bool folder_write_untied_floats(const char *folder, checkpoint *source, ingle_error *error) {
    drop_quantization(source);
    return put_ties(source, false) ? folder_write_json(folder, "config.json", source->json, error)
                                   : error_memory(error);
}

bool folder_write_mirror_config(const new_folder *self, checkpoint *source, ingle_error *error) {
    drop_quantization(source);
    return !has_codes(source) || mirror_put_settings(source)
               ? folder_write_json(self->draft, "config.json", source->json, error)
               : error_memory(error);
}

bool folder_write_config(const new_folder *self, checkpoint *source, weight_format usual,
                         bool is_tied, ingle_error *error) {
    json_object *text = (json_object *)source->text.object;
    drop_quantization(source);
    bool ok = (!has_codes(source) || (put_quantization(source, "quantization", usual) &&
                                      put_quantization(source, "quantization_config", usual))) &&
              put_ties(source, is_tied) && put_older_names(text) &&
              put_if_absent(source->json, "vocab_size", json_get(text, "vocab_size"));
    return ok ? folder_write_json(self->draft, "config.json", source->json, error)
              : error_memory(error);
}
