#include "cli/batch_request.h"

#include "base/memory.h"
#include "server/openai.h"
#include "server/responses.h"
#include "server/writer.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>

static const struct {
    const char *url;
    const protocol *protocol;
} endpoints[] = {
    {"/v1/chat/completions", &chat_protocol},
    {"/v1/completions", &completions_protocol},
    {"/v1/embeddings", &embeddings_protocol},
    {"/v1/responses", &responses_protocol},
};

/* The line as an object: a prompt or messages get one made for them. */
static bool parse(const batch_line *line, const batch_rules *rules, json_object **fields,
                  failure *problem) {
    const char *text = buffer_string(&line->text);
    char first = text[strspn(text, " \t")];
    if (line->fault)
        return failure_set(problem, 400, "invalid_line", "%s", line->fault);
    if (rules->is_text) {
        *fields = json_object_new_object();
        return json_put_string(*fields, "prompt", text) || failure_memory(problem);
    }
    if (first != '"' && first != '[')
        return fields_parse(text, line->text.size, fields, problem);

    char *whole = string_format("{\"%s\":%s}", first == '[' ? "messages" : "prompt", text);
    bool ok = whole ? fields_parse(whole, strlen(whole), fields, problem) : failure_memory(problem);
    free(whole);
    return ok && (json_object_object_length(*fields) == 1 ||
                  failure_set(problem, 400, "invalid_json", "it holds more than one JSON value"));
}

static bool find_endpoint(batch_request *self, json_object *fields, failure *problem) {
    json_object *url = NULL, *method = NULL;
    if (!field_typed(fields, "url", json_type_string, &url, problem) ||
        !field_typed(fields, "method", json_type_string, &method, problem))
        return false;
    if (method && strcasecmp(json_object_get_string(method), "POST") != 0)
        return failure_invalid(problem, "method", "must be POST");
    const char *path = url ? json_object_get_string(url) : "";
    size_t size = strlen(path) - string_ends_with(path, "/");
    for (size_t i = 0; url && i < COUNT_OF(endpoints); i++) {
        const char *known = endpoints[i].url; /* Azure's files leave out the version */
        known += string_starts_with(path, "/v1/") ? 0 : strlen("/v1");
        if (strlen(known) == size && strncmp(known, path, size) == 0)
            self->protocol = endpoints[i].protocol;
    }
    return !url || self->protocol ||
           failure_field(problem, "invalid_url", "url", "must be %s, %s, %s or %s, not \"%.200s\"",
                         endpoints[0].url, endpoints[1].url, endpoints[2].url, endpoints[3].url,
                         path);
}

static json_object *make_message(const char *role, json_object *content) {
    json_object *message = json_object_new_object();
    if (json_put(message, "content", content) && json_put_string(message, "role", role))
        return message;
    json_object_put(message);
    return NULL;
}

/* What `ingle run` would do with it, or for an embedding model the only thing there is. */
static bool take_prompt(batch_request *self, const batch_rules *rules, failure *problem) {
    json_object *body = self->body, *prompt = json_get(body, "prompt");
    if (json_length(prompt) && json_get(json_object_array_get_idx(prompt, 0), "role")) {
        self->protocol = &chat_protocol; /* as data sets for training have it */
        return json_put(body, "messages", json_object_get(prompt)) || failure_memory(problem);
    }
    self->protocol = rules->embeds ? &embeddings_protocol
                     : rules->is_raw || !json_object_is_type(prompt, json_type_string)
                         ? &completions_protocol
                         : &chat_protocol;
    if (self->protocol == &completions_protocol)
        return true;
    bool ok = rules->embeds ? json_put(body, "input", json_object_get(prompt))
                            : json_put(body, "messages", json_object_new_array()) &&
                                  json_append(json_get(body, "messages"),
                                              make_message("user", json_object_get(prompt)));
    json_object_object_del(body, "prompt");
    return ok || failure_memory(problem);
}

static bool add_system(json_object *body, const char *system) {
    json_object *old = json_get(body, "messages");
    json_object *first = json_length(old) ? json_object_array_get_idx(old, 0) : NULL;
    if (!first || field_equals(first, "role", "system") || field_equals(first, "role", "developer"))
        return true;
    json_object *list = json_object_new_array();
    bool ok = json_append(list, make_message("system", json_object_new_string(system)));
    for (size_t i = 0; ok && i < json_length(old); i++) /* a null stays, to be refused */
        ok = json_object_array_add(list, json_object_get(json_object_array_get_idx(old, i))) == 0;
    return json_put(body, "messages", list) && ok;
}

