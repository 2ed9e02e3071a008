/* Answers each line of standard input, a JSON object, with a line of JSON:
 *
 *   {"source", "variables"}       a bare template's "text", and a digit of "origins" for each byte
 *   {"load": folder, "template"}  whether the model "has_template" and "can_think"; its "ends"
 *   {"messages", "tools", ...}    the prompt's "text", "tokens" and "in_reasoning"
 *   ... "images": [path, ...]     with those; its "spans" are [first, count, feature row, width]
 *   ... "starved": true           first fails each allocation in turn; "failures" counts them
 *   {"raw": text}                 the "tokens" of a raw prompt
 *
 * A conversation's JSON fields are given as text. A failure gives {"error": message}. */
#include "base/file.h"
#include "base/memory.h"
#include "image/image.h"
#include "template/template.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool flag(const json_object *request, const char *key) {
    return json_object_get_boolean(json_get(request, key));
}

static bool put_text(json_object *answer, const char *key, const char *text, size_t size) {
    return json_put(answer, key, json_object_new_string_len(size ? text : "", (int)size));
}

static bool put_tokens(json_object *answer, const int32_t *tokens, size_t count) {
    json_object *list = json_object_new_array();
    for (size_t i = 0; i < count; i++)
        json_append(list, json_object_new_int(tokens[i]));
    return json_put(answer, "tokens", list);
}

static bool render_source(json_object *request, json_object *answer, ingle_error *error) {
    json_object *source = json_get(request, "source");
    buffer text = {0}, origins = {0};
    template_tree *tree = template_parse(json_object_get_string(source),
                                         (size_t)json_object_get_string_len(source), error);
    bool ok = tree && template_render(tree, json_get(request, "variables"), &text, &origins, error);
    for (size_t at = 0; at < origins.size; at++)
        origins.data[at] += '0';
    ok = ok && put_text(answer, "text", text.data, text.size) &&
         put_text(answer, "origins", origins.data, origins.size);
    template_free(tree);
    buffer_free(&text);
    buffer_free(&origins);
    return ok;
}

static bool put_ends(const ingle_model *model, json_object *answer) {
    json_object *ends = json_object_new_array();
    size_t size = 1;
    for (int32_t token = 0; size; token++) {
        const char *text = ingle_token_bytes(model, token, &size);
        if (ingle_token_ends(model, token))
            json_append(ends, json_object_new_string_len(text, (int)size));
    }
    return json_put(answer, "ends", ends);
}

static bool load(ingle_model **model, json_object *request, json_object *answer,
                 ingle_error *error) {
    ingle_model_options options = {.text_only = true,
                                   .chat_template = json_get_string(request, "template"),
                                   .tool_parser = json_get_string(request, "tool_parser"),
                                   .reasoning_parser =
                                       json_get_string(request, "reasoning_parser")};
    ingle_model_free(*model);
    *model = ingle_model_load(json_get_string(request, "load"), &options, error);
    const ingle_model_info *info = *model ? ingle_model_describe(*model) : NULL;
    return info && put_ends(*model, answer) &&
           json_put(answer, "has_template", json_object_new_boolean(info->has_chat_template)) &&
           json_put(answer, "can_think", json_object_new_boolean(info->can_think));
}

static bool put_spans(json_object *answer, const ingle_prompt *prompt) {
    json_object *list = json_object_new_array();
    for (size_t i = 0; i < prompt->images->count; i++) {
        media_span span = prompt->images->spans[i];
        int32_t fields[] = {span.first, span.count, span.feature_row, span.item->width};
        json_object *row = json_object_new_array();
        for (size_t k = 0; k < 4; k++)
            json_append(row, json_object_new_int(fields[k]));
        json_append(list, row);
    }
    return json_put(answer, "spans", list) &&
           json_put_integer(answer, "stable_count", (int64_t)prompt->stable_count);
}

static long starve(const ingle_model *model, const ingle_conversation *conversation) {
    for (long allowed = 0;; allowed++) {
        ingle_error error = {0};
        mem_fail_after(allowed);
        ingle_prompt *prompt = ingle_apply_template(model, conversation, &error);
        bool has_failed = mem_fail_after(-1);
        assert(prompt || error.status == INGLE_ERROR_MEMORY);
        ingle_prompt_free(prompt);
        if (!has_failed)
            return allowed;
    }
}

static bool render_chat(const ingle_model *model, json_object *request, json_object *answer,
                        ingle_error *error) {
    ingle_conversation conversation = {
        .messages_json = json_get_string(request, "messages"),
        .tools_json = json_get_string(request, "tools"),
        .variables_json = json_get_string(request, "variables"),
        .no_generation_prompt = flag(request, "no_generation_prompt"),
        .continue_final_message = flag(request, "continue_final_message"),
        .reasoning_effort = json_get_string(request, "effort"),
    };
    if (json_get(request, "thinking"))
        conversation.thinking = flag(request, "thinking") ? INGLE_THINKING_ON : INGLE_THINKING_OFF;
    file_map files[4] = {0};
    ingle_image images[4];
    json_object *paths = json_get(request, "images");
    conversation.images = images;
    for (size_t i = 0; i < json_length(paths) && i < 4; i++) {
        file_map_open(json_object_get_string(json_object_array_get_idx(paths, i)), &files[i], NULL);
        images[conversation.image_count++] = (ingle_image){files[i].data, files[i].size};
    }
    if (flag(request, "starved"))
        json_put_integer(answer, "failures", starve(model, &conversation));
    ingle_prompt *prompt = ingle_apply_template(model, &conversation, error);
    for (size_t i = 0; i < conversation.image_count; i++)
        file_map_close(&files[i]);
    bool ok = prompt && put_text(answer, "text", prompt->text, prompt->text_size) &&
              put_tokens(answer, prompt->tokens, prompt->count) &&
              (!prompt->images || put_spans(answer, prompt)) &&
              json_put(answer, "in_reasoning", json_object_new_boolean(prompt->in_reasoning));
    ingle_prompt_free(prompt);
    return ok;
}

static bool tokenize(const ingle_model *model, const char *text, json_object *answer,
                     ingle_error *error) {
    size_t count;
    int32_t *tokens = ingle_tokenize(model, text, strlen(text), INGLE_ADD_SPECIAL, &count, error);
    bool ok = tokens && put_tokens(answer, tokens, count);
    free(tokens);
    return ok;
}

static bool respond(ingle_model **model, json_object *request, json_object *answer,
                    ingle_error *error) {
    if (json_get(request, "source"))
        return render_source(request, answer, error);
    if (json_get(request, "load"))
        return load(model, request, answer, error);
    const char *raw = json_get_string(request, "raw");
    return *model && (raw ? tokenize(*model, raw, answer, error)
                          : render_chat(*model, request, answer, error));
}

int main(void) {
    ingle_model *model = NULL;
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        ingle_error error = {.message = "no model is loaded"};
        json_object *request, *answer = json_object_new_object();
        if (!json_parse(line, (size_t)size, JSON_PYTHON, &request, &error) ||
            !respond(&model, request, answer, &error))
            json_put_string(answer, "error", error.message);
        puts(json_object_to_json_string_ext(answer, JSON_C_TO_STRING_PLAIN));
        json_object_put(request);
        json_object_put(answer);
    }
    free(line);
    ingle_model_free(model);
    return 0;
}
