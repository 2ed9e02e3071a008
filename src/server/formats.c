/* The fields that hold an answer to a schema or a pattern, in each server's spelling. */
#include "server/inputs.h"

#include <ctype.h>
#include <string.h>

static const char any_object[] = "{\"type\":\"object\"}";

/* `option` is the job's json_schema or its regex. NULL `text` means that memory has run out. */
static bool bind_answer(job *self, const char *name, const char *text, const char **option) {
    if (self->schema_field)
        return failure_invalid(&self->problem, name, "cannot be given together with %s",
                               self->schema_field);
    self->schema_field = name;
    return job_keep(self, text, option);
}

bool inputs_read_format(job *self, json_object *format, const char *name) {
    enum { TEXT, OBJECT, SCHEMA };
    static const char *const types[] = {"text", "json_object", "json_schema", NULL};
    failure *problem = &self->problem;
    json_object *inner = json_get(format, "json_schema"), *holder = inner ? inner : format;
    int type = TEXT;
    if (!format)
        return true;
    if (!field_required(format, "type", problem) ||
        !field_word(format, "type", types, &type, problem))
        return failure_within(problem, "%s", name);
    if (type == TEXT)
        return true;
    if (type == SCHEMA && !field_required(holder, "schema", problem))
        return failure_within(problem, "%s%s", name, inner ? ".json_schema" : "");
    json_object *schema = json_get(holder, "schema");
    return bind_answer(self, name, schema ? field_json(schema) : any_object,
                       &self->options.json_schema);
}

/* ---- Other servers' fields. An empty string or list asks for nothing ------------------------- */

static bool read_text(job *self, json_object *value, const char *name, const char **option) {
    if (!value)
        return true;
    const char *text = json_object_get_string(value);
    if (!json_object_is_type(value, json_type_string) ||
        strlen(text) < (size_t)json_object_get_string_len(value))
        return failure_invalid(&self->problem, name, "must be a string, without NUL");
    return !*text || bind_answer(self, name, text, option);
}

/* A schema, or its JSON in a string. */
static bool read_schema(job *self, json_object *value, const char *name) {
    const char **option = &self->options.json_schema;
    if (!value || json_object_is_type(value, json_type_string))
        return read_text(self, value, name, option);
    return json_object_is_type(value, json_type_object)
               ? bind_answer(self, name, field_json(value), option)
               : failure_invalid(&self->problem, name, "must be a JSON schema");
}

static void add_literal(buffer *pattern, json_object *string) {
    const char *text = json_object_get_string(string);
    for (int i = 0; i < json_object_get_string_len(string); i++) {
        uint8_t byte = (uint8_t)text[i];
        buffer_add_format(pattern, byte >= 0x80 || isalnum(byte) ? "%c" : "\\x%02x", byte);
    }
}

static bool read_choice(job *self, json_object *value, const char *name) {
    bool ok = !value || json_object_is_type(value, json_type_array);
    buffer pattern = {0};
    for (size_t i = 0; ok && i < json_length(value); i++) {
        json_object *choice = json_object_array_get_idx(value, i);
        buffer_add_string(&pattern, i ? "|" : "");
        if ((ok = json_object_is_type(choice, json_type_string)))
            add_literal(&pattern, choice);
    }
    if (!ok)
        (void)failure_invalid(&self->problem, name, "must be an array of strings");
    else if (json_length(value))
        ok = bind_answer(self, name, pattern.failed ? NULL : buffer_string(&pattern),
                         &self->options.regex);
    buffer_free(&pattern);
    return ok;
}

static bool read_structured(job *self, json_object *body) {
    static const unsupported_field unsupported[] = {{"grammar"},
                                                    {"structural_tag"},
                                                    {"whitespace_pattern"},
                                                    {"disable_any_whitespace", "false"},
                                                    {"disable_additional_properties", "false"},
                                                    {0}};
    static const char name[] = "structured_outputs";
    failure *problem = &self->problem;
    json_object *fields = NULL;
    bool is_object = false;
    return field_typed(body, name, json_type_object, &fields, problem) &&
           ((fields_refuse(fields, unsupported, problem) &&
             field_switch(fields, "json_object", &is_object, problem)) ||
            failure_within(problem, "%s", name)) &&
           read_schema(self, json_get(fields, "json"), name) &&
           read_text(self, json_get(fields, "regex"), name, &self->options.regex) &&
           read_choice(self, json_get(fields, "choice"), name) &&
           (!is_object || bind_answer(self, name, any_object, &self->options.json_schema));
}

bool inputs_read_formats(job *self, json_object *body) {
    return inputs_read_format(self, json_get(body, "response_format"), "response_format") &&
           read_structured(self, body) &&
           read_schema(self, json_get(body, "guided_json"), "guided_json") &&
           read_text(self, json_get(body, "guided_regex"), "guided_regex", &self->options.regex) &&
           read_choice(self, json_get(body, "guided_choice"), "guided_choice") &&
           read_schema(self, json_get(body, "json_schema"), "json_schema") &&
           (field_equals(body, "format", "json")
                ? bind_answer(self, "format", any_object, &self->options.json_schema)
                : read_schema(self, json_get(body, "format"), "format"));
}
