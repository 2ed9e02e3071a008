/* Messages in OpenAI's format: checked, and then put in the form that a template takes. */
#include "base/hash.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "chat/format.h"

#include <string.h>

/* An error about a field starts with the field's path below the message, such as ".role". */
#define REFUSE(error, ...) error_set(error, INGLE_ERROR_ARGUMENT, __VA_ARGS__)

enum { SHORT_ID_LENGTH = 9 };

static bool is_string(const json_object *json) {
    return json_object_is_type(json, json_type_string);
}

/* Puts "path[index]" before an error about a field. */
static bool locate(ingle_error *error, const char *path, size_t index) {
    if (error && error->status == INGLE_ERROR_ARGUMENT)
        return REFUSE(error, "%s[%zu]%s", path, index, error->message);
    return false;
}

/* ---- One message ----------------------------------------------------------------------------- */

static void drop_nulls(json_object *object) {
    for (struct lh_entry *entry = json_object_get_object(object)->head, *next; entry;
         entry = next) {
        next = entry->next;
        if (!lh_entry_v(entry))
            json_object_object_del(object, lh_entry_k(entry));
    }
}

/* Gives every kind of text part the one form that templates know. */
static bool prepare_part(json_object *part, ingle_error *error) {
    static const char *const text_types[] = {"text", "input_text", "output_text", "refusal"};
    const char *type = json_get_string(part, "type");
    if (!type)
        return REFUSE(error, " must be an object with a \"type\"");
    for (size_t i = 0; i < COUNT_OF(text_types); i++) {
        if (strcmp(type, text_types[i]) != 0)
            continue;
        const char *field = strcmp(type, "refusal") == 0 ? type : "text";
        if (!is_string(json_get(part, field)))
            return REFUSE(error, ".%s must be a string", field);
        return message_set(part, "text", json_object_get(json_get(part, field)), error) &&
               message_set_string(part, "type", "text", error);
    }
    return REFUSE(error, " has the type \"%.64s\", but only text is supported", type);
}

static bool prepare_content(json_object *message, ingle_error *error) {
    json_object *content = json_get(message, "content");
    if (content && !is_string(content) && !json_object_is_type(content, json_type_array))
        return REFUSE(error, ".content must be a string, an array of parts or null");
    for (size_t i = 0; i < json_length(content); i++)
        if (!prepare_part(json_object_array_get_idx(content, i), error))
            return locate(error, ".content", i);
    return true;
}

/* Templates read the reasoning under several names; transformers fills these two. */
static bool prepare_reasoning(json_object *message, ingle_error *error) {
    static const char *const names[] = {"reasoning_content", "thinking", "reasoning"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        json_object *reasoning = json_get(message, names[i]);
        if (reasoning && !is_string(reasoning))
            return REFUSE(error, ".%s must be a string", names[i]);
        if (reasoning)
            return message_set(message, names[0], json_object_get(reasoning), error) &&
                   (json_get(message, names[1]) ||
                    message_set(message, names[1], json_object_get(reasoning), error));
    }
    return true;
}

