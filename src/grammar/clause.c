/* Reads and checks the keywords of schemas. One that is not in the table is an annotation. */
#include "grammar/compiler.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "base/utf8.h"

#include <ctype.h>
#include <math.h>
#include <string.h>

typedef enum keyword_form {
    FORM_REFUSED,
    FORM_ANYTHING,
    FORM_BOOLEAN,
    FORM_COUNT,
    FORM_NUMBER,
    FORM_BOUND, /* a number, or in draft 4, a boolean */
    FORM_STRING,
    FORM_ARRAY,
    FORM_NAMES,
    FORM_SCHEMA,
    FORM_SCHEMAS,
    FORM_ITEMS, /* a schema, or up to draft 7, an array of them */
    FORM_MAP,
} keyword_form;

typedef struct keyword {
    const char *name;
    keyword_form form;
    unsigned types; /* that it is about; none if clause_add deals with it */
} keyword;

/* In strcmp's order. */
static const keyword keywords[] = {
    {"$dynamicRef"},
    {"$recursiveRef"},
    {"$ref", FORM_STRING},
    {"additionalItems", FORM_SCHEMA, VALUE_ARRAY},
    {"additionalProperties", FORM_SCHEMA, VALUE_OBJECT},
    {"allOf", FORM_SCHEMAS},
    {"anyOf", FORM_SCHEMAS},
    {"const", FORM_ANYTHING, VALUE_ANY},
    {"contains"},
    {"dependencies"},
    {"dependentRequired"},
    {"dependentSchemas"},
    {"discriminator", FORM_ANYTHING, VALUE_ANY},
    {"enum", FORM_ARRAY, VALUE_ANY},
    {"exclusiveMaximum", FORM_BOUND, VALUE_NUMBER},
    {"exclusiveMinimum", FORM_BOUND, VALUE_NUMBER},
    {"format", FORM_STRING, VALUE_STRING},
    {"if"},
    {"items", FORM_ITEMS, VALUE_ARRAY},
    {"maxItems", FORM_COUNT, VALUE_ARRAY},
    {"maxLength", FORM_COUNT, VALUE_STRING},
    {"maxProperties", FORM_COUNT, VALUE_OBJECT},
    {"maximum", FORM_NUMBER, VALUE_NUMBER},
    {"minItems", FORM_COUNT, VALUE_ARRAY},
    {"minLength", FORM_COUNT, VALUE_STRING},
    {"minProperties", FORM_COUNT, VALUE_OBJECT},
    {"minimum", FORM_NUMBER, VALUE_NUMBER},
    {"multipleOf", FORM_NUMBER, VALUE_NUMBER},
    {"not", FORM_SCHEMA},
    {"oneOf", FORM_SCHEMAS},
    {"pattern", FORM_STRING, VALUE_STRING},
    {"patternProperties", FORM_MAP, VALUE_OBJECT},
    {"prefixItems", FORM_SCHEMAS, VALUE_ARRAY},
    {"properties", FORM_MAP, VALUE_OBJECT},
    {"propertyNames", FORM_SCHEMA, VALUE_OBJECT},
    {"required", FORM_NAMES, VALUE_OBJECT},
    {"type", FORM_ANYTHING},
    {"unevaluatedItems"},
    {"unevaluatedProperties"},
    {"uniqueItems", FORM_BOOLEAN, VALUE_ARRAY},
};

static int compare_keyword(const void *name, const void *row) {
    return strcmp(name, ((const keyword *)row)->name);
}

static const keyword *find_keyword(const char *name) {
    return bsearch(name, keywords, COUNT_OF(keywords), sizeof *keywords, compare_keyword);
}

/* ---- Faults ---------------------------------------------------------------------------------- */

static bool find_path(json_object *from, const json_object *wanted, buffer *path) {
    size_t size = path->size;
    if (from == wanted)
        return true;
    for (size_t i = 0; i < json_length(from); i++) {
        buffer_add_format(path, "/%zu", i);
        if (find_path(json_object_array_get_idx(from, i), wanted, path))
            return true;
        buffer_truncate(path, size);
    }
    if (!json_object_is_type(from, json_type_object))
        return false;
    json_object_object_foreach(from, key, member) {
        buffer_add_format(path, "/%s", key);
        if (find_path(member, wanted, path))
            return true;
        buffer_truncate(path, size);
    }
    return false;
}

