#include "chat/typing.h"

#include "base/memory.h"
#include "chat/literal.h"

#include <string.h>

enum {
    MAX_VISITS = 256, /* of schemas for one argument, since references may go in circles */
    MAX_REFERENCE_BYTES = 1024,
    MAX_WORD_BYTES = 16 /* of "None" or "false" with its whitespace */
};

json_object *typing_function_at(const json_object *tools, size_t index) {
    json_object *tool = json_object_array_get_idx(tools, index);
    return json_get(tool, "function") ? json_get(tool, "function") : tool;
}

static size_t index_of(const json_object *tools, const char *name) {
    size_t index = 0;
    for (; index < json_length(tools); index++) {
        const char *own = json_get_string(typing_function_at(tools, index), "name");
        if (own && strcmp(own, name) == 0)
            break;
    }
    return index;
}

json_object *typing_find_function(const json_object *tools, const char *name) {
    size_t index = index_of(tools, name);
    return index < json_length(tools) ? typing_function_at(tools, index) : NULL;
}

static bool says_strict(const json_object *object) {
    json_object *strict = json_get(object, "strict");
    return json_object_is_type(strict, json_type_boolean) && json_object_get_boolean(strict);
}

bool typing_is_strict(const json_object *tools, const char *name) {
    size_t index = index_of(tools, name);
    return index < json_length(tools) && (says_strict(typing_function_at(tools, index)) ||
                                          says_strict(json_object_array_get_idx(tools, index)));
}

/* ---- Schemas --------------------------------------------------------------------------------- */

typedef struct walk {
    json_object *root;
    int visits;
} walk;

static unsigned type_named(json_object *name) {
    static const struct {
        const char *name;
        unsigned types;
    } known[] = {
        {"string", TYPE_STRING},
        {"integer", TYPE_INTEGER},
        {"number", TYPE_INTEGER | TYPE_FRACTION},
        {"boolean", TYPE_BOOLEAN},
        {"null", TYPE_NULL},
        {"array", TYPE_ARRAY},
        {"object", TYPE_OBJECT},
    };
    for (size_t i = 0; json_object_is_type(name, json_type_string) && i < COUNT_OF(known); i++)
        if (strcmp(json_object_get_string(name), known[i].name) == 0)
            return known[i].types;
    return 0;
}

static unsigned type_of_value(const json_object *value) {
    static const unsigned types[] = {
        [json_type_null] = TYPE_NULL,       [json_type_boolean] = TYPE_BOOLEAN,
        [json_type_double] = TYPE_FRACTION, [json_type_int] = TYPE_INTEGER,
        [json_type_object] = TYPE_OBJECT,   [json_type_array] = TYPE_ARRAY,
        [json_type_string] = TYPE_STRING,
    };
    return types[json_object_get_type(value)];
}

static unsigned own_types(const json_object *schema) {
    json_object *type = json_get(schema, "type"), *choices = json_get(schema, "enum"), *constant;
    unsigned types = type_named(type);
    for (size_t i = 0; i < MIN(json_length(type), MAX_VISITS); i++)
        types |= type_named(json_object_array_get_idx(type, i));
    for (size_t i = 0; i < MIN(json_length(choices), MAX_VISITS); i++)
        types |= type_of_value(json_object_array_get_idx(choices, i));
    if (json_object_object_get_ex(schema, "const", &constant))
        types |= type_of_value(constant);
    return types && json_object_get_boolean(json_get(schema, "nullable")) ? types | TYPE_NULL
                                                                          : types;
}

/* The types of the schema's member `key`, or if that is NULL, of the schema itself. */
static unsigned visit(walk *state, const json_object *schema, const char *key) {
    static const char *const combinations[] = {"anyOf", "oneOf", "allOf"};
    if (!schema || ++state->visits > MAX_VISITS)
        return 0;
    json_object *member = key ? json_get(json_get(schema, "properties"), key) : NULL, *target;
    member = member ? member : json_get(schema, "additionalProperties");
    unsigned types = key ? visit(state, member, NULL) : own_types(schema);
    const char *reference = json_get_string(schema, "$ref");
    if (reference && *reference == '#' &&
        strnlen(reference, MAX_REFERENCE_BYTES) < MAX_REFERENCE_BYTES &&
        json_pointer_get(state->root, reference + 1, &target) == 0)
        types |= visit(state, target, key);
    for (size_t i = 0; i < COUNT_OF(combinations); i++) {
        json_object *branches = json_get(schema, combinations[i]);
        for (size_t at = 0; at < json_length(branches) && state->visits <= MAX_VISITS; at++)
            types |= visit(state, json_object_array_get_idx(branches, at), key);
    }
    return types;
}

unsigned typing_allowed(const json_object *function, const char *key) {
    walk state = {json_get(function, "parameters")};
    return visit(&state, state.root, key);
}

/* ---- Values ---------------------------------------------------------------------------------- */

static unsigned type_of_json(const char *json) {
    switch (*json) {
    case '"':
        return TYPE_STRING;
    case '{':
        return TYPE_OBJECT;
    case '[':
        return TYPE_ARRAY;
    case 'n':
        return TYPE_NULL;
    case 't':
    case 'f':
        return TYPE_BOOLEAN;
    default:
        return strpbrk(json, ".eE") ? TYPE_FRACTION : TYPE_INTEGER;
    }
}

/* Adds the value that the text spells in JSON or Python, if it has one of these types. */
static bool add_spelt(buffer *json, unsigned types, const buffer *text) {
    bool added = false;
    for (literal_dialect dialect = LITERAL_JSON; dialect <= LITERAL_PYTHON && !added; dialect++) {
        literal_reader reader = {dialect};
        added = literal_read_all(&reader, text) && type_of_json(reader.json.data) & types;
        if (added)
            buffer_add(json, reader.json.data, reader.json.size);
        json->failed |= reader.json.failed || text->failed;
        buffer_free(&reader.json);
    }
    return added;
}

bool typing_is_string(unsigned types, size_t size) {
    return types == TYPE_STRING ||
           ((types & ~(TYPE_NULL | TYPE_BOOLEAN)) == TYPE_STRING && size > MAX_WORD_BYTES);
}

void typing_add_text(buffer *json, unsigned types, const buffer *text) {
    if (!add_spelt(json, (types & TYPE_STRING ? types : ~0u) & ~TYPE_STRING, text))
        literal_quote(json, buffer_string(text), text->size);
}

void typing_mend(buffer *json, size_t start, unsigned types) {
    unsigned type = type_of_json(json->data + start);
    if (!types || type & types)
        return;
    buffer text = {0}, mended = {0};
    if (type == TYPE_STRING) {
        literal_unquote(&text, json->data + start, json->size - start);
        add_spelt(&mended, types, &text);
    } else if (types & TYPE_STRING && type & (TYPE_INTEGER | TYPE_FRACTION | TYPE_BOOLEAN)) {
        literal_quote(&mended, json->data + start, json->size - start);
    }
    if (mended.size) {
        buffer_truncate(json, start);
        buffer_add(json, mended.data, mended.size);
    }
    json->failed |= mended.failed;
    buffer_free(&text);
    buffer_free(&mended);
}
