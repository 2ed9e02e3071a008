#include "checkpoint/folder.h"

#include "base/memory.h"
#include "base/model_files.h"
#include "checkpoint/quantizer.h"

#include <string.h>

#define INDEX_FILE "model.safetensors.index.json"
#define SINGLE_FILE "model.safetensors"

enum { MAX_SHARDS = 1024 };

/* Files that people take for a checkpoint. The first row that matches explains. */
static const struct {
    const char *start, *end, *message;
} mistakes[] = {
    {"adapter", ".safetensors",
     "this is an adapter, not a whole model; give it with --lora, and its base as the model"},
    {"", ".gguf", SAFETENSORS_NOT_GGUF},
    {"pytorch_model", ".bin", SAFETENSORS_NOT_PICKLE},
    {"", ".pth", SAFETENSORS_NOT_PICKLE},
    {"", ".pt", SAFETENSORS_NOT_PICKLE},
    {"", ".ckpt", SAFETENSORS_NOT_PICKLE},
    {"", ".pkl", SAFETENSORS_NOT_PICKLE},
    {"consolidated", ".safetensors",
     "this is Mistral's own layout; use the Hugging Face one, with model*.safetensors"},
};

static bool name_matches(const char *name, const char *start, const char *end) {
    return string_starts_with(name, start) && string_ends_with(name, end);
}

static bool is_shard(const char *name) {
    return model_file_has(name, MODEL_SHARD);
}

static bool has_file(const file_list *files, const char *name) {
    for (size_t i = 0; i < files->count; i++)
        if (strcmp(files->names[i], name) == 0)
            return true;
    return false;
}

static bool has_shards(const file_list *files) {
    for (size_t i = 0; i < files->count; i++)
        if (is_shard(files->names[i]))
            return true;
    return false;
}

static bool explain_lack(const char *folder, const file_list *files, const char *lacking,
                         ingle_error *error) {
    for (size_t kind = 0; kind < COUNT_OF(mistakes) && !has_shards(files); kind++)
        for (size_t i = 0; i < files->count; i++)
            if (name_matches(files->names[i], mistakes[kind].start, mistakes[kind].end))
                return error_set(error, INGLE_ERROR_UNSUPPORTED, "%s/%s: %s", folder,
                                 files->names[i], mistakes[kind].message);
    return error_set(error, INGLE_ERROR_NOT_FOUND,
                     "%s has no %s; a checkpoint is a folder with config.json and "
                     "model*.safetensors, or a Hugging Face id",
                     folder, lacking);
}

static bool explain_file(const char *path, ingle_error *error) {
    ranged_file file;
    if (!ranges_open(path, &file, error))
        return false;
    uint64_t room;
    size_t size = (size_t)MIN(file.size, sizeof room);
    if (safetensors_refuse_foreign(
            (file_map){(const char *)ranges_read(file.start, 0, size, &room), size}, error))
        error_write(error, INGLE_ERROR_ARGUMENT,
                    "this file is not GGUF, or is damaged; give the folder that holds config.json "
                    "and model*.safetensors, or a GGUF file");
    ranges_close(&file);
    return error_prefix(error, "%s", path);
}

bool folder_read_config(const char *folder, json_object **settings, ingle_error *error) {
    if (file_exists(folder) && !file_is_folder(folder))
        return explain_file(folder, error);
    file_list files;
    if (!file_list_open(folder, &files, error))
        return false;
    bool ok = has_file(&files, "config.json")
                  ? json_read_object(folder, "config.json", true, settings, error)
                  : explain_lack(folder, &files, "config.json", error);
    file_list_close(&files);
    if (ok && !(ok = quantizer_read_files(folder, *settings, error))) {
        json_object_put(*settings);
        *settings = NULL;
    }
    return ok;
}

/* Names that belong to a file_list or to the index. */
typedef struct shard_list {
    const char *names[MAX_SHARDS];
    size_t count;
} shard_list;

static bool has_shard(const shard_list *shards, const char *name) {
    for (size_t i = shards->count; i-- > 0;)
        if (strcmp(shards->names[i], name) == 0)
            return true;
    return false;
}

static bool add_shard(shard_list *shards, const char *name, ingle_error *error) {
    if (has_shard(shards, name))
        return true;
    if (shards->count == MAX_SHARDS)
        return error_set(error, INGLE_ERROR_LIMIT, "a checkpoint is limited to %d shards",
                         MAX_SHARDS);
    shards->names[shards->count++] = name;
    return true;
}

static bool list_indexed(json_object *weight_map, shard_list *shards, ingle_error *error) {
    if (!json_object_is_type(weight_map, json_type_object))
        return error_set(error, INGLE_ERROR_FORMAT,
                         INDEX_FILE " has no \"weight_map\"; download it again, or remove it");
    struct json_object_iter member;
    json_object_object_foreachC(weight_map, member) {
        const char *name = json_get_string(weight_map, member.key);
        if (!name || !file_name_is_safe(name))
            return error_set(error, INGLE_ERROR_FORMAT,
                             INDEX_FILE " places %.200s in \"%.200s\", which is not a file inside "
                                        "the folder; do not trust this checkpoint",
                             member.key, name ? name : "");
        if (!add_shard(shards, name, error))
            return false;
    }
    return true;
}

/* Whether the folder has shards, but none that the index names. */
static bool is_stale(const shard_list *indexed, const file_list *files) {
    for (size_t i = 0; i < indexed->count; i++)
        if (strchr(indexed->names[i], '/') || has_file(files, indexed->names[i]))
            return false;
    return has_shards(files);
}

static bool map_shards(const char *folder, const file_list *files, const json_object *index,
                       tensor_set *set, ingle_error *error) {
    shard_list shards = {0};
    json_object *weight_map = json_get(index, "weight_map");
    if (index && !list_indexed(weight_map, &shards, error))
        return false;
    /* Converters leave the source's index behind. As in transformers, the single file wins. */
    if (index && has_file(files, SINGLE_FILE) && !has_shard(&shards, SINGLE_FILE))
        return safetensors_add(set, folder, SINGLE_FILE, NULL, error);
    if (is_stale(&shards, files)) {
        shards.count = 0;
        weight_map = NULL;
    }
    for (size_t i = 0; !weight_map && i < files->count; i++)
        if (is_shard(files->names[i]) &&
            !(model_file_is_variant(files->names[i]) && has_file(files, SINGLE_FILE)) &&
            !add_shard(&shards, files->names[i], error))
            return false;
    if (!shards.count)
        return explain_lack(folder, files, "model*.safetensors", error);
    for (size_t i = 0; i < shards.count; i++)
        if (!safetensors_add(set, folder, shards.names[i], weight_map, error))
            return false;
    return true;
}

bool folder_map_tensors(const char *folder, tensor_set *set, ingle_error *error) {
    file_list files;
    if (!file_list_open(folder, &files, error))
        return false;
    json_object *index = NULL;
    bool ok = json_read_object(folder, INDEX_FILE, false, &index, error) &&
              map_shards(folder, &files, index, set, error) && safetensors_finish(set, error);
    json_object_put(index);
    file_list_close(&files);
    return ok;
}