bool schema_blame(schema_compiler *self, const json_object *schema, const char *name) {
    if (workshop_is_sound(self->shop) || self->has_blamed)
        return !self->has_blamed;
    buffer path = {0};
    find_path(self->root, schema, &path);
    int size = (int)utf8_valid_size(buffer_string(&path), MIN(path.size, 600));
    error_write_prefix(&self->shop->fault, "%s at #%.*s", name, size, buffer_string(&path));
    buffer_free(&path);
    self->has_blamed = true;
    return false;
}

/* ---- Checking -------------------------------------------------------------------------------- */

static bool is_schema(const json_object *value) {
    return json_object_is_type(value, json_type_object) ||
           json_object_is_type(value, json_type_boolean);
}

static bool is_string(const json_object *value) {
    return json_object_is_type(value, json_type_string);
}

static bool is_name(const json_object *value) {
    return is_string(value) && strlen(json_object_get_string((json_object *)value)) ==
                                   (size_t)json_object_get_string_len(value);
}

static bool is_array_of(const json_object *value, bool (*fits)(const json_object *)) {
    size_t at = 0;
    while (at < json_length(value) && fits(json_object_array_get_idx(value, at)))
        at++;
    return json_object_is_type(value, json_type_array) && at == json_length(value);
}

static bool is_map(json_object *value) {
    if (!json_object_is_type(value, json_type_object))
        return false;
    json_object_object_foreach(value, key, member) {
        (void)key;
        if (!is_schema(member))
            return false;
    }
    return true;
}

/* What the value should have been, or NULL. */
static const char *check_form(keyword_form form, json_object *value) {
    bool is_boolean = json_object_is_type(value, json_type_boolean);
    double number = json_is_number(value) ? json_object_get_double(value) : -1;
    switch (form) {
    case FORM_BOOLEAN:
        return is_boolean ? NULL : "true or false";
    case FORM_COUNT:
        return number >= 0 && number == floor(number) ? NULL : "a whole number, and not negative";
    case FORM_NUMBER:
    case FORM_BOUND:
        return json_is_number(value) || (form == FORM_BOUND && is_boolean) ? NULL : "a number";
    case FORM_STRING:
        return is_string(value) ? NULL : "a string";
    case FORM_ARRAY:
        return json_object_is_type(value, json_type_array) ? NULL : "an array";
    case FORM_NAMES:
        return is_array_of(value, is_name) ? NULL : "an array of names";
    case FORM_SCHEMA:
        return is_schema(value) ? NULL : "a schema";
    case FORM_SCHEMAS:
        return is_array_of(value, is_schema) ? NULL : "an array of schemas";
    case FORM_ITEMS:
        return is_schema(value) || is_array_of(value, is_schema) ? NULL : "a schema";
    case FORM_MAP:
        return is_map(value) ? NULL : "an object of schemas";
    default:
        return NULL;
    }
}

/* Returns whether any of the keywords belongs in a clause. */
static bool check_keywords(schema_compiler *self, json_object *schema) {
    bool has_own = false;
    json_object_object_foreach(schema, name, value) {
        const keyword *known = find_keyword(name);
        if (!workshop_spend(self->shop, 8 + (int64_t)json_length(value)) || !known)
            continue;
        const char *wanted = check_form(known->form, value);
        if (known->form == FORM_MAP && !wanted)
            workshop_spend(self->shop, json_object_object_length(value));
        if (known->form == FORM_REFUSED)
            schema_fail(self, schema, name, INGLE_ERROR_UNSUPPORTED, "it cannot be enforced");
        else if (wanted)
            schema_fail(self, schema, name, INGLE_ERROR_ARGUMENT, "it must be %s", wanted);
        has_own |= known->types != 0;
    }
    return has_own;
}

