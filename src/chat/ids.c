/* The ids that tie results to their calls, in the form that a template takes. */
#include "base/hash.h"
#include "chat/format.h"

#include <stdio.h>
#include <string.h>

enum { SHORT_ID_LENGTH = 9 };

/* A result without an id answers the call in its position. Templates look the tool's name up by
 * the id, so one whose id is not among `known` needs a name of its own. */
static bool tie_result(json_object *result, const json_object *calls, size_t position,
                       const json_object *known, ingle_error *error) {
    json_object *call = calls ? json_object_array_get_idx(calls, position) : NULL;
    json_object *id = call ? json_get(call, "id") : NULL;
    if (!json_object_get_string_len(json_get(result, "tool_call_id")) &&
        !message_set(result, "tool_call_id",
                     id ? json_object_get(id) : json_object_new_string("call_none"), error))
        return false;
    return !calls || json_get(result, "name") ||
           json_get(known, json_get_string(result, "tool_call_id")) ||
           message_set_string(result, "name", "unknown", error);
}

static bool supply_ids(json_object *messages, ingle_error *error) {
    json_object *calls = NULL, *known = NULL;
    bool ok = true;
    for (size_t i = 0, number = 0, position = 0; ok && i < json_length(messages); i++) {
        json_object *message = json_object_array_get_idx(messages, i);
        if (message_has_role(message, "tool")) {
            ok = tie_result(message, calls, position++, known, error);
            continue;
        }
        calls = json_get(message, "tool_calls");
        position = 0;
        json_object_put(known);
        known = calls ? json_object_new_object() : NULL;
        for (size_t at = 0; ok && at < json_length(calls); at++, number++) {
            json_object *call = json_object_array_get_idx(calls, at);
            char id[32];
            snprintf(id, sizeof id, "auto%05zu", number);
            ok = (json_object_get_string_len(json_get(call, "id")) ||
                  message_set_string(call, "id", id, error)) &&
                 message_set(known, json_get_string(call, "id"), json_object_get(call), error);
        }
    }
    json_object_put(known);
    return ok;
}

/* A call and its result get the same short id, since it depends on the long one alone. */
static bool shorten(json_object *object, const char *key, ingle_error *error) {
    static const char digits[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    const char *id = json_get_string(object, key);
    if (!id)
        return true;
    uint64_t hash = 0;
    bool fits = json_object_get_string_len(json_get(object, key)) == SHORT_ID_LENGTH;
    for (; *id; id++) {
        hash = hash_add(hash, (uint8_t)*id);
        fits &= (uint8_t)*id < 0x80;
    }
    char short_id[SHORT_ID_LENGTH + 1] = {0};
    for (int i = 0; i < SHORT_ID_LENGTH; i++, hash /= sizeof digits - 1)
        short_id[i] = digits[hash % (sizeof digits - 1)];
    return fits || message_set_string(object, key, short_id, error);
}

static bool shorten_ids(json_object *messages, ingle_error *error) {
    bool ok = true;
    for (size_t i = 0; ok && i < json_length(messages); i++) {
        json_object *message = json_object_array_get_idx(messages, i);
        json_object *calls = json_get(message, "tool_calls");
        ok = shorten(message, "tool_call_id", error);
        for (size_t at = 0; ok && at < json_length(calls); at++)
            ok = shorten(json_object_array_get_idx(calls, at), "id", error);
    }
    return ok;
}

/* Kimi knows a call as "functions.NAME:NUMBER". `renamed` maps the ids that clients gave. */
static bool name_call(json_object *call, size_t number, json_object *renamed, ingle_error *error) {
    const char *id = json_get_string(call, "id");
    buffer name = {0};
    buffer_add_format(&name, "functions.%s:", json_get_string(json_get(call, "function"), "name"));
    if (!name.failed && string_starts_with(id, name.data)) {
        buffer_free(&name);
        return true;
    }
    buffer_add_format(&name, "%zu", number);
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

bool chat_ids_fit(json_object *messages, const template_caps *caps, ingle_error *error) {
    return supply_ids(messages, error) &&
           (!caps->needs_short_ids || shorten_ids(messages, error)) &&
           (!caps->names_by_id || name_calls(messages, error));
}
