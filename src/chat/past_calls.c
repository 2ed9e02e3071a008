/* The calls in a message, from any form that clients send to the one that a template takes. */
#include "chat/format.h"

#include <string.h>

/* Sets `key` to a new object, whose one member shares `value`. */
static bool wrap(json_object *object, const char *key, const char *name, json_object *value,
                 ingle_error *error) {
    json_object *wrapper = json_object_new_object();
    bool ok = message_set(wrapper, name, json_object_get(value), error);
    return message_set(object, key, wrapper, error) && ok;
}

/* Sets *parsed to what the arguments spell, if anything, once they are no longer encoded twice. */
static bool parse_arguments(json_object *function, json_object **parsed, ingle_error *error) {
    for (;;) {
        json_object *text = json_get(function, "arguments");
        ingle_error cause;
        if (!json_parse(json_object_get_string(text), (size_t)json_object_get_string_len(text),
                        JSON_STRICT, parsed, &cause)) {
            *parsed = NULL;
            return cause.status != INGLE_ERROR_MEMORY || error_memory(error);
        }
        if (*parsed && !message_is_string(*parsed))
            return true;
        bool ok = message_set(function, "arguments", *parsed ? *parsed : json_object_new_string(""),
                              error);
        *parsed = NULL;
        if (!ok)
            return false;
    }
}

/* Agents send a malformed or unfinished call back with an error as its result. To refuse it would
 * end that conversation for good. */
static bool prepare_arguments(json_object *function, chat_arguments form, ingle_error *error) {
    json_object *arguments = json_get(function, "arguments"), *parsed;
    if (json_object_is_type(arguments, json_type_object) && form != CHAT_ARGUMENTS_STRING)
        return true;
    buffer encoded = {0};
    if (!message_is_string(arguments))
        message_add_value(&encoded, arguments);
    if ((!message_is_string(arguments) &&
         !message_set_buffer(function, "arguments", &encoded, error)) ||
        !parse_arguments(function, &parsed, error))
        return false;
    if (form == CHAT_ARGUMENTS_OBJECT && json_object_is_type(parsed, json_type_object))
        return message_set(function, "arguments", parsed, error);
    json_object_put(parsed);
    const char *text = json_get_string(function, "arguments");
    if (!text[strspn(text, " \t\r\n")])
        return form == CHAT_ARGUMENTS_STRING
                   ? message_set_string(function, "arguments", "{}", error)
                   : message_set(function, "arguments", json_object_new_object(), error);
    return form != CHAT_ARGUMENTS_OBJECT ||
           wrap(function, "arguments", "invalid_json", json_get(function, "arguments"), error);
}

/* A custom tool takes one text. Templates also read a call that has no `function` around it. */
static bool make_function(json_object *call, ingle_error *error) {
    json_object *custom = json_get(call, "custom"), *input = json_get(custom, "input");
    json_object *name = json_get(custom ? custom : call, "name");
    if (json_get(call, "function") || !name)
        return true;
    json_object *arguments = json_get(call, "arguments");
    if (!wrap(call, "function", "name", name, error) ||
        !message_set_string(call, "type", "function", error))
        return false;
    json_object *function = json_get(call, "function");
    return input ? wrap(function, "arguments", "input", input, error)
                 : !arguments ||
                       message_set(function, "arguments", json_object_get(arguments), error);
}

static bool prepare_call(json_object *call, const template_caps *caps, ingle_error *error) {
    if (!make_function(call, error))
        return false;
    json_object *function = json_get(call, "function");
    if (!json_get_string(function, "name"))
        return MESSAGE_REFUSE(error, ".function.name must be a string");
    return (json_get(call, "type") || message_set_string(call, "type", "function", error)) &&
           message_check_string(call, "id", error) &&
           prepare_arguments(function, caps->arguments, error);
}

/* The older form has one call, with no id. */
static bool renew_call(json_object *message, ingle_error *error) {
    json_object *function = json_get(message, "function_call");
    if (!function || json_length(json_get(message, "tool_calls")))
        return true;
    if (!json_get_string(function, "name"))
        return MESSAGE_REFUSE(error, ".function_call.name must be a string");
    if (!message_set(message, "tool_calls", json_object_new_array(), error))
        return false;
    json_object *call = json_object_new_object();
    return message_append(json_get(message, "tool_calls"), call, error) &&
           message_set(call, "function", json_object_get(function), error);
}

bool chat_calls_prepare(json_object *message, const template_caps *caps, ingle_error *error) {
    if (!renew_call(message, error))
        return false;
    json_object_object_del(message, "function_call");
    json_object *calls = json_get(message, "tool_calls");
    if (calls && !json_object_is_type(calls, json_type_array))
        return MESSAGE_REFUSE(error, ".tool_calls must be an array");
    if (!json_length(calls)) { /* many templates ask only whether the key is there */
        json_object_object_del(message, "tool_calls");
        return true;
    }
    for (size_t i = 0; i < json_length(calls); i++)
        if (!prepare_call(json_object_array_get_idx(calls, i), caps, error))
            return message_locate(error, ".tool_calls", i);
    return true;
}
