#include "api/sources.h"

#include "api/fetching.h"
#include "api/generation.h"
#include "api/metadata.h"
#include "api/modules.h"
#include "api/settings.h"
#include "base/file.h"
#include "base/memory.h"

#include <string.h>

/* A model whose text is being read. */
typedef struct text_source {
    const char *folder; /* NULL for a GGUF file, and for no model */
    gguf_file header;   /* its path is NULL unless it is open */
} text_source;

/* The model itself, and the one that gives the tokenizer if the options name another. */
typedef struct text_sources {
    text_source own, other;
    const char *tokenizer_file;
    const json_object *modelfile;
} text_sources;

static bool find_tokenizer(const ingle_model_options *options, model_sources *sources,
                           ingle_error *error) {
    const char *name = options->tokenizer;
    if (!name)
        return true;
    if (gguf_is_file(name))
        return (sources->tokenizer_folder = mem_string(name)) || error_memory(error);
    if (!file_is_folder(name) && (file_exists(name) || string_ends_with(name, ".json")))
        return (sources->tokenizer_file = mem_string(name)) || error_memory(error);
    return (sources->tokenizer_folder = fetching_resolve(name, options, FETCH_TOKENIZER, error));
}

bool sources_find(const char *name, const ingle_model_options *options, bool text_only,
                  model_sources *sources, ingle_error *error) {
    fetch_purpose purpose = text_only ? FETCH_TEXT : FETCH_TO_RUN;
    return (model_is_shape(name) || (sources->folder = fetching_resolve_model(
                                         name, options, purpose, &sources->modelfile, error))) &&
           find_tokenizer(options, sources, error);
}

void sources_free(model_sources *sources) {
    free(sources->folder);
    free(sources->tokenizer_folder);
    free(sources->tokenizer_file);
    json_object_put(sources->modelfile);
}

model_options sources_network_options(const ingle_model_options *options, bool config_only) {
    return (model_options){
        options->quantize,          options->quantize_rules,   options->quantize_rule_count,
        .config_only = config_only, .layers = options->layers, .threads = options->threads};
}

/* `path` may be NULL. */
static bool open_source(const char *path, text_source *source, ingle_error *error) {
    if (path && file_exists(path) && !file_is_folder(path))
        return gguf_open(path, &source->header, error);
    source->folder = path;
    return true;
}

/* Close them whether this succeeds or not. */
static bool open_sources(const model_sources *paths, text_sources *sources, ingle_error *error) {
    *sources =
        (text_sources){.tokenizer_file = paths->tokenizer_file, .modelfile = paths->modelfile};
    return open_source(paths->folder, &sources->own, error) &&
           open_source(paths->tokenizer_folder, &sources->other, error);
}

static void close_sources(text_sources *sources) {
    gguf_close(&sources->own.header);
    gguf_close(&sources->other.header);
}

static const gguf_file *header_of(const text_source *source) {
    return source->header.path ? &source->header : NULL;
}

/* Another tokenizer brings its own template and special tokens, where it has them. */
static bool load_format(const text_sources *sources, const ingle_model_options *options,
                        chat_format **format, ingle_error *error) {
    const text_source *own = &sources->own, *other = &sources->other;
    const char *template_path = options->chat_template;
    bool ok = true;
    if (header_of(other))
        ok = chat_format_load_gguf(&other->header, NULL, false, options, format, error);
    else if (other->folder &&
             (!template_path || file_exists_in(other->folder, "tokenizer_config.json")))
        ok = chat_format_load(other->folder, options, format, error);
    if (ok && !*format && header_of(own))
        ok = chat_format_load_gguf(&own->header, sources->modelfile, true, options, format, error);
    else if (ok && !*format && (own->folder || template_path))
        ok = chat_format_load(own->folder, options, format, error);
    return ok && (!*format || chat_format_set_preamble(*format, sources->modelfile, error));
}

bool sources_load_format(const model_sources *paths, const ingle_model_options *options,
                         chat_format **format, ingle_error *error) {
    text_sources sources;
    *format = NULL;
    bool ok = open_sources(paths, &sources, error) && load_format(&sources, options, format, error);
    close_sources(&sources);
    return ok;
}

/* Succeeds with *vocabulary NULL if there is none, unless it is `required`. */
static bool read_tokenizer(const text_source *source, bool required, tokenizer **vocabulary,
                           ingle_error *error) {
    if (header_of(source))
        return (!required && !tokenizer_is_in_gguf(&source->header)) ||
               (*vocabulary = tokenizer_from_gguf(&source->header, error));
    if (!source->folder)
        return true;
    bool has_only_lines = !file_exists_in(source->folder, "tokenizer.json") &&
                          file_exists_in(source->folder, "vocab.txt");
    char *path = file_join(source->folder, has_only_lines ? "vocab.txt" : "tokenizer.json");
    bool ok = path
                  ? (!required && !file_exists(path)) || (*vocabulary = tokenizer_load(path, error))
                  : error_memory(error);
    free(path);
    return ok;
}

bool sources_load_tokenizer(const char *path, tokenizer **vocabulary, ingle_error *error) {
    text_source source = {0};
    *vocabulary = NULL;
    bool ok =
        open_source(path, &source, error) && read_tokenizer(&source, false, vocabulary, error);
    gguf_close(&source.header);
    return ok;
}

