#include "api/generation.h"

#include "api/checks.h"
#include "api/settings.h"
#include "base/memory.h"
#include "checkpoint/config.h"

#include <math.h>
#include <string.h>

/* Drawing from the whole distribution sooner or later takes a nonsensical token, so only a
 * checkpoint or a request that asks for that gets it. */
static const float FALLBACK_TEMPERATURE = 0.6f, FALLBACK_TOP_P = 0.9f;
enum { TRANSFORMERS_TOP_K = 50 };

/* ---- Sampling -------------------------------------------------------------------------------- */

static bool has_settings(config file) {
    return !config_bool(file, "do_sample", true) || config_has(file, "temperature") ||
           config_has(file, "top_k") || config_has(file, "top_p") || config_has(file, "min_p");
}

/* A lone "top_k" in config.json may count experts. And transformers used to write out all its own
 * defaults there, which say nothing about the model. */
static bool holds_sampling(config section) {
    section.fault = &(ingle_error){0};
    bool is_boilerplate = !config_bool(section, "do_sample", true) &&
                          config_number(section, "temperature", 0, 0, MAX_TEMPERATURE) == 1 &&
                          config_int(section, "top_k", 0, 0, INT32_MAX) == TRANSFORMERS_TOP_K;
    return !is_boilerplate && (config_has(section, "do_sample") ||
                               config_has(section, "temperature") || config_has(section, "top_p"));
}

static void read_float(config file, const char *key, float *value, double min, double max) {
    *value = (float)config_number(file, key, *value, min, max);
}

static void read_settings(config file, ingle_sampling *sampling) {
    read_float(file, "temperature", &sampling->temperature, 0, MAX_TEMPERATURE);
    read_float(file, "top_p", &sampling->top_p, 0, 1);
    read_float(file, "min_p", &sampling->min_p, 0, 1);
    bool is_cut = sampling->top_p < 1 || sampling->min_p > 0;
    int32_t top_k = config_int(file, "top_k", is_cut ? 0 : TRANSFORMERS_TOP_K, -1, INT32_MAX);
    sampling->top_k = MAX(top_k, 0);
    if (!config_bool(file, "do_sample", true))
        sampling->temperature = 0;
}

static void read_penalties(config file, ingle_sampling *sampling) {
    read_float(file, "repetition_penalty", &sampling->repetition_penalty, 1.0 / MAX_PENALTY,
               MAX_PENALTY);
    read_float(file, "presence_penalty", &sampling->presence_penalty, -MAX_PENALTY, MAX_PENALTY);
    read_float(file, "frequency_penalty", &sampling->frequency_penalty, -MAX_PENALTY, MAX_PENALTY);
}

/* ---- Biases ---------------------------------------------------------------------------------- */

static void refuse(config file, const char *key, const char *form) {
    fault_set(file.fault, INGLE_ERROR_FORMAT, "%s: \"%s\" must be %s", file.file, key, form);
}

static void note_memory(config file, bool ok) {
    if (!ok)
        (void)error_memory(file.fault);
}

static bool is_list(const json_object *value) {
    return json_object_is_type(value, json_type_array);
}

static bool is_id_list(const json_object *list) {
    for (size_t i = 0; i < json_length(list); i++)
        if (!json_object_is_type(json_object_array_get_idx(list, i), json_type_int))
            return false;
    return is_list(list);
}

/* A negative id is read as one that no vocabulary has. */
static int32_t id_at(const json_object *list, size_t index) {
    int32_t id = json_object_get_int(json_object_array_get_idx(list, index));
    return id < 0 ? INT32_MAX : id;
}

static void read_suppressed(config file, const char *key, bias_list *bans) {
    json_object *ids = json_get(file.object, key);
    if (ids && !is_id_list(ids))
        refuse(file, key, "a list of token ids");
    for (size_t i = 0; !file.fault->status && i < json_length(ids); i++)
        note_memory(file, biases_add(bans, id_at(ids, i), -INFINITY));
}

static bool add_run(model_biases *biases, const json_object *ids, float value) {
    size_t count = json_length(ids);
    int32_t *tokens = mem_array(count, sizeof *tokens);
    for (size_t i = 0; tokens && i < count; i++)
        tokens[i] = id_at(ids, i);
    bool ok = tokens && biases_add_run(biases, tokens, count, value);
    free(tokens);
    return ok;
}

/* As in transformers, an end token alone is no bad word. */
static void read_bad_words(config file, request_rules *rules) {
    static const char key[] = "bad_words_ids", form[] = "a list of lists of token ids";
    json_object *words = json_get(file.object, key);
    if (words && !is_list(words))
        refuse(file, key, form);
    for (size_t i = 0; i < json_length(words); i++) {
        json_object *ids = json_object_array_get_idx(words, i);
        if (!is_id_list(ids))
            refuse(file, key, form);
        else if (json_length(ids) > 1 ||
                 (json_length(ids) && !request_token_ends(rules, id_at(ids, 0))))
            note_memory(file, add_run(&rules->biases, ids, -INFINITY));
    }
}

