#include "api/settings.h"

#include "api/modules.h"
#include "base/file.h"
#include "base/memory.h"

#include <string.h>

enum { MAX_END_TOKENS = 256 };

/* ---- End tokens ------------------------------------------------------------------------------ */

bool settings_add_end(token_list *ends, int32_t id, ingle_error *error) {
    if (id < 0) /* how some files say that there is none */
        return true;
    for (size_t i = 0; i < ends->count; i++)
        if (ends->ids[i] == id)
            return true;
    if (ends->count == MAX_END_TOKENS)
        return error_set(error, INGLE_ERROR_LIMIT, "a checkpoint is limited to %d end tokens",
                         MAX_END_TOKENS);
    if (!MEM_GROW(ends->ids, ends->capacity, ends->count + 1))
        return error_memory(error);
    ends->ids[ends->count++] = id;
    return true;
}

static bool add_end_ids(const json_object *settings, const char *file, token_list *ends,
                        ingle_error *error) {
    json_object *value = json_get(settings, "eos_token_id");
    bool is_list = json_object_is_type(value, json_type_array);
    for (size_t i = 0; i < (is_list ? json_length(value) : 1); i++) {
        json_object *id = is_list ? json_object_array_get_idx(value, i) : value;
        if (id && !json_is_number(id))
            return error_set(error, INGLE_ERROR_FORMAT,
                             "%s: \"eos_token_id\" must be a number or a list of numbers", file);
        if (id && !settings_add_end(ends, json_object_get_int(id), error))
            return false;
    }
    return true;
}

bool settings_read_end_ids(const char *folder, token_list *ends, ingle_error *error) {
    static const char *const files[] = {"config.json", GENERATION_FILE};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(files); i++) {
        json_object *settings;
        ok = json_read_object(folder, files[i], false, &settings, error) &&
             add_end_ids(settings, files[i], ends, error) &&
             add_end_ids(json_get(settings, "text_config"), files[i], ends, error);
        json_object_put(settings);
    }
    return ok;
}

/* A token is a string, or an object with a "content". */
static int32_t find_named(const json_object *settings, const char *key,
                          const tokenizer *vocabulary) {
    const char *text = json_get_string(settings, key);
    text = text ? text : json_get_string(json_get(settings, key), "content");
    return text && *text ? tokenizer_find(vocabulary, text, strlen(text)) : -1;
}

bool settings_read_end_names(const char *folder, const tokenizer *vocabulary, token_list *ends,
                             ingle_error *error) {
    static const char *const files[] = {"tokenizer_config.json", "special_tokens_map.json"};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(files); i++) {
        json_object *settings;
        ok = json_read_object(folder, files[i], false, &settings, error) &&
             settings_add_end(ends, find_named(settings, "eos_token", vocabulary), error) &&
             settings_add_end(ends, find_named(settings, "eot_token", vocabulary), error);
        json_object_put(settings);
    }
    return ok;
}

/* ---- Embedding ------------------------------------------------------------------------------- */

/* Some embedding models come without sentence-transformers' files, as a body with no head. */
bool settings_read_is_embedder(const char *folder, bool *is_embedder, ingle_error *error) {
    json_object *settings;
    if (!json_read_object(folder, "config.json", false, &settings, error))
        return false;
    json_object *names = json_get(settings, "architectures");
    json_object *first = json_length(names) ? json_object_array_get_idx(names, 0) : NULL;
    const char *name = first ? json_object_get_string(first) : "";
    *is_embedder = modules_are_in(folder) ||
                   (string_ends_with(name, "Model") && !string_ends_with(name, "LMHeadModel"));
    json_object_put(settings);
    return true;
}
