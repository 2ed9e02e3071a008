#include "server/fields.h"

#include "base/buffer.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static bool check_counts(const char *text, size_t size, failure *problem) {
    size_t values = 0, containers = 0;
    bool in_string = false;
    for (size_t at = 0; at < size; at++) {
        char byte = text[at];
        if (byte == '"')
            in_string = !in_string;
        else if (in_string)
            at += byte == '\\';
        else if (byte == ',')
            values++;
        else
            containers += byte == '[' || byte == '{';
    }
    return (values + containers <= FIELDS_MAX_VALUES && containers <= FIELDS_MAX_CONTAINERS) ||
           failure_set(problem, 413, "request_too_large",
                       "the body is over the limit of %d JSON values, or of %d arrays and objects",
                       FIELDS_MAX_VALUES, FIELDS_MAX_CONTAINERS);
}

bool fields_parse(const char *text, size_t size, json_object **body, failure *problem) {
    *body = NULL;
    if (!check_counts(text, size, problem))
        return false;
    if (!json_parse(text, size, JSON_STRICT, body, &problem->error))
        return problem->error.status == INGLE_ERROR_MEMORY
                   ? failure_memory(problem)
                   : failure_set(problem, 400, "invalid_json", "%s", problem->error.message);
    return json_object_is_type(*body, json_type_object) ||
           failure_set(problem, 400, "invalid_json", "the body must be a JSON object");
}

bool fields_fold_case(json_object *object, failure *problem) {
    if (!json_object_is_type(object, json_type_object))
        return true;
    json_object *folded = json_object_new_object(); /* as `object` must not grow in mid-walk */
    bool ok = folded != NULL;
    json_object_iter member;
    json_object_object_foreachC(object, member) {
        char name[32] = "";
        for (size_t i = 0; i + 1 < sizeof name && member.key[i]; i++)
            name[i] = (char)tolower((unsigned char)member.key[i]);
        if (ok && member.val && !json_get(object, name))
            ok = json_put(folded, name, json_object_get(member.val));
    }
    if (ok) {
        json_object_object_foreachC(folded, member) {
            ok = ok && json_put(object, member.key, json_object_get(member.val));
        }
    }
    json_object_put(folded);
    return ok || failure_memory(problem);
}

bool field_switch(const json_object *body, const char *name, bool *value, failure *problem) {
    json_object *field = json_get(body, name);
    if (!field)
        return true;
    if (!json_object_is_type(field, json_type_boolean))
        return failure_invalid(problem, name, "must be true or false");
    *value = json_object_get_boolean(field);
    return true;
}

bool field_number(const json_object *body, const char *name, double min, double max, float *value,
                  failure *problem) {
    json_object *field = json_get(body, name);
    if (!field)
        return true;
    double number = json_is_number(field) ? json_object_get_double(field) : NAN;
    if (!(number >= min && number <= max))
        return failure_invalid(problem, name, "must be a number from %g to %g", min, max);
    *value = (float)number;
    return true;
}

bool field_is_whole(json_object *value) {
    return json_is_number(value) &&
           json_object_get_double(value) == floor(json_object_get_double(value));
}

bool field_integer(const json_object *body, const char *name, int32_t min, int32_t max,
                   int32_t *value, failure *problem) {
    json_object *field = json_get(body, name);
    if (!field)
        return true;
    double number = field_is_whole(field) ? fmin(json_object_get_double(field), INT32_MAX) : NAN;
    if (number >= min && number <= max) {
        *value = (int32_t)number;
        return true;
    }
    if (max == INT32_MAX)
        return failure_invalid(problem, name, "must be a whole number, at least %d", min);
    return failure_invalid(problem, name, "must be a whole number from %d to %d", min, max);
}

bool field_typed(const json_object *body, const char *name, json_type type, json_object **value,
                 failure *problem) {
    json_object *field = json_get(body, name);
    if (!field)
        return true;
    if (!json_object_is_type(field, type))
        return failure_invalid(problem, name, "must be %s %s",
                               type == json_type_string ? "a" : "an", json_type_to_name(type));
    *value = field;
    return true;
}

bool field_word(const json_object *body, const char *name, const char *const *words, int *value,
                failure *problem) {
    if (!json_get(body, name))
        return true;
    const char *word = json_get_string(body, name);
    for (int i = 0; word && words[i]; i++)
        if (strcmp(word, words[i]) == 0) {
            *value = i;
            return true;
        }
    buffer list = {0};
    for (int i = 0; words[i]; i++)
        buffer_add_format(&list, "%s\"%s\"", !i ? "" : words[i + 1] ? ", " : " or ", words[i]);
    (void)failure_invalid(problem, name, "must be %s", buffer_string(&list));
    buffer_free(&list);
    return false;
}

bool field_required(const json_object *body, const char *name, failure *problem) {
    return json_get(body, name) ||
           failure_field(problem, "missing_required_parameter", name, "is required");
}

bool field_text(const json_object *body, const char *name, json_object **value, failure *problem) {
    *value = NULL;
    return field_required(body, name, problem) &&
           field_typed(body, name, json_type_string, value, problem);
}

bool field_equals(const json_object *body, const char *name, const char *word) {
    const char *text = json_get_string(body, name);
    return text && strcmp(text, word) == 0;
}

const char *field_json(json_object *value) {
    return json_object_to_json_string_ext(value,
                                          JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE);
}

static bool is_harmless(const char *json, const char *harmless) {
    return strcmp(json, "[]") == 0 || strcmp(json, "{}") == 0 || strcmp(json, "\"\"") == 0 ||
           (harmless && strcmp(json, harmless) == 0);
}

static bool is_harmless_number(double number, const unsupported_field *row) {
    char *end = NULL;
    if (row->least < row->most)
        return number >= row->least && number <= row->most;
    return row->harmless && strtod(row->harmless, &end) == number && !*end;
}

bool fields_refuse(const json_object *body, const unsupported_field *table, failure *problem) {
    for (; table->name; table++) {
        json_object *field = json_get(body, table->name);
        if (!field)
            continue;
        const char *json = field_json(field), *harmless = table->harmless;
        if (!json)
            return failure_memory(problem);
        if (json_is_number(field) ? !is_harmless_number(json_object_get_double(field), table)
                                  : !is_harmless(json, harmless))
            return failure_field(problem, "unsupported_parameter", table->name,
                                 "is not supported; leave it out%s%s", harmless ? ", or send " : "",
                                 harmless ? harmless : "");
    }
    return true;
}
