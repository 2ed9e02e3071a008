#include "api/modules.h"

#include "base/file.h"
#include "base/memory.h"
#include "checkpoint/names.h"

#include <string.h>
#include <sys/stat.h>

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

static void choose_pooling(config file, pooling_rule *pooling) {
    json_object *named = json_get(file.object, "pooling_mode");
    if (json_length(named) == 1)
        named = json_object_array_get_idx(named, 0);
    int count = 0;
    for (size_t i = 0; i < COUNT_OF(pooling_spellings); i++)
        if (named ? strcmp(json_object_get_string(named), pooling_spellings[i].name) == 0
                  : config_bool(file, pooling_spellings[i].flag, false)) {
            pooling->mode = (pooling_mode)i;
            count++;
        }
    if (count != 1)
        fault_set(file.fault, INGLE_ERROR_UNSUPPORTED,
                  "%s must choose exactly one of the pooling modes lasttoken, cls, max, mean, "
                  "weightedmean and mean_sqrt_len_tokens",
                  file.file);
    pooling->skips_prompt =
        pooling->mode != POOLING_LAST && !config_bool(file, "include_prompt", true);
}

static readout_kind choose_function(config file) {
    static const char *const names[] = {
        [READOUT_NOTHING] = ".Identity", [READOUT_TANH] = ".Tanh", [READOUT_RELU] = ".ReLU",
        [READOUT_GELU] = ".GELU",        [READOUT_SILU] = ".SiLU", [READOUT_SIGMOID] = ".Sigmoid"};
    const char *name = config_string(file, "activation_function", ".Tanh");
    for (size_t kind = 0; kind < COUNT_OF(names); kind++)
        if (string_ends_with(name, names[kind]))
            return (readout_kind)kind;
    config_refuse(file, "activation_function",
                  "ingle runs Identity, Tanh, ReLU, GELU, SiLU and Sigmoid there");
    return READOUT_NOTHING;
}

static void add_dense(config file, checkpoint *source, readout *head) {
    config_require(file, "out_features");
    if (config_bool(file, "use_residual", false))
        config_refuse(file, "use_residual", "choose a model whose Dense modules are plain");
    if (strcmp(config_string(file, "module_input_name", "sentence_embedding"),
               "sentence_embedding") != 0)
        config_refuse(file, "module_input_name", "choose a model that gives one vector for a text");
    readout_add_linear(head, source, "linear",
                       config_int(file, "out_features", 1, 1, READOUT_MAX_SIZE),
                       config_bool(file, "bias", true));
    readout_add(head, source, (readout_step){choose_function(file)});
}

typedef struct module_reader {
    const char *folder;
    pooling_rule *pooling;
    readout *head;
    verdict_tokens *verdicts;
} module_reader;

/* A module with weights is a small checkpoint. */
static void add_layers(const module_reader *self, config file, const char *path, bool is_dense) {
    checkpoint *source = checkpoint_new(json_object_new_object());
    char *folder = file_join(self->folder, path);
    if (source && folder) {
        checkpoint_open_weights(source, folder, NULL);
        names_find_root(source, (const char *const[]){"", NULL}, "");
        if (self->pooling->normalize)
            readout_add(self->head, source, (readout_step){READOUT_NORMALIZE});
        self->pooling->normalize = false;
        if (is_dense)
            add_dense(file, source, self->head);
        else
            readout_add_layer_norm(self->head, source, "norm", true, 1e-5);
        if (!checkpoint_ok(source) || !checkpoint_check_files(source, &source->fault))
            fault_set(file.fault, source->fault.status, "%s: %s", path, source->fault.message);
    } else {
        (void)error_memory(file.fault);
    }
    free(folder);
    checkpoint_free(source);
}

static bool read_module(const module_reader *self, const char *type, const char *path,
                        ingle_error *error) {
    bool pools = string_ends_with(type, ".Pooling"), is_dense = string_ends_with(type, ".Dense");
    bool scores = string_ends_with(type, ".LogitScore");
    if (!pools && !is_dense && !scores && !string_ends_with(type, ".LayerNorm"))
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         MODULES_FILE ": the module \"%.200s\" is not supported; ingle runs "
                                      "Pooling, Dense, LayerNorm, Normalize and LogitScore",
                         type);
    if (!path || !file_name_is_safe(path))
        return error_set(error, INGLE_ERROR_FORMAT,
                         MODULES_FILE ": the %s's \"path\" is not inside the model's folder",
                         pools ? "pooling" : "module");
    char *name = file_join(path, "config.json");
    json_object *settings = NULL;
    ingle_error fault = {0};
    if (name ? json_read_object(self->folder, name, true, &settings, &fault)
             : error_memory(&fault)) {
        config file = {settings, &fault, name};
        if (pools)
            choose_pooling(file, self->pooling);
        else if (scores)
            *self->verdicts =
                (verdict_tokens){config_int(file, "true_token_id", -1, 0, INT32_MAX),
                                 config_int(file, "false_token_id", -1, 0, INT32_MAX)};
        else
            add_layers(self, file, path, is_dense);
    }
    json_object_put(settings);
    free(name);
    return error_pass(&fault, error);
}

