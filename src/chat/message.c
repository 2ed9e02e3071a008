#include "chat/message.h"

#include <string.h>

bool message_is_text(json_object *json, const char *text) {
    return json_object_is_type(json, json_type_string) &&
           (size_t)json_object_get_string_len(json) == strlen(text) &&
           strcmp(json_object_get_string(json), text) == 0;
}

bool message_has_role(const json_object *message, const char *role) {
    return message_is_text(json_get(message, "role"), role);
}

bool message_is_system(const json_object *message) {
    return message_has_role(message, "system") || message_has_role(message, "developer");
}

void message_add_value(buffer *text, json_object *value) {
    if (json_object_is_type(value, json_type_string)) {
        buffer_add(text, json_object_get_string(value), (size_t)json_object_get_string_len(value));
        return;
    }
    int flags = JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE;
    const char *encoded = json_object_to_json_string_ext(value, flags);
    text->failed |= !encoded;
    buffer_add_string(text, encoded ? encoded : "");
}

void message_add_text(buffer *text, json_object *content) {
    if (json_object_is_type(content, json_type_string))
        message_add_value(text, content);
    for (size_t i = 0; i < json_length(content); i++) {
        buffer_add_string(text, i ? "\n" : "");
        message_add_value(text, json_get(json_object_array_get_idx(content, i), "text"));
    }
}

void message_add_content(buffer *text, const json_object *message) {
    message_add_text(text, json_get(message, "content"));
}

bool message_set(json_object *object, const char *key, json_object *value, ingle_error *error) {
    return json_put(object, key, value) || error_memory(error);
}

bool message_set_string(json_object *object, const char *key, const char *text,
                        ingle_error *error) {
    return message_set(object, key, json_object_new_string(text), error);
}

bool message_set_buffer(json_object *object, const char *key, buffer *text, ingle_error *error) {
    json_object *string = NULL;
    if (!text->failed && text->size <= INT32_MAX)
        string = json_object_new_string_len(buffer_string(text), (int)text->size);
    buffer_free(text);
    return message_set(object, key, string, error);
}

bool message_append(json_object *array, json_object *item, ingle_error *error) {
    return json_append(array, item) || error_memory(error);
}

bool message_set_parsed(json_object *object, const char *key, const char *json,
                        ingle_error *error) {
    json_object *parsed;
    return json_parse(json, strlen(json), JSON_STRICT, &parsed, error) &&
           message_set(object, key, parsed, error);
}

bool message_set_all(json_object *object, json_object *members, ingle_error *error) {
    if (!json_object_is_type(members, json_type_object))
        return true;
    json_object_iter member;
    json_object_object_foreachC(members, member) {
        if (json_object_object_add(object, member.key, member.val) != 0)
            return error_memory(error);
        json_object_get(member.val);
    }
    return true;
}

bool message_flatten(json_object *message, const char *ending, ingle_error *error) {
    buffer text = {0};
    message_add_content(&text, message);
    buffer_add_string(&text, ending);
    return message_set_buffer(message, "content", &text, error);
}

bool message_locate(ingle_error *error, const char *path, size_t index) {
    if (error && error->status == INGLE_ERROR_ARGUMENT)
        return MESSAGE_REFUSE(error, "%s[%zu]%s", path, index, error->message);
    return false;
}

bool message_check_string(const json_object *object, const char *key, ingle_error *error) {
    return !json_get(object, key) || json_get_string(object, key) ||
           MESSAGE_REFUSE(error, ".%s must be a string", key);
}

bool message_is_answer(const json_object *message) {
    return message_has_role(message, "assistant") && !json_get(message, "tool_calls");
}

bool message_is_string(const json_object *json) {
    return json_object_is_type(json, json_type_string);
}
