/* Finding a checkpoint's templates and special tokens. */
#include "chat/format.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "chat/builtin.h"

#include <string.h>

static const char *const template_names[CHAT_TEMPLATE_COUNT] = {"default", "tool_use"};

/* ---- Special tokens -------------------------------------------------------------------------- */

static void add_token(chat_format *format, const char *variable, const char *text) {
    buffer_add(&format->tokens, variable, strlen(variable) + 1);
    buffer_add(&format->tokens, text, strlen(text) + 1);
    buffer_add_format(&format->source, "%s\n", text);
}

/* Adds each member such as "bos_token", which is a string or an object with a "content". */
static void add_tokens(chat_format *format, json_object *settings) {
    if (!json_object_is_type(settings, json_type_object))
        return;
    json_object_iter member;
    json_object_object_foreachC(settings, member) {
        const char *text = json_get_string(settings, member.key);
        text = text ? text : json_get_string(member.val, "content");
        if (text && string_ends_with(member.key, "_token"))
            add_token(format, member.key, text);
    }
}

/* Of two tokens with one name, the later counts. As in transformers, special_tokens_map.json
 * overrides only a configuration so old that it has no "added_tokens_decoder". */
static bool load_tokens(chat_format *format, const char *folder, json_object *config,
                        ingle_error *error) {
    json_object *map;
    if (!json_read_object(folder, "special_tokens_map.json", false, &map, error))
        return false;
    bool map_wins = !json_get(config, "added_tokens_decoder");
    add_tokens(format, map_wins ? config : map);
    add_tokens(format, map_wins ? map : config);
    add_tokens(format, json_get(config, "extra_special_tokens"));
    add_tokens(format, json_get(config, "model_specific_special_tokens"));
    json_object_put(map);
    return (!format->tokens.failed && !format->source.failed) || error_memory(error);
}

static bool load_gguf_tokens(chat_format *format, const gguf_file *file, const gguf_string *tokens,
                             size_t count, ingle_error *error) {
    static const struct {
        const char *variable, *key;
    } roles[] = {
        {"bos_token", "tokenizer.ggml.bos_token_id"},
        {"eos_token", "tokenizer.ggml.eos_token_id"},
        {"eot_token", "tokenizer.ggml.eot_token_id"},
        {"unk_token", "tokenizer.ggml.unknown_token_id"},
        {"sep_token", "tokenizer.ggml.seperator_token_id"}, /* sic */
        {"pad_token", "tokenizer.ggml.padding_token_id"},
        {"mask_token", "tokenizer.ggml.mask_token_id"},
    };
    for (size_t i = 0; i < COUNT_OF(roles); i++) {
        int64_t id = -1;
        if (!gguf_get_integer(file, roles[i].key, &id, error))
            return false;
        if (id >= 0 && id < (int64_t)count &&
            utf8_valid_size(tokens[id].text, tokens[id].size) == tokens[id].size)
            add_token(format, roles[i].variable, tokens[id].text);
    }
    return (!format->tokens.failed && !format->source.failed) || error_memory(error);
}

json_object *chat_variables(const chat_format *format) {
    json_object *variables = json_object_new_object();
    bool ok = variables && json_object_object_add(variables, "tools", NULL) == 0 &&
              json_object_object_add(variables, "documents", NULL) == 0 &&
              message_set(variables, "add_generation_prompt", json_object_new_boolean(true), NULL);
    for (size_t at = 0; ok && at < format->tokens.size;) {
        const char *name = format->tokens.data + at, *text = name + strlen(name) + 1;
        at += strlen(name) + strlen(text) + 2;
        json_object *token = json_object_new_string(text);
        template_mark(token, TEXT_TRUSTED);
        ok = message_set(variables, name, token, NULL);
    }
    if (!ok)
        json_object_put(variables);
    return ok ? variables : NULL;
}

/* ---- Templates ------------------------------------------------------------------------------- */

static bool is_found(const chat_format *format, int slot) {
    return format->templates[slot].tree || format->templates[slot].fault.status;
}

/* A blank template counts as none. `place` names the file, for errors. */
static bool add_template(chat_format *format, int slot, const char *source, size_t size,
                         const char *place, ingle_error *error) {
    chat_template *template = &format->templates[slot];
    if (strspn(source, " \t\r\n") == size)
        return true;
    template_free(template->tree);
    *template = (chat_template){0};
    buffer_add(&format->source, source, size);
    buffer_add_byte(&format->source, '\n');
    template->tree = template_parse(source, size, &template->fault);
    if (template->tree && template_caps_learn(format, template, source, &template->fault)) {
        format->can_think |= template->thinking.is_mentioned;
    } else {
        template_free(template->tree);
        template->tree = NULL;
        error_write_prefix(&template->fault, "%s", place);
    }
    return (!format->source.failed && template->fault.status != INGLE_ERROR_MEMORY) ||
           error_memory(error);
}

