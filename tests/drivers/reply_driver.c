/* Answers each line of standard input, a JSON object, with a line of JSON:
 *
 *   {"load": folder, "template", "tool_parser", "reasoning_parser"}  the parsers in force
 *   {"messages", "tools", "thinking", "reply", "stop", "max_calls", "cut_off", "is_json",
 *    "is_forced"}
 *
 * The second reads "reply" as the model's answer to that conversation: whole, then cut in two at
 * every byte, then a byte at a time. It gives the "parts", each a kind and its pieces joined, the
 * last "state", the number of "pieces" of arguments and of "text_pieces" in the last run, and the
 * cuts that "differ". */
#include "api/model.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "chat/reply.h"

#include <stdio.h>
#include <string.h>

static ingle_model *model;
static int32_t byte_tokens[256];

typedef struct tally {
    int arguments, text;
} tally;

typedef struct hearing {
    json_object *parts;
    buffer text; /* of the last part */
    const char *kind;
    tally pieces;
} hearing;

static void end_part(hearing *heard) {
    if (!heard->kind)
        return;
    json_object *part = json_object_new_array();
    json_append(part, json_object_new_string(heard->kind));
    json_append(part,
                json_object_new_string_len(buffer_string(&heard->text), (int)heard->text.size));
    json_append(heard->parts, part);
    buffer_free(&heard->text);
}

static void hear(void *user, const ingle_event *event) {
    static const char *const kinds[] = {
        [INGLE_EVENT_TEXT] = "text",       [INGLE_EVENT_REASONING] = "reasoning",
        [INGLE_EVENT_CALL] = "call",       [INGLE_EVENT_CALL_ARGUMENTS] = "arguments",
        [INGLE_EVENT_CALL_END] = "broken",
    };
    hearing *heard = user;
    const char *kind = event->call_is_whole ? "whole" : kinds[event->kind];
    if (utf8_valid_size(event->text, event->text_size) < event->text_size)
        kind = "invalid";
    if (kind != heard->kind)
        end_part(heard);
    heard->kind = kind;
    heard->pieces.arguments += event->kind == INGLE_EVENT_CALL_ARGUMENTS;
    heard->pieces.text += event->kind == INGLE_EVENT_TEXT;
    buffer_add(&heard->text, event->text, event->text_size);
}

/* The bytes of a character that a cut has divided go in as a token each. */
static void feed(chat_reply *reply, const char *text, size_t size) {
    token_list tokens = {0};
    for (; size && !utf8_valid_size(text, size); size--)
        chat_reply_add(reply, byte_tokens[(uint8_t)*text++]);
    size_t valid = utf8_valid_size(text, size);
    tokenizer_encode(model->rules.vocabulary, text, valid, NULL, false, &tokens, NULL);
    for (size_t i = 0; i < tokens.count; i++)
        chat_reply_add(reply, tokens.ids[i]);
    for (; valid < size; valid++)
        chat_reply_add(reply, byte_tokens[(uint8_t)text[valid]]);
    free(tokens.ids);
}

/* A cut past the end stands for a cut at every byte. */
static json_object *run(json_object *request, const ingle_prompt *prompt, size_t cut,
                        tally *pieces) {
    static const char *const states[] = {"open", "stopped", "called", "no memory"};
    const char *text = json_get_string(request, "reply"), *stop = json_get_string(request, "stop");
    size_t size = (size_t)json_object_get_string_len(json_get(request, "reply"));
    json_object *result = json_object_new_object();
    hearing heard = {json_object_new_array()};
    chat_reply_options options = {model->rules.vocabulary,
                                  true,
                                  prompt->in_reasoning,
                                  prompt->continues,
                                  &stop,
                                  stop != NULL,
                                  model->rules.syntax,
                                  json_get(request, "parsed_tools"),
                                  json_object_get_int(json_get(request, "max_calls")),
                                  .emit = hear,
                                  .user = &heard,
                                  .is_json = json_object_get_boolean(json_get(request, "is_json")),
                                  .is_forced =
                                      json_object_get_boolean(json_get(request, "is_forced"))};
    chat_reply *reply = chat_reply_new(&options, NULL);
    for (size_t at = 0; cut > size && at < size; at++)
        feed(reply, text + at, 1);
    if (cut <= size) {
        feed(reply, text, cut);
        feed(reply, text + cut, size - cut);
    }
    bool has_ended = !json_object_get_boolean(json_get(request, "cut_off"));
    json_put_string(result, "state", states[chat_reply_finish(reply, has_ended)]);
    chat_reply_free(reply);
    end_part(&heard);
    json_put(result, "parts", heard.parts);
    *pieces = heard.pieces;
    return result;
}

static json_object *read_reply(json_object *request, ingle_error *error) {
    ingle_conversation conversation = {
        .messages_json = json_get_string(request, "messages"),
        .tools_json = json_get_string(request, "tools"),
        .thinking = (ingle_thinking)json_object_get_int(json_get(request, "thinking")),
    };
    ingle_prompt *prompt = ingle_apply_template(model, &conversation, error);
    if (!prompt)
        return NULL;
    if (prompt->tools_json)
        json_put(request, "parsed_tools", json_tokener_parse(prompt->tools_json));
    tally pieces;
    json_object *answer = run(request, prompt, 0, &pieces), *differ = json_object_new_array();
    size_t size = (size_t)json_object_get_string_len(json_get(request, "reply"));
    for (size_t cut = 1; cut <= size + 1; cut++) {
        json_object *other = run(request, prompt, cut, &pieces);
        if (!json_object_equal(answer, other))
            json_append(differ, json_object_new_int64((int64_t)cut));
        json_object_put(other);
    }
    json_put(answer, "differ", differ);
    json_put_integer(answer, "pieces", pieces.arguments);
    json_put_integer(answer, "text_pieces", pieces.text);
    ingle_prompt_free(prompt);
    return answer;
}

static json_object *load(json_object *request, ingle_error *error) {
    ingle_model_options options = {.text_only = true,
                                   .chat_template = json_get_string(request, "template"),
                                   .tool_parser = json_get_string(request, "tool_parser"),
                                   .reasoning_parser =
                                       json_get_string(request, "reasoning_parser")};
    ingle_model_free(model);
    if (!(model = ingle_model_load(json_get_string(request, "load"), &options, error)))
        return NULL;
    for (int32_t token = 0; token < model->info.vocab_size; token++) {
        size_t size;
        const char *bytes = ingle_token_bytes(model, token, &size);
        if (size == 1)
            byte_tokens[(uint8_t)*bytes] = token;
    }
    json_object *answer = json_object_new_object();
    json_put_string(answer, "tool_parser", model->info.tool_parser);
    json_put_string(answer, "reasoning_parser", model->info.reasoning_parser);
    return answer;
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        ingle_error error = {.message = "no model is loaded"};
        json_object *request, *answer = NULL;
        if (json_parse(line, (size_t)size, JSON_STRICT, &request, &error))
            answer = json_get(request, "load") ? load(request, &error)
                     : model                   ? read_reply(request, &error)
                                               : NULL;
        if (!answer)
            json_put_string(answer = json_object_new_object(), "error", error.message);
        puts(json_object_to_json_string_ext(answer, JSON_C_TO_STRING_PLAIN));
        json_object_put(request);
        json_object_put(answer);
    }
    free(line);
    ingle_model_free(model);
    return 0;
}