static unsigned read_types(schema_compiler *self, json_object *schema) {
    static const char *const names[] = {"null",   "boolean", "integer", "number",
                                        "string", "array",   "object"};
    json_object *type;
    if (!json_object_object_get_ex(schema, "type", &type))
        return VALUE_ANY;
    unsigned types = 0;
    for (size_t i = 0; i < MAX(json_length(type), 1); i++) {
        json_object *name = json_length(type) ? json_object_array_get_idx(type, i) : type;
        size_t bit = 0;
        while (bit < COUNT_OF(names) &&
               !(is_string(name) && strcmp(names[bit], json_object_get_string(name)) == 0))
            bit++;
        if (bit == COUNT_OF(names))
            return schema_fail(self, schema, "type", INGLE_ERROR_ARGUMENT,
                               "it must be null, boolean, integer, number, string, array or "
                               "object, or an array of those");
        types |= 1u << bit;
    }
    return types & VALUE_FRACTION ? types | VALUE_INTEGER : types;
}

/* ---- References ------------------------------------------------------------------------------ */

/* Reads one step of a JSON pointer in a URI's fragment, and returns the rest. */
static const char *read_step(const char *at, buffer *step) {
    for (buffer_truncate(step, 0); *at && *at != '/'; at++) {
        if (*at == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            buffer_add_byte(step, (char)strtol((char[]){at[1], at[2], 0}, NULL, 16));
            at += 2;
        } else if (*at == '~' && (at[1] == '0' || at[1] == '1')) {
            buffer_add_byte(step, *++at == '0' ? '~' : '/');
        } else {
            buffer_add_byte(step, *at);
        }
    }
    return at;
}

static json_object *resolve(schema_compiler *self, json_object *schema, const char *reference) {
    if (reference[0] != '#' || (reference[1] && reference[1] != '/')) {
        schema_fail(self, schema, "$ref", INGLE_ERROR_UNSUPPORTED,
                    "only a pointer into this schema, such as #/$defs/name, is followed");
        return NULL;
    }
    json_object *found = self->root;
    buffer step = {0};
    workshop_spend(self->shop, (int64_t)strlen(reference));
    for (const char *at = reference + 1; *at && found;) {
        at = read_step(at + 1, &step);
        char *end;
        size_t index = strtoul(buffer_string(&step), &end, 10);
        bool is_index = step.size && !*end && index < json_length(found);
        found = is_index ? json_object_array_get_idx(found, index)
                         : json_get(found, buffer_string(&step));
    }
    if (step.failed)
        (void)workshop_fail(self->shop, INGLE_ERROR_MEMORY, "out of memory");
    buffer_free(&step);
    if (!is_schema(found))
        schema_fail(self, schema, "$ref", INGLE_ERROR_ARGUMENT, "it points to no schema");
    return found;
}

/* ---- Clauses --------------------------------------------------------------------------------- */

static void add_part(schema_compiler *self, clause *all, clause_part part) {
    for (int32_t i = 0; i < all->count; i++)
        if (all->parts[i].schema == part.schema && all->parts[i].choice == part.choice)
            return;
    if (all->count < CLAUSE_MAX_SCHEMAS)
        all->parts[all->count++] = part;
    else
        schema_fail(self, part.schema, "allOf", INGLE_ERROR_LIMIT,
                    "more than %d schemas apply to one value", CLAUSE_MAX_SCHEMAS);
}

static bool accepts_anything(json_object *schema) {
    return json_object_is_type(schema, json_type_boolean) ? json_object_get_boolean(schema)
                                                          : json_object_object_length(schema) == 0;
}

