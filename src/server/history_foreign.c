/* Items that the API's maker would put into words for its own models: the work of its tools, and
 * its notices. Later answers rest on them, so the model gets them as JSON. */
#include "server/history.h"

#include <string.h>

typedef enum share { SHARE_CALL = 1, SHARE_RESULT = 2, SHARE_ALL = 3 } share;

static bool is_among(const char *key, const char *const *keys) {
    while (*keys && strcmp(key, *keys) != 0)
        keys++;
    return *keys != NULL;
}

static bool is_unreadable(const json_object *holder, const char *key, json_object *value) {
    if (!json_object_is_type(value, json_type_string))
        return false;
    const char *text = json_object_get_string(value);
    return string_starts_with(key, "encrypted_") ||
           (string_starts_with(text, "data:") && string_ends_with(key, "url")) ||
           (strcmp(key, "data") == 0 && !field_equals(holder, "type", "text")) ||
           (strcmp(key, "result") == 0 && field_equals(holder, "type", "image_generation_call")) ||
           (strcmp(key, "content") == 0 && json_get(holder, "file_type") &&
            !field_equals(holder, "file_type", "text"));
}

static json_object *copy_value(history *self, json_object *value);

static void copy_member(history *self, const json_object *holder, const char *key,
                        json_object *value, json_object *copy) {
    history_put(self, copy, key,
                is_unreadable(holder, key, value)
                    ? json_object_new_string("[left out: you can read only text]")
                    : copy_value(self, value));
}

static json_object *copy_value(history *self, json_object *value) {
    bool is_array = json_object_is_type(value, json_type_array);
    if (!is_array && !json_object_is_type(value, json_type_object))
        return json_object_get(value);
    json_object *copy = is_array ? json_object_new_array() : json_object_new_object();
    for (size_t i = 0; i < json_length(value); i++) {
        json_object *item = json_object_array_get_idx(value, i);
        self->failed |= item && !json_append(copy, copy_value(self, item));
    }
    if (is_array)
        return copy;
    json_object_iter member;
    json_object_object_foreachC(value, member) {
        if (member.val)
            copy_member(self, value, member.key, member.val, copy);
    }
    return copy;
}

/* An object with the item's members of that share, or NULL if it has none. */
static json_object *copy_item(history *self, json_object *item, share wanted) {
    static const char *const bookkeeping[] = {
        "type",       "id",        "call_id",     "tool_use_id",   "agent",    "caller",
        "created_by", "execution", "fingerprint", "cache_control", "metadata", NULL};
    static const char *const results[] = {"output", "outputs", "result", "results",
                                          "error",  "status",  NULL};
    json_object *copy = NULL;
    json_object_iter member;
    json_object_object_foreachC(item, member) {
        const char *key = member.key;
        if (!member.val || is_among(key, bookkeeping) || string_starts_with(key, "internal_") ||
            (strcmp(key, "status") == 0 && field_equals(item, key, "completed")) ||
            !(wanted & (is_among(key, results) ? SHARE_RESULT : SHARE_CALL)))
            continue;
        copy = copy ? copy : json_object_new_object();
        copy_member(self, item, key, member.val, copy);
    }
    return copy;
}

/* Takes over the copy. A lone string needs no JSON around it. */
static void add_copy(history *self, const char *label, json_object *copy) {
    const char *text = NULL;
    if (copy && json_object_object_length(copy) == 1)
        text = json_get_string(copy, "output");
    if (copy && !text)
        self->failed |= !(text = field_json(copy));
    if (text)
        history_line(self, "%s%s%s", label, *label ? ": " : "", text);
    json_object_put(copy);
}

void history_foreign(history *self, const char *role, json_object *item) {
    json_object *copy = copy_item(self, item, SHARE_ALL);
    if (copy)
        history_turn(self, role);
    add_copy(self, json_get_string(item, "type"), copy);
}

void history_foreign_call(history *self, const char *name, json_object *item) {
    json_object *asked = copy_item(self, item, SHARE_CALL);
    json_object *found = copy_item(self, item, SHARE_RESULT);
    json_object *arguments = json_get(item, "arguments");
    json_object *id = json_get_string(item, "call_id") ? json_get(item, "call_id") : NULL;
    if (id || asked || found)
        history_call(self, id, name, arguments ? arguments : asked);
    if (!id && (asked || found)) {
        history_result(self, NULL, NULL);
        if (!found)
            history_line(self, "[The result was not kept.]");
        add_copy(self, "", json_object_get(found));
    }
    json_object_put(asked);
    json_object_put(found);
}

void history_foreign_result(history *self, json_object *id, json_object *item) {
    history_result(self, id, NULL);
    add_copy(self, "", copy_item(self, item, SHARE_ALL));
}
