/* What requests do with stored responses. An item's id is its response's and then its index. */
#include "server/responses.h"

#include <stdlib.h>
#include <string.h>

enum { ID_DIGITS = 16, MAX_REFERRED_BYTES = 128000000 };

#define NOT_STORED \
    "was not found: it was too large or not to be stored, or has been deleted or pushed out"

/* Returns what follows the digits of a response's id, or NULL if there are none. */
static const char *read_digits(const char *text, uint64_t *id) {
    char digits[ID_DIGITS + 1] = {0};
    if (strspn(text, "0123456789abcdef") < ID_DIGITS)
        return NULL;
    *id = strtoull(memcpy(digits, text, ID_DIGITS), NULL, 16);
    return text + ID_DIGITS;
}

static bool read_id(const char *text, uint64_t *id) {
    const char *rest =
        string_starts_with(text, "resp_") ? read_digits(strchr(text, '_') + 1, id) : NULL;
    return rest && !*rest;
}

static bool refuse_missing(const server_view *view, failure *problem) {
    return failure_set(problem, 404, "not_found", "the response '%.100s' " NOT_STORED, view->id);
}

bool responses_get(const server_view *view, buffer *reply, failure *problem) {
    uint64_t id;
    return (read_id(view->id, &id) && store_get(view->store, view->who->scope, id, NULL, reply)) ||
           refuse_missing(view, problem);
}

bool responses_delete(const server_view *view, buffer *reply, failure *problem) {
    uint64_t id;
    if (!read_id(view->id, &id) || !store_delete(view->store, view->who->scope, id))
        return refuse_missing(view, problem);
    buffer_add_format(reply, "{\"id\":\"%s\",\"object\":\"response\",\"deleted\":true}", view->id);
    return true;
}

/* ---- Gathering items ------------------------------------------------------------------------- */

typedef struct gatherer {
    job *work;
    json_object *items;
    json_object *loaded; /* the response that was last referred to, or NULL */
    uint64_t loaded_id;
    size_t referred_bytes;
} gatherer;

static bool add_item(gatherer *self, json_object *item) {
    return json_append(self->items, json_object_get(item)) || failure_memory(&self->work->problem);
}

static bool parse_stored(const buffer *text, json_object **value, failure *problem) {
    return text->failed ? failure_memory(problem)
                        : fields_parse(text->data, text->size, value, problem);
}

static bool add_stored(gatherer *self, const buffer *text, const char *name) {
    json_object *stored = NULL;
    bool ok = parse_stored(text, &stored, &self->work->problem);
    json_object *list = json_get(stored, name);
    for (size_t i = 0; ok && i < json_length(list); i++)
        ok = add_item(self, json_object_array_get_idx(list, i));
    json_object_put(stored);
    return ok;
}

static bool add_previous(gatherer *self, const char *name) {
    job *work = self->work;
    buffer input = {0}, reply = {0};
    uint64_t id;
    bool ok =
        read_id(name, &id) && store_get(work->served->store, work->cache_scope, id, &input, &reply)
            ? add_stored(self, &input, "input") && add_stored(self, &reply, "output")
            : failure_field(&work->problem, "previous_response_not_found", "previous_response_id",
                            "'%.100s' " NOT_STORED, name);
    buffer_free(&input);
    buffer_free(&reply);
    return ok;
}

static bool count_referred(gatherer *self, size_t bytes) {
    self->referred_bytes += bytes;
    return self->referred_bytes <= MAX_REFERRED_BYTES ||
           failure_invalid(&self->work->problem, "id", "brings the references past the limit of %s",
                           string_bytes(MAX_REFERRED_BYTES).text);
}

/* Leaves `loaded` NULL if there is no such response. */
static bool load(gatherer *self, uint64_t id) {
    job *work = self->work;
    if (self->loaded && self->loaded_id == id)
        return true;
    json_object_put(self->loaded);
    self->loaded = NULL;
    self->loaded_id = id;
    buffer reply = {0};
    bool ok = !store_get(work->served->store, work->cache_scope, id, NULL, &reply) ||
              (count_referred(self, reply.size + STORE_MIN_ENTRY_BYTES) &&
               parse_stored(&reply, &self->loaded, &work->problem));
    buffer_free(&reply);
    return ok;
}

static bool add_reference(gatherer *self, json_object *reference) {
    failure *problem = &self->work->problem;
    json_object *field;
    if (!field_text(reference, "id", &field, problem))
        return false;
    const char *name = json_object_get_string(field), *mark = strchr(name, '_');
    uint64_t id;
    const char *index = mark ? read_digits(mark + 1, &id) : NULL;
    if (index && !load(self, id))
        return false;
    json_object *output = index ? json_get(self->loaded, "output") : NULL;
    json_object *item =
        output ? json_object_array_get_idx(output, strtoull(index, NULL, 16)) : NULL;
    if (!field_equals(item, "id", name))
        return failure_invalid(problem, "id", "'%.100s' " NOT_STORED, name);
    const char *json = field_json(item);
    return (json ? count_referred(self, strlen(json)) : failure_memory(problem)) &&
           add_item(self, item);
}

static bool add_own(gatherer *self, json_object *item) {
    bool has_type = json_get(item, "type") || json_get(item, "role");
    if (field_equals(item, "type", "item_reference") || (!has_type && json_get(item, "id")))
        return add_reference(self, item);
    return (item || field_required(item, "role", &self->work->problem)) && add_item(self, item);
}

static bool add_input(gatherer *self, json_object *input) {
    failure *problem = &self->work->problem;
    if (json_object_is_type(input, json_type_string)) {
        json_object *item = json_object_new_object();
        return (json_append(self->items, item) && json_put_string(item, "role", "user") &&
                json_put(item, "content", json_object_get(input))) ||
               failure_memory(problem);
    }
    if (input && !json_object_is_type(input, json_type_array))
        return failure_invalid(problem, "input", "must be a string or an array of items");
    for (size_t i = 0; i < json_length(input); i++)
        if (!add_own(self, json_object_array_get_idx(input, i)))
            return failure_within(problem, "input[%zu]", i);
    return true;
}

bool responses_gather(job *work, json_object *body, json_object **items, size_t *own) {
    failure *problem = &work->problem;
    gatherer self = {work, *items = json_object_new_array()};
    json_object *previous = NULL;
    bool ok = conversation_refuse_state(body, problem) &&
              field_typed(body, "previous_response_id", json_type_string, &previous, problem) &&
              (previous ? add_previous(&self, json_object_get_string(previous))
                        : field_required(body, "input", problem));
    *own = json_length(self.items);
    ok = ok && add_input(&self, json_get(body, "input"));
    json_object_put(self.loaded);
    return ok && (json_length(self.items) ||
                  failure_invalid(problem, "input", "must hold at least one item"));
}
