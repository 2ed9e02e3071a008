/* Reads one JSON request a line, and answers each with one line.
 *
 * {"source", "variables"} renders a bare template. {"folder", "template"?, "messages", "tools"?,
 * "variables"?, "thinking"?, "no_generation_prompt"?} renders a conversation, whose three JSON
 * fields are given as text. The answer is {"text", "origins", "in_reasoning", "can_think"}, with a
 * digit in "origins" for each byte of text; or {"error", "status"}; or {} for no template. */
#include "chat/prompt.h"
#include "template/template.h"

#include <stdio.h>
#include <stdlib.h>

static bool render_source(json_object *request, chat_prompt *prompt, ingle_error *error) {
    json_object *source = json_get(request, "source");
    template_tree *tree = template_parse(json_object_get_string(source),
                                         (size_t)json_object_get_string_len(source), error);
    bool ok = tree && template_render(tree, json_get(request, "variables"), &prompt->text,
                                      &prompt->origins, error);
    template_free(tree);
    return ok;
}

static bool render_chat(json_object *request, json_object *answer, chat_prompt *prompt,
                        ingle_error *error) {
    chat_format *format;
    if (!chat_format_load(json_get_string(request, "folder"), json_get_string(request, "template"),
                          &format, error) ||
        !format)
        return false;
    json_object *thinking = json_get(request, "thinking");
    ingle_conversation conversation = {
        .messages_json = json_get_string(request, "messages"),
        .tools_json = json_get_string(request, "tools"),
        .variables_json = json_get_string(request, "variables"),
        .no_generation_prompt = json_object_get_boolean(json_get(request, "no_generation_prompt")),
    };
    if (thinking)
        conversation.thinking =
            json_object_get_boolean(thinking) ? INGLE_THINKING_ON : INGLE_THINKING_OFF;
    bool ok = chat_render(format, &conversation, prompt, error);
    json_object_object_add(answer, "can_think",
                           json_object_new_boolean(chat_format_can_think(format)));
    chat_format_free(format);
    return ok;
}

static void add_text(json_object *answer, const char *key, const buffer *text) {
    json_object_object_add(answer, key,
                           json_object_new_string_len(buffer_string(text), (int)text->size));
}

static void respond(const char *line, size_t size) {
    json_object *request, *answer = json_object_new_object();
    chat_prompt prompt = {0};
    ingle_error error = {0};
    if (json_parse(line, size, JSON_PYTHON, &request, &error) &&
        (json_get(request, "source") ? render_source(request, &prompt, &error)
                                     : render_chat(request, answer, &prompt, &error))) {
        for (size_t at = 0; at < prompt.origins.size; at++)
            prompt.origins.data[at] += '0';
        add_text(answer, "text", &prompt.text);
        add_text(answer, "origins", &prompt.origins);
        json_object_object_add(answer, "in_reasoning",
                               json_object_new_boolean(prompt.in_reasoning));
    } else if (error.status) {
        json_object_object_add(answer, "error", json_object_new_string(error.message));
        json_object_object_add(answer, "status",
                               json_object_new_string(ingle_status_text(error.status)));
    }
    puts(json_object_to_json_string_ext(answer, JSON_C_TO_STRING_PLAIN));
    fflush(stdout);
    chat_prompt_free(&prompt);
    json_object_put(request);
    json_object_put(answer);
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;)
        respond(line, (size_t)size);
    free(line);
    return 0;
}