/* A call and its result get the same short id, since it depends on the long one alone. */
static bool prepare_id(json_object *object, const char *key, const chat_habits *habits,
                       ingle_error *error) {
    static const char digits[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    const char *id = json_get_string(object, key);
    if (!id && json_get(object, key))
        return REFUSE(error, ".%s must be a string", key);
    if (!habits->needs_short_ids || (id && strlen(id) == SHORT_ID_LENGTH))
        return true;
    uint64_t hash = 0;
    for (; id && *id; id++)
        hash = hash_add(hash, (uint8_t)*id);
    char short_id[SHORT_ID_LENGTH + 1] = {0};
    for (int i = 0; i < SHORT_ID_LENGTH; i++, hash /= sizeof digits - 1)
        short_id[i] = digits[hash % (sizeof digits - 1)];
    return message_set_string(object, key, short_id, error);
}

/* Agents send a malformed or unfinished call back with an error as its result. To refuse it would
 * end that conversation for good. */
static bool wrap_broken_arguments(json_object *function, ingle_error *error) {
    json_object *text = json_object_get(json_get(function, "arguments"));
    json_object *wrapper = json_object_new_object();
    bool ok = message_set(wrapper, "invalid_json", text, error);
    return message_set(function, "arguments", wrapper, error) && ok;
}

static bool prepare_arguments(json_object *function, chat_arguments form, ingle_error *error) {
    json_object *arguments = json_get(function, "arguments");
    if (!arguments || message_is_text(arguments, ""))
        return form == CHAT_ARGUMENTS_STRING
                   ? message_set_string(function, "arguments", "{}", error)
                   : message_set(function, "arguments", json_object_new_object(), error);
    bool is_object = json_object_is_type(arguments, json_type_object);
    if (!is_object && !is_string(arguments))
        return REFUSE(error, ".function.arguments must be a string or an object");
    if (is_object && form == CHAT_ARGUMENTS_STRING) {
        buffer text = {0};
        message_add_value(&text, arguments);
        return message_set_buffer(function, "arguments", &text, error);
    }
    if (is_object || form != CHAT_ARGUMENTS_OBJECT)
        return true;
    json_object *parsed;
    ingle_error cause = {.message = "it holds another kind of value"};
    const char *text = json_object_get_string(arguments);
    if (json_parse(text, (size_t)json_object_get_string_len(arguments), JSON_STRICT, &parsed,
                   &cause) &&
        json_object_is_type(parsed, json_type_object))
        return message_set(function, "arguments", parsed, error);
    json_object_put(parsed);
    if (*text == '{')
        return wrap_broken_arguments(function, error);
    return REFUSE(error, ".function.arguments must hold a JSON object for this model: %s",
                  cause.message);
}

static bool prepare_call(json_object *call, const chat_habits *habits, ingle_error *error) {
    json_object *function = json_get(call, "function");
    if (!json_get_string(function, "name"))
        return REFUSE(error, ".function.name must be a string");
    return (json_get(call, "type") || message_set_string(call, "type", "function", error)) &&
           prepare_id(call, "id", habits, error) &&
           prepare_arguments(function, habits->arguments, error);
}

static bool prepare_calls(json_object *message, const chat_habits *habits, ingle_error *error) {
    json_object *calls = json_get(message, "tool_calls");
    if (calls && !json_object_is_type(calls, json_type_array))
        return REFUSE(error, ".tool_calls must be an array");
    if (!json_length(calls)) { /* many templates ask only whether the key is there */
        json_object_object_del(message, "tool_calls");
        return true;
    }
    for (size_t i = 0; i < json_length(calls); i++)
        if (!prepare_call(json_object_array_get_idx(calls, i), habits, error))
            return locate(error, ".tool_calls", i);
    return true;
}

static bool prepare_message(json_object *message, const chat_habits *habits, ingle_error *error) {
    if (!json_object_is_type(message, json_type_object))
        return REFUSE(error, " must be an object");
    if (!json_get_string(message, "role") || message_has_role(message, ""))
        return REFUSE(error, ".role must be a string such as \"user\"");
    if (json_get(message, "name") && !json_get_string(message, "name"))
        return REFUSE(error, ".name must be a string");
    drop_nulls(message);
    if (message_has_role(message, "developer") && !habits->knows_developer &&
        !message_set_string(message, "role", "system", error))
        return false;
    return prepare_content(message, error) && prepare_reasoning(message, error) &&
           prepare_calls(message, habits, error) &&
           (!message_has_role(message, "tool") ||
            prepare_id(message, "tool_call_id", habits, error));
}

/* ---- The whole list -------------------------------------------------------------------------- */

/* Kimi knows a call as "functions.NAME:NUMBER". `renamed` maps the ids that clients gave. */
static bool name_call(json_object *call, size_t number, json_object *renamed, ingle_error *error) {
    const char *id = json_get_string(call, "id");
    buffer name = {0};
    buffer_add_format(&name, "functions.%s:", json_get_string(json_get(call, "function"), "name"));
    if (id && !name.failed && string_starts_with(id, name.data)) {
        buffer_free(&name);
        return true;
    }
    buffer_add_format(&name, "%zu", number);
    id = id ? id : "";
    return message_set_buffer(renamed, id, &name, error) &&
           message_set(call, "id", json_object_get(json_get(renamed, id)), error);
}

static bool name_calls(json_object *messages, ingle_error *error) {
    json_object *renamed = json_object_new_object();
    bool ok = true;
    for (size_t i = 0, number = 0; ok && i < json_length(messages); i++) {
        json_object *message = json_object_array_get_idx(messages, i);
        json_object *calls = json_get(message, "tool_calls");
        const char *answered = json_get_string(message, "tool_call_id");
        if (answered && json_get(renamed, answered))
            ok = message_set(message, "tool_call_id", json_object_get(json_get(renamed, answered)),
                             error);
        for (size_t at = 0; ok && at < json_length(calls); at++)
            ok = name_call(json_object_array_get_idx(calls, at), number++, renamed, error);
    }
    json_object_put(renamed);
    return ok;
}

void chat_message_mark(json_object *message) {
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool"};
    static const char *const answers[] = {"content", "reasoning_content", "thinking", "reasoning"};
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (message_has_role(message,
                             roles[i])) /* some templates build a control token from the role */
            template_mark(json_get(message, "role"), TEXT_TRUSTED);
    for (size_t i = 0; i < COUNT_OF(answers) && message_has_role(message, "assistant"); i++)
        template_mark(json_get(message, answers[i]), TEXT_ASSISTANT);
}

static bool leave_open(json_object *message, ingle_error *error) {
    if (!message_has_role(message, "assistant") || json_get(message, "tool_calls"))
        return REFUSE(error, "to be continued, the last message must be the assistant's, with no "
                             "tool calls");
    return message_flatten(message, CHAT_CUT_MARK " ", error);
}

static bool copy_field(json_object *message, const char *key, const char *text,
                       ingle_error *error) {
    if (text && utf8_valid_size(text, strlen(text)) < strlen(text))
        return REFUSE(error, ".%s is not valid UTF-8 at byte %zu", key,
                      utf8_valid_size(text, strlen(text)));
    return !text || message_set_string(message, key, text, error);
}

static bool read_messages(const ingle_conversation *conversation, json_object **messages,
                          ingle_error *error) {
    const char *text = conversation->messages_json;
    if (text)
        return json_parse(text, strlen(text), JSON_STRICT, messages, error) ||
               error_prefix(error, "messages");
    *messages = json_object_new_array();
    if (!*messages)
        return error_memory(error);
    for (size_t i = 0; conversation->messages && i < conversation->message_count; i++) {
        json_object *message = json_object_new_object();
        if (!message_append(*messages, message, error) ||
            !copy_field(message, "role", conversation->messages[i].role, error) ||
            !copy_field(message, "content", conversation->messages[i].content, error))
            return locate(error, "messages", i);
    }
    return true;
}

static bool add_part(json_object *parts, const char *type, json_object *text, ingle_error *error) {
    json_object *part = json_object_new_object();
    return message_append(parts, part, error) && message_set_string(part, "type", type, error) &&
           message_set(part, type, json_object_get(text), error);
}

static bool move_reasoning_to_parts(json_object *message, ingle_error *error) {
    json_object *reasoning = json_get(message, "reasoning_content");
    if (!message_has_role(message, "assistant") || !json_object_get_string_len(reasoning))
        return true;
    json_object *content = json_get(message, "content"), *parts = json_object_new_array();
    bool ok = add_part(parts, "thinking", reasoning, error) &&
              (!json_object_get_string_len(content) || add_part(parts, "text", content, error));
    for (size_t i = 0; ok && i < json_length(content); i++)
        ok = message_append(parts, json_object_get(json_object_array_get_idx(content, i)), error);
    return message_set(message, "content", parts, error) && ok;
}

bool chat_messages_prepare(const ingle_conversation *conversation, const json_object *tools,
                           const chat_habits *habits, const tool_writer *writer,
                           json_object *variables, ingle_error *error) {
    json_object *messages = NULL, *turns = json_object_new_array();
    bool ok = message_set(variables, "messages", turns, error) &&
              read_messages(conversation, &messages, error) &&
              (json_length(messages) || REFUSE(error, "messages must be an array of at least one"));
    for (size_t i = 0; ok && i < json_length(messages); i++)
        ok = prepare_message(json_object_array_get_idx(messages, i), habits, error) ||
             locate(error, "messages", i);
    ok = ok && (!habits->names_by_id || name_calls(messages, error)) &&
         chat_turns_arrange(messages, tools, habits, writer, turns, error) &&
         (!conversation->continue_final_message ||
          leave_open(json_object_array_get_idx(turns, json_length(turns) - 1), error));
    for (size_t i = 0; ok && i < json_length(turns); i++) {
        json_object *turn = json_object_array_get_idx(turns, i);
        ok = !habits->reasoning_in_parts || move_reasoning_to_parts(turn, error);
        chat_message_mark(turn);
    }
    json_object_put(messages);
    return ok;
}