static void add_schema(schema_compiler *self, clause *all, json_object *schema, int depth) {
    static const char *const choices[] = {"anyOf", "oneOf"};
    if (!workshop_spend(self->shop, 8) || !schema)
        return;
    if (json_object_is_type(schema, json_type_boolean)) {
        all->types = accepts_anything(schema) ? all->types : 0;
        return;
    }
    if (depth > SCHEMA_MAX_REFERENCE_DEPTH)
        schema_fail(self, schema, "$ref", INGLE_ERROR_LIMIT,
                    "references go in a circle, or more than %d deep", SCHEMA_MAX_REFERENCE_DEPTH);
    bool has_own = check_keywords(self, schema);
    if (!workshop_is_sound(self->shop))
        return;
    all->types &= read_types(self, schema);
    json_object *opposite = json_get(schema, "not"), *others = json_get(schema, "allOf");
    if (opposite && accepts_anything(opposite))
        all->types = 0;
    else if (opposite)
        schema_fail(self, schema, "not", INGLE_ERROR_UNSUPPORTED, "it cannot be enforced");
    if (json_get(schema, "$ref"))
        add_schema(self, all, resolve(self, schema, json_get_string(schema, "$ref")), depth + 1);
    if (has_own)
        add_part(self, all, (clause_part){schema});
    for (size_t i = 0; i < json_length(others); i++)
        add_schema(self, all, json_object_array_get_idx(others, i), depth + 1);
    for (size_t i = 0; i < COUNT_OF(choices); i++)
        if (json_get(schema, choices[i]))
            add_part(self, all, (clause_part){schema, choices[i]});
}

void clause_add(schema_compiler *self, clause *all, json_object *schema) {
    add_schema(self, all, schema, 0);
}

/* Returns whether any of the part's patternProperties matches the key. */
static bool add_matching(schema_compiler *self, clause *member, const clause_part *part,
                         const char *key) {
    json_object *patterns = part_get(part, "patternProperties");
    bool has_matched = false;
    if (!patterns)
        return false;
    json_object_object_foreach(patterns, pattern, schema) {
        const automaton *keys = grammar_pattern(self->rules, pattern, strlen(pattern));
        if (schema_blame(self, part->schema, "patternProperties") &&
            workshop_spend(self->shop, (int64_t)strlen(key)) &&
            automaton_accepts(keys, key, strlen(key))) {
            clause_add(self, member, schema);
            has_matched = true;
        }
    }
    return has_matched;
}

void clause_add_member(schema_compiler *self, clause *member, const clause *object,
                       const char *key) {
    for (const clause_part *part = object->parts; part < object->parts + object->count; part++) {
        json_object *own = json_get(part_get(part, "properties"), key);
        clause_add(self, member, own);
        if (!add_matching(self, member, part, key) && !own)
            clause_add(self, member, part_get(part, "additionalProperties"));
    }
}

static const char *tag_of(const clause_part *part) {
    return json_get_string(part_get(part, "discriminator"), "propertyName");
}

bool clause_has_tag(const clause *object, const char *key) {
    bool is_tag = false, is_named = false;
    for (const clause_part *part = object->parts; part < object->parts + object->count; part++) {
        is_tag |= tag_of(part) && strcmp(tag_of(part), key) == 0;
        is_named |= json_get(part_get(part, "properties"), key) != NULL;
    }
    return is_tag && is_named;
}

const char *clause_tag(const clause *object, const clause_part *part) {
    return tag_of(part) && clause_has_tag(object, tag_of(part)) ? tag_of(part) : NULL;
}

json_object *clause_find(const clause *all, const char *name) {
    for (const clause_part *part = all->parts; part < all->parts + all->count; part++)
        if (!part->choice && json_object_object_get_ex(part->schema, name, NULL))
            return part->schema;
    return NULL;
}

int32_t clause_count(const clause *all, const char *name) {
    bool is_least = name[1] == 'i';
    double count = is_least ? 0 : UNBOUNDED;
    for (const clause_part *part = all->parts; part < all->parts + all->count; part++) {
        json_object *own = part_get(part, name);
        if (own && (json_object_get_double(own) > count) == is_least)
            count = MIN(json_object_get_double(own), UNBOUNDED - 1);
    }
    return (int32_t)count;
}

unsigned clause_keyword_types(const clause *all) {
    unsigned types = 0;
    for (size_t i = 0; i < COUNT_OF(keywords); i++)
        if (keywords[i].types != VALUE_ANY && clause_find(all, keywords[i].name))
            types |= keywords[i].types;
    return types;
}

clause_part clause_take_choice(clause *all) {
    for (int32_t i = 0; i < all->count; i++) {
        clause_part part = all->parts[i];
        if (part.choice) {
            memmove(all->parts + i, all->parts + i + 1, (size_t)(--all->count - i) * sizeof part);
            return part;
        }
    }
    return (clause_part){0};
}
