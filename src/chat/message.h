/* Reading and changing a message, or any JSON object, in place. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"

bool message_has_role(const json_object *message, const char *role);
/* Whether the role is "system" or "developer". */
bool message_is_system(const json_object *message);
/* Whether it is the assistant's, with no calls. */
bool message_is_answer(const json_object *message);
bool message_is_string(const json_object *json);
bool message_is_text(json_object *json, const char *text);

/* Adds a string, or text parts with a line break between them. */
void message_add_text(buffer *text, json_object *content);
void message_add_content(buffer *text, const json_object *message);
/* Adds a string's own bytes, or any other value as compact JSON. */
void message_add_value(buffer *text, json_object *value);

/* These take the new value, or the buffer, and fail if memory ran out in making it. */
bool message_set(json_object *object, const char *key, json_object *value, ingle_error *error);
bool message_set_string(json_object *object, const char *key, const char *text, ingle_error *error);
bool message_set_buffer(json_object *object, const char *key, buffer *text, ingle_error *error);
bool message_append(json_object *array, json_object *item, ingle_error *error);
bool message_set_parsed(json_object *object, const char *key, const char *json, ingle_error *error);
/* Shares each member of `members`, which may be NULL. */
bool message_set_all(json_object *object, json_object *members, ingle_error *error);

/* Makes the content one string, with `ending` after it. */
bool message_flatten(json_object *message, const char *ending, ingle_error *error);

/* An error about a field starts with the field's path below the message, such as ".role". */
#define MESSAGE_REFUSE(error, ...) error_set(error, INGLE_ERROR_ARGUMENT, __VA_ARGS__)
/* Puts "path[index]" before such an error, and fails. */
bool message_locate(ingle_error *error, const char *path, size_t index);
/* Refuses a member that is there, but is not a string. */
bool message_check_string(const json_object *object, const char *key, ingle_error *error);
