#include "api/sources.h"

#include "api/fetching.h"
#include "api/generation.h"
#include "api/settings.h"
#include "base/file.h"
#include "base/memory.h"

#include <string.h>

static bool find_tokenizer(const ingle_model_options *options, model_sources *sources,
                           ingle_error *error) {
    const char *name = options->tokenizer, *folder = sources->folder;
    if (name && !file_is_folder(name) && (file_exists(name) || string_ends_with(name, ".json")))
        return (sources->tokenizer_file = mem_string(name)) || error_memory(error);
    if (name &&
        !(folder = sources->tokenizer_folder = fetching_resolve(name, options, FETCH_TEXT, error)))
        return false;
    return !folder || (sources->tokenizer_file = file_join(folder, "tokenizer.json")) ||
           error_memory(error);
}

bool sources_find(const char *name, const ingle_model_options *options, bool text_only,
                  model_sources *sources, ingle_error *error) {
    fetch_purpose purpose = text_only ? FETCH_TEXT : FETCH_TO_RUN;
    return (model_is_shape(name) ||
            (sources->folder = fetching_resolve(name, options, purpose, error))) &&
           find_tokenizer(options, sources, error);
}

void sources_free(model_sources *sources) {
    free(sources->folder);
    free(sources->tokenizer_folder);
    free(sources->tokenizer_file);
}

model_options sources_network_options(const ingle_model_options *options, bool config_only) {
    return (model_options){
        options->quantize,          options->quantize_rules,   options->quantize_rule_count,
        .config_only = config_only, .layers = options->layers, .threads = options->threads};
}

/* Another tokenizer brings its own template and special tokens, where it has them. */
bool sources_load_format(const model_sources *sources, const ingle_model_options *options,
                         chat_format **format, ingle_error *error) {
    *format = NULL;
    const char *template_path = options->chat_template;
    const char *other = sources->tokenizer_folder;
    if (other && (!template_path || file_exists_in(other, "tokenizer_config.json")) &&
        !chat_format_load(other, options, format, error))
        return false;
    if (*format || (!sources->folder && !template_path))
        return true;
    return chat_format_load(sources->folder, options, format, error);
}

static void explain_no_tokenizer(const char *folder, ingle_error *fault) {
    error_write(fault, INGLE_ERROR_NOT_FOUND,
                "%s has no tokenizer.json%s; name one, or a model that has one, with --tokenizer",
                folder ? folder : "a model of random weights",
                file_exists_in(folder, "tokenizer.model")
                    ? ", and ingle does not read tokenizer.model"
                    : "");
}

/* A model that only handles text does without the files that are damaged, but for its tokenizer. */
static bool excuse(const ingle_model_options *options, const ingle_error *fault,
                   ingle_error *error) {
    return (options->text_only && fault->status != INGLE_ERROR_MEMORY &&
            fault->status != INGLE_ERROR_ARGUMENT) ||
           error_pass(fault, error);
}

static bool load_tokenizer(const model_sources *sources, const ingle_model_options *options,
                           ingle_model *self, ingle_error *error) {
    if (!options->tokenizer && !(sources->tokenizer_file && file_exists(sources->tokenizer_file))) {
        explain_no_tokenizer(sources->folder, &self->tokenizer_fault);
        self->rules.defaults.stop_count = 0; /* there is no text to find them in */
        return !options->text_only || api_has_tokenizer(self, error);
    }
    request_rules *rules = &self->rules;
    if (!(rules->vocabulary = tokenizer_load(sources->tokenizer_file, error)))
        return false;
    if (self->format) {
        size_t size;
        const char *source = chat_format_source(self->format, &size);
        tokenizer_find_markers(rules->vocabulary, source, size);
        rules->syntax = chat_format_syntax(self->format);
        rules->can_think = chat_format_can_think(self->format);
        int32_t ends[CHAT_END_COUNT];
        if (!chat_format_find_ends(self->format, rules->vocabulary, ends, error))
            return false;
        for (size_t i = 0; i < COUNT_OF(ends); i++)
            if (!settings_add_end(&rules->end_tokens, ends[i], error))
                return false;
        const char *end = rules->syntax.calls ? rules->syntax.calls->end_token : NULL;
        if (end && !settings_add_end(&rules->end_tokens,
                                     tokenizer_find(rules->vocabulary, end, strlen(end)), error))
            return false;
    }
    const char *folders[] = {sources->folder, sources->tokenizer_folder};
    ingle_error fault = {0};
    for (size_t i = 0; i < COUNT_OF(folders) && !fault.status; i++)
        if (folders[i])
            settings_read_end_names(folders[i], rules->vocabulary, &rules->end_tokens, &fault);
    return excuse(options, &fault, error);
}

static bool load_settings(const char *folder, ingle_model *self, ingle_error *error) {
    request_rules *rules = &self->rules;
    rules->pooling = (pooling_rule){POOLING_LAST, .normalize = true};
    if (folder && !settings_read_pooling(folder, rules, &self->pooling_fault) &&
        self->pooling_fault.status == INGLE_ERROR_MEMORY)
        return error_memory(error);
    return settings_read_end_ids(folder, &rules->end_tokens, error) &&
           generation_read(folder, rules, &self->has_sampling_settings, error) &&
           settings_read_is_embedder(folder, &rules->is_embedder, error);
}

bool sources_load_text(const model_sources *sources, const ingle_model_options *options,
                       ingle_model *self, ingle_error *error) {
    ingle_error fault = {0}, *later = &self->template_fault;
    return (load_settings(sources->folder, self, &fault) || excuse(options, &fault, error)) &&
           (sources_load_format(sources, options, &self->format, later) ||
            (options->chat_template ? error_pass(later, error) : excuse(options, later, error))) &&
           load_tokenizer(sources, options, self, error);
}
