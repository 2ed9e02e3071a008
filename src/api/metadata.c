#include "api/metadata.h"

#include "api/generation.h"
#include "api/settings.h"
#include "base/memory.h"

#include <string.h>

/* ---- Sampling, in the words of generation_config.json ---------------------------------------- */

static const struct setting {
    const char *name, *key, *parameter; /* there, in GGUF (or NULL), and in Ollama */
    bool is_whole;
    bool shapes;  /* the distribution */
    double usual; /* to Ollama */
} settings[] = {
    {"temperature", "general.sampling.temp", "temperature", false, true, 0.8},
    {"top_k", "general.sampling.top_k", "top_k", true, true, 40},
    {"top_p", "general.sampling.top_p", "top_p", false, true, 0.9},
    {"min_p", "general.sampling.min_p", "min_p", false, true, 0},
    {"repetition_penalty", "general.sampling.penalty_repeat", "repeat_penalty"},
    {"presence_penalty", NULL, "presence_penalty"},
    {"frequency_penalty", NULL, "frequency_penalty"},
};

static bool put_setting(json_object *made, const struct setting *setting, double value,
                        ingle_error *error) {
    return (setting->is_whole ? json_put_integer(made, setting->name,
                                                 value > 0 ? (int64_t)MIN(value, INT32_MAX) : 0)
                              : json_put(made, setting->name, json_object_new_double(value))) ||
           error_memory(error);
}

/* Ollama's parameters come before the file's, and were chosen beside its own defaults. */
static bool put_settings(json_object *made, const gguf_file *file, const json_object *parameters,
                         ingle_error *error) {
    bool ollama_shapes = false, ok = true;
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        ollama_shapes |= settings[i].shapes && json_get(parameters, settings[i].parameter);
    for (const struct setting *row = settings; ok && row < settings + COUNT_OF(settings); row++) {
        json_object *given = json_get(parameters, row->parameter);
        double value = row->usual;
        if (given && !json_is_number(given))
            ok = error_set(error, INGLE_ERROR_FORMAT, "Ollama's parameter \"%s\" must be a number",
                           row->parameter);
        else if (given)
            ok = put_setting(made, row, json_object_get_double(given), error);
        else if (row->key && (gguf_find(file, row->key) || (ollama_shapes && row->shapes)))
            ok = gguf_get_number(file, row->key, &value, error) &&
                 put_setting(made, row, value, error);
    }
    json_object *stops = json_get(parameters, "stop");
    return ok && (!stops || json_put(made, "stop_strings", json_object_get(stops)) ||
                  error_memory(error));
}

static bool put_suppressed(json_object *made, const gguf_file *file, ingle_error *error) {
    int64_t *ids;
    size_t count;
    if (!gguf_read_integers(file, "tokenizer.ggml.suppress_tokens", &ids, &count, error))
        return false;
    json_object *list = json_object_new_array();
    bool ok = json_put(made, "suppress_tokens", list);
    for (size_t i = 0; ok && i < count; i++)
        ok = json_append(list, json_object_new_int64(ids[i]));
    free(ids);
    return ok || error_memory(error);
}

bool metadata_read_generation(const gguf_file *file, const json_object *modelfile,
                              request_rules *rules, bool *is_given, ingle_error *error) {
    const json_object *parameters = json_get(modelfile, "params");
    json_object *made = json_object_new_object();
    generation_start(rules);
    bool ok = put_settings(made, file, parameters, error) && put_suppressed(made, file, error) &&
              generation_take(made, parameters ? "Ollama's parameters" : file->path, rules,
                              is_given, error);
    json_object_put(made);
    int32_t most = json_object_get_int(json_get(parameters, "num_predict"));
    if (most > 0)
        rules->defaults.max_tokens = most;
    int64_t seed = json_object_get_int64(json_get(parameters, "seed"));
    if (seed > 0) {
        rules->defaults.sampling.has_seed = true;
        rules->defaults.sampling.seed = (uint64_t)seed;
    }
    return ok;
}

/* ---- Pooling --------------------------------------------------------------------------------- */

bool metadata_read_pooling(const gguf_file *file, request_rules *rules, ingle_error *error) {
    static const pooling_mode modes[] = {POOLING_MEAN, POOLING_FIRST, POOLING_LAST}; /* from 1 */
    const char *architecture = "";
    int64_t type = 0;
    if (!gguf_get_string(file, "general.architecture", &architecture, error))
        return false;
    char *key = string_format("%s.pooling_type", architecture);
    bool ok = key ? gguf_get_integer(file, key, &type, error) : error_memory(error);
    free(key);
    if (!ok || type <= 0 || gguf_find_tensor(file, "cls.output.weight"))
        return ok;
    if (type > (int64_t)COUNT_OF(modes))
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "%s: the pooling type %lld is not supported; choose an embedding model "
                         "that pools by the mean, the first token or the last",
                         file->path, (long long)type);
    rules->pooling.mode = modes[type - 1];
    rules->is_embedder = true;
    return true;
}