static void explain_no_tokenizer(const text_source *source, ingle_error *fault) {
    const char *folder = source->folder;
    if (header_of(source))
        error_write(fault, INGLE_ERROR_NOT_FOUND,
                    "%s has no vocabulary; name a tokenizer.json, or a model that has one, with "
                    "--tokenizer",
                    source->header.path);
    else
        error_write(
            fault, INGLE_ERROR_NOT_FOUND,
            "%s has no tokenizer.json%s; name one, or a model that has one, with --tokenizer",
            folder ? folder : "a model of random weights",
            file_exists_in(folder, "tokenizer.model") ? ", and ingle does not read tokenizer.model"
                                                      : "");
}

/* A model that only handles text does without the files that are damaged, but for its tokenizer. */
static bool excuse(const ingle_model_options *options, const ingle_error *fault,
                   ingle_error *error) {
    return (options->text_only && fault->status != INGLE_ERROR_MEMORY &&
            fault->status != INGLE_ERROR_ARGUMENT) ||
           error_pass(fault, error);
}

static bool learn_from_format(const chat_format *format, request_rules *rules, ingle_error *error) {
    size_t size;
    const char *source = chat_format_source(format, &size);
    tokenizer_find_markers(rules->vocabulary, source, size);
    rules->syntax = chat_format_syntax(format);
    rules->can_think = chat_format_can_think(format);
    int32_t ends[CHAT_END_COUNT];
    if (!chat_format_find_ends(format, rules->vocabulary, ends, error))
        return false;
    for (size_t i = 0; i < COUNT_OF(ends); i++)
        if (!settings_add_end(&rules->end_tokens, ends[i], error))
            return false;
    const char *end = rules->syntax.calls ? rules->syntax.calls->end_token : NULL;
    return !end || settings_add_end(&rules->end_tokens,
                                    tokenizer_find(rules->vocabulary, end, strlen(end)), error);
}

static bool read_end_names(const text_sources *sources, request_rules *rules, ingle_error *error) {
    const char *folders[] = {sources->own.folder, sources->other.folder};
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        if (folders[i] &&
            !settings_read_end_names(folders[i], rules->vocabulary, &rules->end_tokens, error))
            return false;
    const gguf_file *other = header_of(&sources->other);
    return (!other || metadata_read_end_ids(other, &rules->end_tokens, error)) &&
           ((!other && !header_of(&sources->own)) || metadata_complete_ends(rules, error));
}

static bool load_tokenizer(const text_sources *sources, const ingle_model_options *options,
                           ingle_model *self, ingle_error *error) {
    request_rules *rules = &self->rules;
    if (sources->tokenizer_file
            ? !(rules->vocabulary = tokenizer_load(sources->tokenizer_file, error))
            : !read_tokenizer(options->tokenizer ? &sources->other : &sources->own,
                              options->tokenizer, &rules->vocabulary, error))
        return false;
    if (!rules->vocabulary) {
        explain_no_tokenizer(&sources->own, &self->tokenizer_fault);
        rules->defaults.stop_count = 0; /* there is no text to find them in */
        return !options->text_only || api_has_tokenizer(self, error);
    }
    ingle_error fault = {0};
    return (!self->format || learn_from_format(self->format, rules, error)) &&
           (read_end_names(sources, rules, &fault) || excuse(options, &fault, error));
}

static bool load_settings(const text_sources *sources, ingle_model *self, ingle_error *error) {
    request_rules *rules = &self->rules;
    const char *folder = sources->own.folder;
    const gguf_file *header = header_of(&sources->own);
    rules->pooling = (pooling_rule){POOLING_LAST, .normalize = true};
    if (header)
        metadata_read_pooling(header, rules, &self->pooling_fault);
    if (self->pooling_fault.status == INGLE_ERROR_MEMORY)
        return error_memory(error);
    if (header)
        return metadata_read_end_ids(header, &rules->end_tokens, error) &&
               metadata_read_generation(header, sources->modelfile, rules,
                                        &self->has_sampling_settings, error);
    return settings_read_end_ids(folder, &rules->end_tokens, error) &&
           generation_read(folder, rules, &self->has_sampling_settings, error) &&
           (!folder || settings_read_is_embedder(folder, &rules->is_embedder, error));
}

bool sources_load_text(const model_sources *paths, const ingle_model_options *options,
                       ingle_model *self, ingle_error *error) {
    ingle_error fault = {0}, *later = &self->template_fault;
    text_sources sources;
    bool ok =
        open_sources(paths, &sources, error) &&
        (load_settings(&sources, self, &fault) || excuse(options, &fault, error)) &&
        (load_format(&sources, options, &self->format, later) ||
         (options->chat_template ? error_pass(later, error) : excuse(options, later, error))) &&
        load_tokenizer(&sources, options, self, error);
    if (ok && sources.own.folder &&
        !modules_read_text(sources.own.folder, &self->rules, &self->pooling_fault))
        ok = self->pooling_fault.status != INGLE_ERROR_MEMORY || error_memory(error);
    close_sources(&sources);
    return ok;
}
