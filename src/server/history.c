#include "server/history.h"

#include <string.h>

history history_open(conversation *talk, const char *field) {
    talk->field = field;
    talk->messages = json_object_new_array();
    return (history){talk, .failed = !talk->messages};
}

bool history_close(history *self, failure *problem) {
    history_end_turn(self);
    return !self->failed || failure_memory(problem);
}

/* ---- Turns ----------------------------------------------------------------------------------- */

static void put(history *self, json_object *object, const char *key, json_object *member) {
    self->failed |= !json_put(object, key, member);
}

static void put_buffer(history *self, json_object *object, const char *key, buffer *text) {
    self->failed |= text->failed;
    put(self, object, key, json_object_new_string_len(buffer_string(text), (int)text->size));
}

static void add_message(history *self) {
    json_object *message = json_object_new_object();
    put(self, message, "role", json_object_new_string(self->role));
    if (self->answered_id)
        put(self, message, "tool_call_id", self->answered_id);
    if (self->text.size || self->text.failed || !self->calls)
        put_buffer(self, message, "content", &self->text);
    if (self->reasoning.size || self->reasoning.failed)
        put_buffer(self, message, "reasoning_content", &self->reasoning);
    if (self->calls)
        put(self, message, "tool_calls", self->calls);
    self->failed |= !json_append(self->talk->messages, message);
}

void history_end_turn(history *self) {
    if (self->role)
        add_message(self);
    buffer_free(&self->text);
    buffer_free(&self->reasoning);
    *self = (history){self->talk, .failed = self->failed};
}

void history_turn(history *self, const char *role) {
    if (self->role && strcmp(self->role, role) != 0)
        history_end_turn(self);
    self->role = role;
}

void history_result(history *self, json_object *id) {
    history_end_turn(self);
    self->role = "tool";
    self->answered_id = json_object_get(id);
}

/* ---- What a turn holds ----------------------------------------------------------------------- */

static void add_line(buffer *lines, const char *text, size_t size) {
    if (lines->size && size)
        buffer_add_byte(lines, '\n');
    buffer_add(lines, text, size);
}

void history_text(history *self, const char *text, size_t size) {
    add_line(&self->text, text, size);
}

void history_string(history *self, json_object *string) {
    history_text(self, json_object_get_string(string), (size_t)json_object_get_string_len(string));
}

/* An agent keeps a result in its history, so to refuse one would end the conversation for good. */
bool history_media(history *self, const char *type, failure *problem) {
    static const char note[] = "[Part of this result is left out: you can read only text.]";
    if (!self->answered_id)
        return failure_invalid(problem, "type", "is \"%.64s\", but only text is supported", type);
    history_text(self, note, strlen(note));
    return true;
}

void history_reasoning(history *self, const char *text, size_t size) {
    history_turn(self, "assistant");
    add_line(&self->reasoning, text, size);
}

/* Appends an object of the type "function" to a list that may not exist yet. */
static void add_function(history *self, json_object **list, json_object *id,
                         json_object *function) {
    json_object *entry = json_object_new_object();
    if (id)
        put(self, entry, "id", json_object_get(id));
    put(self, entry, "type", json_object_new_string("function"));
    put(self, entry, "function", function);
    *list = *list ? *list : json_object_new_array();
    self->failed |= !json_append(*list, entry);
}

void history_call(history *self, json_object *id, const char *name, json_object *arguments) {
    json_object *function = json_object_new_object();
    history_turn(self, "assistant");
    put(self, function, "name", json_object_new_string(name));
    put(self, function, "arguments", json_object_get(arguments));
    add_function(self, &self->calls, id, function);
}

bool history_tool(history *self, json_object *tool, const char *name, json_object *parameters,
                  failure *problem) {
    json_object *description = NULL;
    bool is_strict = false;
    if (!field_typed(tool, "description", json_type_string, &description, problem) ||
        !field_switch(tool, "strict", &is_strict, problem))
        return false;
    json_object *function = json_object_new_object();
    put(self, function, "name", json_object_new_string(name));
    if (description)
        put(self, function, "description", json_object_get(description));
    if (parameters)
        put(self, function, "parameters", json_object_get(parameters));
    if (is_strict)
        put(self, function, "strict", json_object_new_boolean(true));
    add_function(self, &self->talk->tools, NULL, function);
    return true;
}

void history_defer_tool(history *self, const char *name) {
    conversation *talk = self->talk;
    if (self->failed)
        return;
    json_object *last = json_object_array_get_idx(talk->tools, json_length(talk->tools) - 1);
    talk->deferred = talk->deferred ? talk->deferred : json_object_new_object();
    put(self, talk->deferred, name, json_object_get(json_get(last, "function")));
}

void history_reveal_tool(history *self, const char *name) {
    static const char preface[] = "You can now call this tool:";
    json_object *function = json_get(self->talk->deferred, name);
    const char *text = function ? field_json(function) : name;
    history_text(self, preface, strlen(preface));
    if (text)
        history_text(self, text, strlen(text));
    self->failed |=
        !text || (function && json_object_object_add(self->talk->deferred, name, NULL) != 0);
}