/* Leaves *modules NULL if there is no such file. */
static bool read_list(const char *folder, json_object **modules, ingle_error *error) {
    char *path = file_join(folder, MODULES_FILE);
    buffer text = {0};
    *modules = NULL;
    bool ok = (path || error_memory(error)) &&
              (!file_exists(path) ||
               (file_read_text(path, JSON_MAX_FILE_BYTES, &text, error) &&
                (json_parse(buffer_string(&text), text.size, JSON_PYTHON, modules, error) ||
                 error_prefix(error, "%s", path)) &&
                (json_length(*modules) || error_set(error, INGLE_ERROR_FORMAT,
                                                    MODULES_FILE " must hold a list of modules"))));
    buffer_free(&text);
    free(path);
    return ok;
}

static const char *type_of(const json_object *modules, size_t index) {
    const char *type = json_get_string(json_object_array_get_idx(modules, index), "type");
    return type ? type : "";
}

bool modules_read(const char *folder, pooling_rule *pooling, readout *head,
                  verdict_tokens *verdicts, ingle_error *error) {
    module_reader self = {folder, pooling, head, verdicts};
    json_object *modules;
    bool ok = read_list(folder, &modules, error);
    pooling->normalize &= !modules;
    for (size_t i = 0; ok && i < json_length(modules); i++)
        if (string_ends_with(type_of(modules, i), ".Normalize"))
            pooling->normalize = true;
        else if (!string_ends_with(type_of(modules, i), ".Transformer"))
            ok = read_module(&self, type_of(modules, i),
                             json_get_string(json_object_array_get_idx(modules, i), "path"), error);
    json_object_put(modules);
    return ok;
}

bool modules_are_in(const char *folder) {
    char *path = file_join(folder, MODULES_FILE);
    struct stat status;
    bool found = path && stat(path, &status) == 0 && S_ISREG(status.st_mode);
    free(path);
    return found;
}

bool modules_rerank(const char *folder) {
    json_object *modules = NULL, *settings;
    if (modules_are_in(folder))
        read_list(folder, &modules, NULL);
    json_read_object(folder, PROMPTS_FILE, false, &settings, NULL);
    const char *type = json_get_string(settings, "model_type");
    bool reranks = type && strcmp(type, "CrossEncoder") == 0;
    for (size_t i = 0; i < json_length(modules); i++)
        reranks |= string_ends_with(type_of(modules, i), ".LogitScore");
    json_object_put(modules);
    json_object_put(settings);
    return reranks;
}

/* ---- Text ------------------------------------------------------------------------------------ */

static void add_prompt(buffer *prompts, const char *text) {
    if (text && *text)
        buffer_add(prompts, text, strlen(text) + 1);
}

static bool read_prompts(const char *folder, request_rules *rules, ingle_error *error) {
    json_object *settings;
    if (!json_read_object(folder, PROMPTS_FILE, false, &settings, error))
        return false;
    buffer *prompts = &rules->embedding_prompts;
    json_object *named = json_get(settings, "prompts");
    if (json_object_is_type(named, json_type_object))
        rules->named_prompts = json_object_get(named);
    const char *usual = json_get_string(settings, "default_prompt_name");
    add_prompt(prompts, usual ? json_get_string(named, usual) : NULL);
    if (prompts->size)
        for (struct lh_entry *entry = json_object_get_object(named)->head; entry;
             entry = entry->next)
            add_prompt(prompts, json_get_string(named, lh_entry_k(entry)));
    json_object_put(settings);
    return !prompts->failed || error_memory(error);
}

bool modules_read_text(const char *folder, request_rules *rules, ingle_error *error) {
    json_object *settings = NULL;
    bool ok = !file_exists_in(folder, MODULES_FILE) ||
              (read_prompts(folder, rules, error) &&
               json_read_object(folder, TRANSFORMER_FILE, false, &settings, error));
    if (rules->vocabulary && json_object_get_boolean(json_get(settings, "do_lower_case")))
        tokenizer_ignore_case(rules->vocabulary);
    json_object_put(settings);
    return ok;
}

bool modules_read_limit(const char *folder, int32_t *tokens, ingle_error *error) {
    static const char *const places[][2] = {{TRANSFORMER_FILE, "max_seq_length"},
                                            {"tokenizer_config.json", "model_max_length"}};
    double limit = 0;
    for (size_t i = 0; i < COUNT_OF(places) && !(limit >= 1); i++) {
        json_object *settings;
        if (!json_read_object(folder, places[i][0], false, &settings, error))
            return false;
        json_object *stated = json_get(settings, places[i][1]);
        limit = json_is_number(stated) ? json_object_get_double(stated) : 0;
        json_object_put(settings);
    }
    if (limit >= 1 && limit < *tokens)
        *tokens = (int32_t)limit;
    return true;
}
