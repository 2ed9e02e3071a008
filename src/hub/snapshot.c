#include "hub/snapshot.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/model_files.h"

#include <string.h>

bool snapshot_is_text_file(const char *name) {
    return model_file_has(name, MODEL_TEXT) && hub_is_file_name(name);
}

bool snapshot_is_weights_file(const char *name) {
    return model_file_has(name, MODEL_SHARD) && hub_is_file_name(name);
}

static bool collect_shards(json_object *weight_map, json_object *shards, ingle_error *error) {
    if (!json_object_is_type(weight_map, json_type_object))
        return error_set(error, INGLE_ERROR_FORMAT, SNAPSHOT_INDEX " has no weight_map");
    json_object_iter entry;
    json_object_object_foreachC(weight_map, entry) {
        const char *name = json_get_string(weight_map, entry.key);
        if (!name || !hub_is_file_name(name) || !model_file_holds_tensors(name))
            return error_set(error, INGLE_ERROR_FORMAT,
                             SNAPSHOT_INDEX " names the shard %s, which is not a safetensors file "
                                            "inside the model's folder",
                             json_object_to_json_string(entry.val));
        if (json_object_object_add(shards, name, NULL) != 0)
            return error_memory(error);
    }
    return true;
}

bool snapshot_read_shards(const char *folder, json_object **shards, ingle_error *error) {
    *shards = json_object_new_object();
    if (!*shards)
        return error_memory(error);
    json_object *index;
    bool ok = json_read_object(folder, SNAPSHOT_INDEX, false, &index, error) &&
              (!index || collect_shards(json_get(index, "weight_map"), *shards, error));
    json_object_put(index);
    return ok;
}

/* Without an index, names such as model-00001-of-00004.safetensors tell how many there are. */
static bool has_unindexed_weights(const char *folder) {
    file_list files;
    if (!file_list_open(folder, &files, NULL))
        return false;
    long found = 0, expected = 1;
    for (size_t i = 0; i < files.count; i++) {
        const char *name = files.names[i], *total = strstr(name, "-of-");
        if (!snapshot_is_weights_file(name) || !file_exists_in(folder, name))
            continue;
        found++;
        if (total)
            expected = MAX(expected, strtol(total + strlen("-of-"), NULL, 10));
    }
    file_list_close(&files);
    return found >= expected;
}

/* Some conversions keep their source's index, which names none of their own files. */
bool snapshot_has_weights(const char *folder) {
    json_object *shards;
    bool ok = snapshot_read_shards(folder, &shards, NULL);
    if (ok) {
        int found = 0;
        json_object_iter shard;
        json_object_object_foreachC(shards, shard) {
            found += file_exists_in(folder, shard.key);
        }
        ok = found ? found == json_object_object_length(shards) : has_unindexed_weights(folder);
    }
    json_object_put(shards);
    return ok;
}

static bool has_listed_text_files(const hub_repository *repository, json_object *listing) {
    json_object_iter file;
    json_object_object_foreachC(listing, file) {
        if (snapshot_is_text_file(file.key) && !repository_has(repository, file.key))
            return false;
    }
    return true;
}

static bool is_settled(const hub_repository *repository, const char *name) {
    return repository_has(repository, name) || repository_lacks(repository, name);
}

static bool mentions(const hub_repository *repository, const char *name, const char *key) {
    file_map map;
    bool found = file_map_open(repository_file(repository, name).text, &map, NULL) &&
                 memmem(map.data, map.size, key, strlen(key));
    file_map_close(&map);
    return found;
}

static bool has_processor(const hub_repository *repository) {
    return is_settled(repository, "preprocessor_config.json") ||
           !mentions(repository, "config.json", "\"vision_config\"") ||
           mentions(repository, "processor_config.json", "\"image_processor\"");
}

/* Without these files an encoder runs, but pools and cuts its texts in the wrong way. */
static bool has_modules(const hub_repository *repository) {
    if (repository_has(repository, "modules.json"))
        return is_settled(repository, "sentence_bert_config.json");
    return repository_lacks(repository, "modules.json") ||
           !(mentions(repository, "config.json", "Model\"") ||
             mentions(repository, "config.json", "ForMaskedLM\""));
}

/* Another program may have fetched only some files. If it left no listing, only what a model can
 * hardly do without is worth asking the hub about. */
static bool has_text_files(const hub_repository *repository) {
    json_object *tree;
    json_read_object(repository->folder.text,
                     hub_path_format("trees/%s.json", repository->commit).text, false, &tree, NULL);
    json_object *listing = json_get(tree, "files");
    bool whole = json_object_is_type(listing, json_type_object)
                     ? has_listed_text_files(repository, listing)
                     : is_settled(repository, "tokenizer.json") &&
                           is_settled(repository, "tokenizer_config.json") &&
                           (is_settled(repository, "chat_template.jinja") ||
                            repository_has(repository, "chat_template.json") ||
                            mentions(repository, "tokenizer_config.json", "\"chat_template\"")) &&
                           has_processor(repository) && has_modules(repository);
    json_object_put(tree);
    return whole;
}

snapshot_state snapshot_examine(const hub_repository *repository, bool text_only) {
    if (!*repository->commit)
        return SNAPSHOT_PARTIAL;
    bool has_config = repository_has(repository, "config.json");
    if (text_only ? !has_config && !repository_has(repository, "tokenizer.json")
                  : !has_config || !snapshot_has_weights(repository_snapshot(repository).text))
        return SNAPSHOT_PARTIAL;
    return has_text_files(repository) ? SNAPSHOT_WHOLE : SNAPSHOT_USABLE;
}

const char *const snapshot_adapter_weights[] = {"adapter_model.safetensors", "adapters.safetensors",
                                                NULL};

bool snapshot_has_adapter(const hub_repository *repository) {
    for (const char *const *name = snapshot_adapter_weights; *repository->commit && *name; name++)
        if (repository_has(repository, *name))
            return repository_has(repository, SNAPSHOT_ADAPTER);
    return false;
}
