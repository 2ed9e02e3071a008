#include "server/history.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

history history_open(conversation *talk, const job *work, const char *field) {
    history self = {talk, .known = json_object_new_object(),
                    .undescribed = json_object_new_object(), .withdrawn = json_object_new_object()};
    self.sees_images = ingle_model_describe(work->served->model)->sees_images;
    self.hears_audio = ingle_model_describe(work->served->model)->hears_audio;
    talk->field = field;
    talk->messages = json_object_new_array();
    talk->tools = json_object_new_array();
    talk->listed = json_object_new_array();
    self.failed = !talk->messages || !talk->tools || !talk->listed || !self.known ||
                  !self.undescribed || !self.withdrawn;
    return self;
}

bool history_close(history *self, failure *problem) {
    history_end_turn(self);
    history_close_tools(self);
    return !self->failed || failure_memory(problem);
}

void history_put(history *self, json_object *object, const char *key, json_object *member) {
    self->failed |= !json_put(object, key, member);
}

json_object *history_wrap(history *self, json_object *id, json_object *function) {
    json_object *entry = json_object_new_object();
    if (id)
        history_put(self, entry, "id", json_object_get(id));
    history_put(self, entry, "type", json_object_new_string("function"));
    history_put(self, entry, "function", function);
    return entry;
}

/* ---- Turns ----------------------------------------------------------------------------------- */

static void put_buffer(history *self, json_object *object, const char *key, buffer *text) {
    self->failed |= text->failed;
    history_put(self, object, key,
                json_object_new_string_len(buffer_string(text), (int)text->size));
}

static void end_text_part(history *self, history_open_turn *turn) {
    if (!turn->text.size && !turn->text.failed)
        return;
    json_object *part = json_object_new_object();
    history_put(self, part, "type", json_object_new_string("text"));
    put_buffer(self, part, "text", &turn->text);
    self->failed |= !json_append(turn->parts, part);
    buffer_free(&turn->text);
}

static void add_message(history *self, history_open_turn *turn) {
    json_object *message = json_object_new_object();
    history_put(self, message, "role", json_object_new_string(turn->role));
    if (turn->answered_id)
        history_put(self, message, "tool_call_id", turn->answered_id);
    if (turn->parts) {
        end_text_part(self, turn);
        history_put(self, message, "content", turn->parts);
    } else if (turn->text.size || turn->text.failed || !turn->calls) {
        put_buffer(self, message, "content", &turn->text);
    }
    if (turn->reasoning.size || turn->reasoning.failed)
        put_buffer(self, message, "reasoning_content", &turn->reasoning);
    if (turn->calls)
        history_put(self, message, "tool_calls", turn->calls);
    self->failed |= !json_append(self->talk->messages, message);
}

void history_end_turn(history *self) {
    if (self->turn.role)
        add_message(self, &self->turn);
    buffer_free(&self->turn.text);
    buffer_free(&self->turn.reasoning);
    self->turn = (history_open_turn){0};
}

void history_turn(history *self, const char *role) {
    if (self->turn.role && strcmp(self->turn.role, role) != 0)
        history_end_turn(self);
    self->turn.role = role;
}

static json_object *id_of_last_call(const history *self, const char *name) {
    size_t count = json_length(self->turn.calls);
    json_object *call = count ? json_object_array_get_idx(self->turn.calls, count - 1) : NULL;
    return !name || field_equals(json_get(call, "function"), "name", name) ? json_get(call, "id")
                                                                           : NULL;
}

void history_result(history *self, json_object *id, const char *name) {
    id = json_object_get(id ? id : id_of_last_call(self, name));
    if (!id) {
        history_turn(self, "user");
        history_line(self, "Output of %s:", name ? name : "a tool");
        return;
    }
    history_end_turn(self);
    self->turn = (history_open_turn){"tool", .answered_id = id};
}

/* ---- What a turn holds ----------------------------------------------------------------------- */

static void add_line(buffer *lines, const char *text, size_t size) {
    if (lines->size && size)
        buffer_add_byte(lines, '\n');
    buffer_add(lines, text, size);
}

void history_text(history *self, const char *text, size_t size) {
    add_line(&self->turn.text, text, size);
}

void history_string(history *self, json_object *string) {
    history_text(self, json_object_get_string(string), (size_t)json_object_get_string_len(string));
}

void history_line(history *self, const char *format, ...) {
    va_list arguments;
    char *line;
    va_start(arguments, format);
    int size = vasprintf(&line, format, arguments);
    va_end(arguments);
    self->failed |= size < 0;
    if (size < 0)
        return;
    history_text(self, line, (size_t)size);
    free(line);
}

void history_part(history *self, json_object *part, json_object *source) {
    history_open_turn *turn = &self->turn;
    turn->parts = turn->parts ? turn->parts : json_object_new_array();
    end_text_part(self, turn);
    conversation_trace(part, source);
    self->failed |= !json_append(turn->parts, part);
}

void history_gap(history *self) {
    history_line(self, "[Part of this %s is left out: you can read only text%s.]",
                 self->turn.answered_id ? "result" : "message",
                 self->sees_images ? " and images" : "");
}

bool history_media(history *self, const char *type, failure *problem) {
    if (self->in_question)
        return failure_invalid(problem, "type", "is \"%.64s\", but only text%s supported", type,
                               self->sees_images ? " and images, as data or URLs, are" : " is");
    history_gap(self);
    return true;
}

void history_reasoning(history *self, const char *text, size_t size) {
    history_turn(self, "assistant");
    add_line(&self->turn.reasoning, text, size);
}

void history_call(history *self, json_object *id, const char *name, json_object *arguments) {
    json_object *function = json_object_new_object();
    history_turn(self, "assistant");
    history_put(self, function, "name", json_object_new_string(name));
    if (json_object_is_type(arguments, json_type_object) ||
        json_object_is_type(arguments, json_type_string)) {
        history_put(self, function, "arguments", json_object_get(arguments));
    } else {
        const char *text = arguments ? field_json(arguments) : "{}";
        self->failed |= !text || !json_put_string(function, "arguments", text);
    }
    json_object *call = history_wrap(self, id, function);
    if (!id) {
        char made[64];
        snprintf(made, sizeof made, "call_%zu_%zu", json_length(self->talk->messages),
                 json_length(self->turn.calls));
        history_put(self, call, "id", json_object_new_string(made));
    }
    self->turn.calls = self->turn.calls ? self->turn.calls : json_object_new_array();
    self->failed |= !json_append(self->turn.calls, call);
}