static bool add_file(chat_format *format, int slot, const char *path, ingle_error *error) {
    buffer source = {0};
    bool ok = file_read_text(path, TEMPLATE_MAX_SOURCE_BYTES, &source, error) &&
              add_template(format, slot, buffer_string(&source), source.size, path, error);
    buffer_free(&source);
    return ok;
}

static bool add_files(chat_format *format, const char *folder, ingle_error *error) {
    static const struct {
        const char *name;
        int slot;
    } files[] = {
        {"chat_template.jinja", CHAT_DEFAULT},
        {"additional_chat_templates/default.jinja", CHAT_DEFAULT},
        {"additional_chat_templates/tool_use.jinja", CHAT_TOOL_USE},
    };
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(files); i++) {
        char *path = file_join(folder, files[i].name);
        ok = path ? !file_exists(path) || add_file(format, files[i].slot, path, error)
                  : error_memory(error);
        free(path);
    }
    return ok;
}

/* "chat_template" is a string, a list of {"name", "template"}, or an object from name to text. */
static json_object *named_template(json_object *templates, int slot) {
    if (json_object_is_type(templates, json_type_string))
        return slot == CHAT_DEFAULT ? templates : NULL;
    json_object *found = json_get(templates, template_names[slot]);
    for (size_t i = 0; i < json_length(templates); i++) {
        json_object *entry = json_object_array_get_idx(templates, i);
        const char *name = json_get_string(entry, "name");
        if (name && strcmp(name, template_names[slot]) == 0)
            found = json_get(entry, "template");
    }
    return json_object_is_type(found, json_type_string) ? found : NULL;
}

static bool add_settings(chat_format *format, json_object *settings, const char *place,
                         ingle_error *error) {
    json_object *templates = json_get(settings, "chat_template");
    for (int slot = 0; slot < CHAT_TEMPLATE_COUNT; slot++) {
        json_object *source = is_found(format, slot) ? NULL : named_template(templates, slot);
        if (source && !add_template(format, slot, json_object_get_string(source),
                                    (size_t)json_object_get_string_len(source), place, error))
            return false;
    }
    if (templates && !named_template(templates, CHAT_DEFAULT))
        error_write(&format->templates[CHAT_DEFAULT].fault, INGLE_ERROR_FORMAT,
                    "%s: \"chat_template\" is neither a string nor a list with a template named "
                    "\"default\"; choose a template with --chat-template",
                    place);
    return true;
}

/* Looks in one place after another until it has the default template. */
static bool find_templates(chat_format *format, const char *folder, json_object *config,
                           ingle_error *error) {
    static const char *const processors[] = {"chat_template.json", "processor_config.json"};
    bool ok = add_files(format, folder, error) &&
              (is_found(format, CHAT_DEFAULT) ||
               add_settings(format, config, "tokenizer_config.json", error));
    for (size_t i = 0; ok && i < COUNT_OF(processors) && !is_found(format, CHAT_DEFAULT); i++) {
        json_object *settings;
        ok = json_read_object(folder, processors[i], false, &settings, error) &&
             add_settings(format, settings, processors[i], error);
        json_object_put(settings);
    }
    return ok;
}

/* Ollama's template is the later word, in the rare case that it is Jinja. */
static bool find_gguf_templates(chat_format *format, const gguf_file *file,
                                const json_object *modelfile, ingle_error *error) {
    static const char *const keys[CHAT_TEMPLATE_COUNT] = {"tokenizer.chat_template",
                                                          "tokenizer.chat_template.tool_use"};
    const char *source = json_get_string(modelfile, "template");
    if (source && strstr(source, "{%") && !strstr(source, "{{ ."))
        return add_template(format, CHAT_DEFAULT, source, strlen(source), "Ollama's template",
                            error);
    for (int slot = 0; slot < CHAT_TEMPLATE_COUNT; slot++) {
        source = "";
        if (!gguf_get_string(file, keys[slot], &source, error) ||
            !add_template(format, slot, source, strlen(source), file->path, error))
            return false;
    }
    return true;
}

static bool supply_template(chat_format *format, const gguf_file *file, const gguf_string *tokens,
                            size_t count, const json_object *modelfile, ingle_error *error) {
    ingle_error *fault = &format->templates[CHAT_DEFAULT].fault;
    buffer source = {0};
    bool ok = builtin_choose(file, tokens, count, modelfile, &source, fault)
                  ? add_template(format, CHAT_DEFAULT, buffer_string(&source), source.size,
                                 "Ollama's template", error)
                  : fault->status != INGLE_ERROR_MEMORY || error_memory(error);
    buffer_free(&source);
    return ok;
}