/* ---- End tokens ------------------------------------------------------------------------------ */

bool metadata_read_end_ids(const gguf_file *file, token_list *ends, ingle_error *error) {
    static const char *const keys[] = {
        "tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id",
        "tokenizer.ggml.eos_token_ids", /* Ollama's */
    };
    bool ok = true;
    for (size_t key = 0; ok && key < COUNT_OF(keys); key++) {
        int64_t *ids;
        size_t count;
        ok = gguf_read_integers(file, keys[key], &ids, &count, error);
        for (size_t i = 0; ok && i < count; i++)
            ok = ids[i] < 0 || ids[i] > INT32_MAX || settings_add_end(ends, (int32_t)ids[i], error);
        free(ids);
    }
    return ok;
}

/* Or -1. Some vocabularies have these spellings as ordinary text, such as HTML's </s>. */
static int32_t find_special(const tokenizer *vocabulary, const char *spelling) {
    int32_t id = tokenizer_find(vocabulary, spelling, strlen(spelling));
    return tokenizer_is_special(vocabulary, id) ? id : -1;
}

/* Lists of stops that were made from a template have the tags of reasoning and calls too. */
static bool lies_in_reply(const chat_syntax *syntax, const char *stop) {
    const reasoning_syntax *tags = syntax->reasoning;
    return strchr("<[", *stop) && strchr(">]", stop[strlen(stop) - 1]) &&
           ((tags && (strstr(tags->open, stop) || strstr(tags->close, stop))) ||
            (syntax->calls && syntax_may_open_call(syntax->calls, stop, strlen(stop))));
}

static bool sort_stops(request_rules *rules, ingle_error *error) {
    size_t count = rules->defaults.stop_count, kept = 0;
    bool ok = true;
    for (size_t i = 0; i < count; i++) {
        char *stop = rules->stops[i];
        rules->stops[i] = NULL;
        bool is_tag = lies_in_reply(&rules->syntax, stop);
        int32_t id = find_special(rules->vocabulary, stop);
        if (id < 0 && !is_tag) {
            rules->stops[kept++] = stop;
            continue;
        }
        ok = ok && (is_tag || settings_add_end(&rules->end_tokens, id, error));
        free(stop);
    }
    rules->defaults.stop_count = kept;
    return ok;
}

/* In Harmony, these part the messages of one reply. */
static void spare_harmony(request_rules *rules) {
    static const char *const inner[] = {"<|end|>", "<|start|>", "<|channel|>", "<|message|>",
                                        "<|constrain|>"};
    if (find_special(rules->vocabulary, "<|return|>") < 0 &&
        find_special(rules->vocabulary, "<|flush|>") < 0)
        return;
    token_list *ends = &rules->end_tokens;
    for (size_t i = 0; i < COUNT_OF(inner); i++)
        for (size_t at = 0; at < ends->count; at++)
            if (ends->ids[at] == find_special(rules->vocabulary, inner[i]))
                ends->ids[at] = ends->ids[--ends->count];
}

bool metadata_complete_ends(request_rules *rules, ingle_error *error) {
    static const char *const spellings[] = {"</s>",
                                            "<eos>",
                                            "<EOT>",
                                            "[EOT]",
                                            "[EOS]",
                                            "[e~[",
                                            "<|end|>",
                                            "<|eot|>",
                                            "<|eom|>",
                                            "<|eot_id|>",
                                            "<|eom_id|>",
                                            "<|im_end|>",
                                            "<|ifm|im_end|>",
                                            "<|endoftext|>",
                                            "<|end_of_text|>",
                                            "<end_of_turn>",
                                            "<end_of_utterance>",
                                            "<turn|>",
                                            "<|tool_response>",
                                            "<|return|>",
                                            "<|call|>",
                                            "<|calls|>",
                                            "<|flush|>",
                                            "<｜end▁of▁sentence｜>",
                                            "<|fim_pad|>",
                                            "<|repo_name|>",
                                            "<|file_sep|>"};
    bool ok = sort_stops(rules, error);
    for (size_t i = 0; ok && i < COUNT_OF(spellings); i++)
        ok = settings_add_end(&rules->end_tokens, find_special(rules->vocabulary, spellings[i]),
                              error);
    spare_harmony(rules);
    return ok;
}