static void read_sequence_bias(config file, model_biases *biases) {
    static const char key[] = "sequence_bias", form[] = "a list of pairs of token ids and a bias";
    json_object *pairs = json_get(file.object, key);
    if (pairs && !is_list(pairs))
        refuse(file, key, form);
    for (size_t i = 0; i < json_length(pairs); i++) {
        json_object *pair = json_object_array_get_idx(pairs, i);
        json_object *ids = json_length(pair) == 2 ? json_object_array_get_idx(pair, 0) : NULL;
        json_object *bias = ids ? json_object_array_get_idx(pair, 1) : NULL;
        double value = json_is_number(bias) ? json_object_get_double(bias) : NAN;
        if (!is_id_list(ids) || !json_length(ids) || isnan(value))
            refuse(file, key, form);
        else
            note_memory(file, add_run(biases, ids,
                                      value < -MAX_BIAS ? -INFINITY : (float)MIN(value, MAX_BIAS)));
    }
}

/* ---- The end of an answer -------------------------------------------------------------------- */

static void read_stops(config file, request_rules *rules) {
    static const char key[] = "stop_strings";
    json_object *field = json_get(file.object, key);
    size_t count = is_list(field) ? json_length(field) : field != NULL;
    rules->defaults.stop = (const char *const *)rules->stops;
    for (size_t i = 0; !file.fault->status && i < count; i++) {
        json_object *stop = is_list(field) ? json_object_array_get_idx(field, i) : field;
        bool is_text = json_object_is_type(stop, json_type_string);
        const char *text = is_text ? json_object_get_string(stop) : "";
        if (!*text || strlen(text) > INGLE_MAX_STOP_BYTES || count > INGLE_MAX_STOPS)
            fault_set(file.fault, INGLE_ERROR_FORMAT,
                      "%s: \"%s\" must be up to %d strings of 1 to %d bytes", file.file, key,
                      INGLE_MAX_STOPS, INGLE_MAX_STOP_BYTES);
        else if ((rules->stops[i] = mem_string(text)))
            rules->defaults.stop_count++;
        else
            note_memory(file, false);
    }
}

/* ---- The files ------------------------------------------------------------------------------- */

static void read_rules(config file, request_rules *rules) {
    read_suppressed(file, "suppress_tokens", &rules->biases.always);
    read_suppressed(file, "begin_suppress_tokens", &rules->biases.at_start);
    read_bad_words(file, rules);
    read_sequence_bias(file, &rules->biases);
    read_stops(file, rules);
    rules->defaults.min_tokens = config_int(file, "min_new_tokens", 0, 0, INT32_MAX);
    rules->defaults.no_repeat_ngram_size =
        config_int(file, "no_repeat_ngram_size", 0, 0, INGLE_MAX_NGRAM_SIZE);
}

static void read_files(config own, config older, request_rules *rules, bool *is_given) {
    ingle_sampling *sampling = &rules->defaults.sampling;
    config inner = {json_get(older.object, "text_config"), older.fault, older.file};
    if (!holds_sampling(older) && holds_sampling(inner))
        older = inner;
    config chosen = !has_settings(own) && holds_sampling(older) ? older : own;
    if ((*is_given = has_settings(chosen))) {
        sampling->temperature = sampling->top_p = 1;
        read_settings(chosen, sampling);
    }
    read_penalties(own.object ? own : older, sampling);
    read_rules(own.object ? own : older, rules);
}

void generation_start(request_rules *rules) {
    rules->defaults = (ingle_request_options){
        .sampling = {FALLBACK_TEMPERATURE, .top_p = FALLBACK_TOP_P, .repetition_penalty = 1},
        .max_tokens = -1};
}

bool generation_take(const json_object *settings, const char *place, request_rules *rules,
                     bool *is_given, ingle_error *error) {
    ingle_error fault = {0};
    read_files((config){settings, &fault, place}, (config){NULL, &fault}, rules, is_given);
    return error_pass(&fault, error);
}

bool generation_read(const char *folder, request_rules *rules, bool *is_given, ingle_error *error) {
    generation_start(rules);
    json_object *own = NULL, *older = NULL;
    ingle_error fault = {0};
    if (json_read_object(folder, GENERATION_FILE, false, &own, &fault) &&
        json_read_object(folder, "config.json", false, &older, &fault))
        read_files((config){own, &fault, GENERATION_FILE}, (config){older, &fault, "config.json"},
                   rules, is_given);
    json_object_put(own);
    json_object_put(older);
    return error_pass(&fault, error);
}