/* A template that was asked for by name must work. */
static bool add_chosen(chat_format *format, const char *path, ingle_error *error) {
    const chat_template *template = &format->templates[CHAT_DEFAULT];
    if (!add_file(format, CHAT_DEFAULT, path, error))
        return false;
    if (template->fault.status)
        return error_set(error, template->fault.status, "%s", template->fault.message);
    return template->tree || error_set(error, INGLE_ERROR_FORMAT, "%s is empty", path);
}

static bool choose_syntax(chat_format *format, const ingle_model_options *options,
                          ingle_error *error) {
    chat_syntax *syntax = &format->syntax;
    const char *source = buffer_string(&format->source);
    if (!syntax_choose(options->reasoning_parser, options->tool_parser, source, syntax, error))
        return false;
    format->can_think |= syntax->reasoning && strstr(source, syntax->reasoning->open);
    tool_writer writer = tools_writer(syntax->calls);
    for (int slot = 0; slot < CHAT_TEMPLATE_COUNT; slot++) {
        template_caps *caps = &format->templates[slot].caps;
        if (format->templates[slot].tree && (caps->hides_tools || caps->loses_calls_beside_text))
            tools_add_markers(&writer, &format->source);
        if (!syntax->calls)
            caps->hides_tools = caps->loses_calls_beside_text = caps->takes_one_call =
                caps->refuses_text_and_reasoning = false;
        caps->reasoning_in_parts &= syntax->reasoning != NULL;
    }
    return !format->source.failed || error_memory(error);
}

/* Hands over what has been made, if that went well and it has a template. */
static bool finish(chat_format *made, bool ok, const ingle_model_options *options,
                   chat_format **format, ingle_error *error) {
    ok = ok && choose_syntax(made, options, error);
    if (ok && (is_found(made, CHAT_DEFAULT) || is_found(made, CHAT_TOOL_USE)))
        *format = made;
    else
        chat_format_free(made);
    return ok;
}

bool chat_format_load(const char *folder, const ingle_model_options *options, chat_format **format,
                      ingle_error *error) {
    const char *template_path = options->chat_template;
    *format = NULL;
    chat_format *made = mem_array(1, sizeof *made);
    if (!made)
        return error_memory(error);
    json_object *config = NULL;
    bool ok =
        !folder || (json_read_object(folder, "tokenizer_config.json", false, &config, error) &&
                    load_tokens(made, folder, config, error));
    ok = ok && (template_path ? add_chosen(made, template_path, error)
                              : find_templates(made, folder, config, error));
    json_object_put(config);
    return finish(made, ok, options, format, error);
}

bool chat_format_load_gguf(const gguf_file *file, const json_object *modelfile, bool may_supply,
                           const ingle_model_options *options, chat_format **format,
                           ingle_error *error) {
    *format = NULL;
    chat_format *made = mem_array(1, sizeof *made);
    if (!made)
        return error_memory(error);
    gguf_string *tokens;
    size_t count;
    bool ok = gguf_read_strings(file, "tokenizer.ggml.tokens", &tokens, &count, error) &&
              load_gguf_tokens(made, file, tokens, count, error) &&
              (options->chat_template ? add_chosen(made, options->chat_template, error)
                                      : find_gguf_templates(made, file, modelfile, error)) &&
              (!may_supply || is_found(made, CHAT_DEFAULT) ||
               supply_template(made, file, tokens, count, modelfile, error));
    free(tokens);
    return finish(made, ok, options, format, error);
}

/* It is kept as text, since threads cannot share json-c's objects. */
bool chat_format_set_preamble(chat_format *format, const json_object *modelfile,
                              ingle_error *error) {
    const char *text = json_get_string(modelfile, "system");
    const json_object *messages = json_get(modelfile, "messages");
    bool has_system = text && *text;
    if (!has_system && !json_length(messages))
        return true;
    json_object *all = json_object_new_array(),
                *system = has_system ? json_object_new_object() : NULL;
    bool ok = !has_system || (message_append(all, system, error) &&
                              message_set_string(system, "role", "system", error) &&
                              message_set_string(system, "content", text, error));
    for (size_t i = 0; ok && i < json_length(messages); i++)
        ok = message_append(all, json_object_get(json_object_array_get_idx(messages, i)), error);
    if (ok)
        message_add_value(&format->preamble, all);
    json_object_put(all);
    return ok && (!format->preamble.failed || error_memory(error));
}

void chat_format_free(chat_format *format) {
    if (!format)
        return;
    for (int slot = 0; slot < CHAT_TEMPLATE_COUNT; slot++)
        template_free(format->templates[slot].tree);
    buffer_free(&format->source);
    buffer_free(&format->tokens);
    buffer_free(&format->preamble);
    free(format);
}

const char *chat_format_source(const chat_format *format, size_t *size) {
    *size = format->source.size;
    return buffer_string(&format->source);
}

chat_syntax chat_format_syntax(const chat_format *format) {
    return format->syntax;
}

bool chat_format_can_think(const chat_format *format) {
    return format->can_think;
}
