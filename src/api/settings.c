#include "api/settings.h"

#include "base/file.h"
#include "base/memory.h"
#include "checkpoint/config.h"

#include <string.h>
#include <sys/stat.h>

#define MODULES_FILE "modules.json"
#define PROMPTS_FILE "config_sentence_transformers.json"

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

/* ---- Pooling --------------------------------------------------------------------------------- */

/* Older files have a flag for each mode, and newer ones name it in "pooling_mode". */
static const struct {
    const char *name, *flag;
} pooling_spellings[] = {
    [POOLING_LAST] = {"lasttoken", "pooling_mode_lasttoken"},
    [POOLING_FIRST] = {"cls", "pooling_mode_cls_token"},
    [POOLING_MAX] = {"max", "pooling_mode_max_tokens"},
    [POOLING_MEAN] = {"mean", "pooling_mode_mean_tokens"},
    [POOLING_WEIGHTED_MEAN] = {"weightedmean", "pooling_mode_weightedmean_tokens"},
    [POOLING_ROOT_MEAN] = {"mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"},
};

static void choose_pooling(config file, request_rules *rules) {
    json_object *named = json_get(file.object, "pooling_mode");
    if (json_length(named) == 1)
        named = json_object_array_get_idx(named, 0);
    int count = 0;
    for (size_t i = 0; i < COUNT_OF(pooling_spellings); i++)
        if (named ? strcmp(json_object_get_string(named), pooling_spellings[i].name) == 0
                  : config_bool(file, pooling_spellings[i].flag, false)) {
            rules->pooling.mode = (pooling_mode)i;
            count++;
        }
    if (count != 1)
        fault_set(file.fault, INGLE_ERROR_UNSUPPORTED,
                  "%s must choose exactly one of the pooling modes lasttoken, cls, max, mean, "
                  "weightedmean and mean_sqrt_len_tokens",
                  file.file);
    if (rules->embedding_prompts.size && rules->pooling.mode != POOLING_LAST &&
        !config_bool(file, "include_prompt", true))
        config_refuse(file, "include_prompt", "choose a model that pools over its prompt too");
}

static bool read_pooling_module(const char *folder, const char *path, request_rules *rules,
                                ingle_error *error) {
    if (!path || !file_name_is_safe(path))
        return error_set(error, INGLE_ERROR_FORMAT,
                         MODULES_FILE ": the pooling's \"path\" is not inside the model's folder");
    char *name = file_join(path, "config.json");
    json_object *settings = NULL;
    ingle_error fault = {0};
    if (name ? json_read_object(folder, name, true, &settings, &fault) : error_memory(&fault))
        choose_pooling((config){settings, &fault, name}, rules);
    json_object_put(settings);
    free(name);
    return error_pass(&fault, error);
}

static bool read_modules(const char *folder, const json_object *modules, request_rules *rules,
                         ingle_error *error) {
    if (!json_length(modules))
        return error_set(error, INGLE_ERROR_FORMAT, MODULES_FILE " must hold a list of modules");
    rules->pooling.normalize = false;
    for (size_t i = 0; i < json_length(modules); i++) {
        const json_object *module = json_object_array_get_idx(modules, i);
        const char *type = json_get_string(module, "type");
        type = type ? type : "";
        if (string_ends_with(type, ".Normalize")) {
            rules->pooling.normalize = true;
        } else if (string_ends_with(type, ".Pooling")) {
            if (!read_pooling_module(folder, json_get_string(module, "path"), rules, error))
                return false;
        } else if (!string_ends_with(type, ".Transformer")) {
            return error_set(error, INGLE_ERROR_UNSUPPORTED,
                             MODULES_FILE ": the module \"%.200s\" is not supported; choose an "
                                          "embedding model that only pools and normalizes",
                             type);
        }
    }
    return true;
}

static void add_prompt(buffer *prompts, const char *text) {
    if (text && *text)
        buffer_add(prompts, text, strlen(text) + 1);
}

static bool read_prompts(const char *folder, buffer *prompts, ingle_error *error) {
    json_object *settings;
    if (!json_read_object(folder, PROMPTS_FILE, false, &settings, error))
        return false;
    json_object *named = json_get(settings, "prompts");
    const char *usual = json_get_string(settings, "default_prompt_name");
    add_prompt(prompts, usual ? json_get_string(named, usual) : NULL);
    if (prompts->size)
        for (struct lh_entry *entry = json_object_get_object(named)->head; entry;
             entry = entry->next)
            add_prompt(prompts, json_get_string(named, lh_entry_k(entry)));
    json_object_put(settings);
    return !prompts->failed || error_memory(error);
}

bool settings_read_pooling(const char *folder, request_rules *rules, ingle_error *error) {
    char *path = file_join(folder, MODULES_FILE);
    if (!path)
        return error_memory(error);
    buffer text = {0};
    json_object *modules = NULL;
    bool ok = !file_exists(path) ||
              (read_prompts(folder, &rules->embedding_prompts, error) &&
               file_read_text(path, JSON_MAX_FILE_BYTES, &text, error) &&
               (json_parse(buffer_string(&text), text.size, JSON_PYTHON, &modules, error) ||
                error_prefix(error, "%s", path)) &&
               read_modules(folder, modules, rules, error));
    json_object_put(modules);
    buffer_free(&text);
    free(path);
    return ok;
}

/* Some embedding models come without sentence-transformers' files, as a body with no head. */
bool settings_read_is_embedder(const char *folder, bool *is_embedder, ingle_error *error) {
    json_object *settings;
    if (!json_read_object(folder, "config.json", false, &settings, error))
        return false;
    json_object *names = json_get(settings, "architectures");
    json_object *first = json_length(names) ? json_object_array_get_idx(names, 0) : NULL;
    const char *name = first ? json_object_get_string(first) : "";
    char *modules = file_join(folder, MODULES_FILE);
    struct stat status;
    *is_embedder = (modules && stat(modules, &status) == 0 && S_ISREG(status.st_mode)) ||
                   (string_ends_with(name, "Model") && !string_ends_with(name, "LMHeadModel"));
    free(modules);
    json_object_put(settings);
    return true;
}