static bool choose_protocol(batch_request *self, const batch_rules *rules, failure *problem) {
    if (json_get(self->body, "messages"))
        self->protocol = &chat_protocol;
    else if (json_get(self->body, "prompt") && !take_prompt(self, rules, problem))
        return false;
    else if (!self->protocol && json_get(self->body, "input"))
        self->protocol = rules->embeds ? &embeddings_protocol : &responses_protocol;
    const char *system = json_get_string(self->body, "system");
    if (self->protocol == &chat_protocol && system && *system && !add_system(self->body, system))
        return failure_memory(problem);
    return self->protocol ||
           failure_set(
               problem, 400, "missing_required_parameter",
               "it must have \"prompt\", \"messages\" or \"input\"; or \"url\" and \"body\"");
}

static bool add_thinking(json_object *body, ingle_thinking thinking) {
    json_object *given = json_get(body, "chat_template_kwargs");
    if (json_get(body, "reasoning_effort") || json_get(body, "reasoning") ||
        json_get(given, "enable_thinking") || json_get(body, "enable_thinking") ||
        json_get(body, "thinking") || (given && !json_object_is_type(given, json_type_object)))
        return true;
    return (given || json_put(body, "chat_template_kwargs", json_object_new_object())) &&
           json_put(json_get(body, "chat_template_kwargs"), "enable_thinking",
                    json_object_new_boolean(thinking == INGLE_THINKING_ON));
}

static bool add_schema(json_object *body, const char *schema, bool is_response) {
    const char *name = is_response ? "text" : "response_format";
    if (json_get(body, name))
        return true;
    char *text =
        is_response
            ? string_format("{\"format\":{\"type\":\"json_schema\",\"name\":\"a\",\"schema\":%s}}",
                            schema)
            : string_format(
                  "{\"type\":\"json_schema\",\"json_schema\":{\"name\":\"a\",\"schema\":%s}}",
                  schema);
    json_object *format = NULL;
    bool ok = text && json_parse(text, strlen(text), JSON_STRICT, &format, NULL);
    free(text);
    return ok && json_put(body, name, format);
}

/* The flags speak where the request does not. */
static bool apply_rules(batch_request *self, const batch_rules *rules) {
    json_object *body = self->body;
    bool is_chat = self->protocol == &chat_protocol;
    bool is_response = self->protocol == &responses_protocol;
    json_object_object_del(body, "stream"); /* an output's line holds a whole reply */
    json_object_object_del(body, "stream_options");
    return (!rules->system || !is_chat || add_system(body, rules->system)) &&
           (!rules->system || !is_response || json_get(body, "instructions") ||
            json_put_string(body, "instructions", rules->system)) &&
           (!rules->thinking || !(is_chat || is_response) || add_thinking(body, rules->thinking)) &&
           (!rules->schema || self->protocol == &embeddings_protocol ||
            add_schema(body, rules->schema, is_response));
}

static bool read_fields(batch_request *self, json_object *fields, const batch_rules *rules,
                        failure *problem) {
    json_object *body = fields;
    /* A row of a data set may have a "url" or a "body" of its own, beside its prompt. */
    bool is_plain =
        json_get(fields, "prompt") || json_get(fields, "messages") || json_get(fields, "input");
    if (!is_plain && (json_get(fields, "url") || json_get(fields, "body")) &&
        !(field_required(fields, "body", problem) &&
          field_typed(fields, "body", json_type_object, &body, problem) &&
          find_endpoint(self, fields, problem)))
        return false;
    self->body = json_object_get(body);
    return (self->protocol || choose_protocol(self, rules, problem)) &&
           (apply_rules(self, rules) || failure_memory(problem));
}

bool batch_request_read(batch_request *self, const batch_line *line, const batch_rules *rules,
                        failure *problem) {
    json_object *fields = NULL;
    bool ok = parse(line, rules, &fields, problem);
    json_object *id = json_get(fields, json_get(fields, "custom_id") ? "custom_id" : "id");
    if (id)
        write_json(&self->custom_id, field_json(id));
    else
        buffer_add_format(&self->custom_id, "\"request-%" PRIu64 "\"", line->number);
    ok = ok && read_fields(self, fields, rules, problem);
    json_object_put(fields);
    return ok;
}

void batch_request_free(batch_request *self) {
    buffer_free(&self->custom_id);
    json_object_put(self->body);
    *self = (batch_request){0};
}
