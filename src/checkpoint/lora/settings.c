/* adapter_config.json, as PEFT and mlx-lm write it. */
#include "checkpoint/lora/adapter.h"

#include "base/memory.h"

#include <math.h>
#include <strings.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#define MERGE_IT "merge it into its base model with PEFT's merge_and_unload"

enum { MAX_PATTERNS = 4096 }; /* each is tried on each module */
static const double MAX_SCALE = 1e9;

static config settings_of(const lora_adapter *self, ingle_error *fault) {
    return (config){self->json, fault, ADAPTER_CONFIG};
}

static void pass_on(const lora_adapter *self, const ingle_error *fault) {
    if (fault->status != INGLE_OK)
        adapter_fail(self, fault->status, "%s", fault->message);
}

static bool is_set(const json_object *value) {
    if (json_object_is_type(value, json_type_boolean))
        return json_object_get_boolean(value);
    return value && (!json_object_is_type(value, json_type_array) || json_length(value));
}

/* The other ways to start take the adapter's first values out of the base model's weights. */
static bool spares_the_base(const char *start) {
    static const char *const harmless[] = {"gaussian", "eva", "orthogonal", "mica"};
    for (size_t i = 0; i < COUNT_OF(harmless); i++)
        if (strcasecmp(start, harmless[i]) == 0)
            return true;
    return false;
}

static void check_peft(config settings) {
    static const char *const variants[] = {"layer_replication",
                                           "alora_invocation_tokens",
                                           "trainable_token_indices",
                                           "use_qalora",
                                           "use_bdlora",
                                           "arrow_config",
                                           "kasa_config"};
    if (strcasecmp(config_string(settings, "peft_type", "LORA"), "LORA") != 0)
        config_refuse(settings, "peft_type", "use a LoRA adapter, or " MERGE_IT);
    for (size_t i = 0; i < COUNT_OF(variants); i++)
        if (is_set(json_get(settings.object, variants[i])))
            config_refuse(settings, variants[i], "use a plain LoRA or DoRA adapter");
    const char *start = json_get_string(settings.object, "init_lora_weights");
    if (start && !spares_the_base(start))
        config_refuse(settings, "init_lora_weights",
                      "it changes the base model's weights; convert the adapter to plain LoRA, "
                      "or " MERGE_IT);
}

void adapter_read_settings(lora_adapter *self) {
    ingle_error fault = {0};
    config settings = settings_of(self, &fault);
    self->is_mlx =
        config_has(settings, "lora_parameters") || config_has(settings, "fine_tune_type");
    self->ties = self->is_mlx || config_bool(settings, "ensure_weight_tying", false);
    if (!self->is_mlx && !config_has(settings, "peft_type") && !config_has(settings, "lora_alpha"))
        fault_set(&fault, INGLE_ERROR_FORMAT,
                  ADAPTER_CONFIG " has neither \"peft_type\" nor \"lora_parameters\"; use an "
                                 "adapter that PEFT or mlx-lm saved");
    if (!self->is_mlx)
        check_peft(settings);
    pass_on(self, &fault);
}

/* A pattern is for the modules whose names end in it, from a dot on. */
static bool matches(config patterns, const char *pattern, const char *module) {
    char *text = string_format("(.*\\.)?(%s)$", pattern);
    int code = 0;
    PCRE2_SIZE offset;
    pcre2_code *expression = text ? pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED,
                                                  PCRE2_ANCHORED, &code, &offset, NULL)
                                  : NULL;
    pcre2_match_data *match = expression ? pcre2_match_data_create(1, NULL) : NULL;
    code = match ? pcre2_match(expression, (PCRE2_SPTR)module, strlen(module), 0, 0, match, NULL)
                 : PCRE2_ERROR_INTERNAL;
    if (!text || (expression && !match))
        fault_set(patterns.fault, INGLE_ERROR_MEMORY, "out of memory");
    if (code < PCRE2_ERROR_NOMATCH)
        fault_set(patterns.fault, INGLE_ERROR_FORMAT,
                  ADAPTER_CONFIG ": the pattern \"%.200s\" is not a regular expression that ingle "
                                 "can match",
                  pattern);
    pcre2_match_data_free(match);
    pcre2_code_free(expression);
    free(text);
    return code >= 0;
}

/* The number under the first of the patterns that matches, or else under `key`. */
static double read_for(config settings, const char *patterns_key, const char *key,
                       const char *module) {
    config patterns = config_section(settings, patterns_key);
    json_object_iter member;
    if (patterns.object) {
        if (json_object_object_length(patterns.object) > MAX_PATTERNS)
            fault_set(settings.fault, INGLE_ERROR_LIMIT,
                      ADAPTER_CONFIG ": \"%s\" is limited to %d patterns", patterns_key,
                      MAX_PATTERNS);
        json_object_object_foreachC((json_object *)patterns.object, member) {
            if (settings.fault->status == INGLE_OK && matches(patterns, member.key, module))
                return config_number(patterns, member.key, 0, -MAX_SCALE, MAX_SCALE);
        }
    }
    return config_number(settings, key, 8, -MAX_SCALE, MAX_SCALE);
}

static double read_peft_scale(config settings, const char *module, int32_t rank) {
    static const char wrapper[] = "base_model.model.";
    module += string_starts_with(module, wrapper) ? strlen(wrapper) : 0;
    double stated = read_for(settings, "rank_pattern", "r", module);
    if (stated != rank)
        fault_set(settings.fault, INGLE_ERROR_FORMAT,
                  "%.200s has rank %d, but " ADAPTER_CONFIG " gives it %g; use the " ADAPTER_CONFIG
                  " that came with these weights",
                  module, rank, stated);
    return read_for(settings, "alpha_pattern", "lora_alpha", module) /
           (config_bool(settings, "use_rslora", false) ? sqrt(rank) : rank);
}

static double read_mlx_scale(config settings) {
    config parameters = config_section(settings, "lora_parameters");
    config_require(parameters, "scale");
    return config_number(parameters, "scale", 0, -MAX_SCALE, MAX_SCALE);
}

float adapter_read_scale(const lora_adapter *self, const char *module, int32_t rank) {
    ingle_error fault = {0};
    config settings = settings_of(self, &fault);
    double scale =
        self->is_mlx ? read_mlx_scale(settings) : read_peft_scale(settings, module, rank);
    pass_on(self, &fault);
    return (float)scale;
}
