/* Reads and checks the keywords of schemas. One that is not in the table is an annotation. */
#include "grammar/compiler.h"

#include "base/memory.h"
#include "base/utf8.h"

#include <math.h>
#include <string.h>
#include <strings.h>

typedef enum keyword_form {
    FORM_ANYTHING,
    FORM_BOOLEAN,
    FORM_COUNT,
    FORM_NUMBER,
    FORM_BOUND, /* a number, or in draft 4, a boolean */
    FORM_STRING,
    FORM_ARRAY,
    FORM_NAMES, /* or in draft 3, a boolean */
    FORM_SCHEMA,
    FORM_SCHEMAS,
    FORM_ITEMS, /* a schema, or up to draft 7, an array of them */
    FORM_MAP,
    FORM_DEPENDENCIES,
} keyword_form;

typedef struct keyword {
    const char *name;
    keyword_form form;
    unsigned types; /* that it is about; none if it is no business of ROLE_OWN */
    int since;      /* the first draft that has it, if that is after 4 */
} keyword;

/* In strcmp's order. */
static const keyword keywords[] = {
    {"$dynamicRef", FORM_STRING, 0, DRAFT_2020},
    {"$recursiveRef", FORM_STRING, 0, DRAFT_2019},
    {"$ref", FORM_STRING},
    {"additionalItems", FORM_SCHEMA, VALUE_ARRAY},
    {"additionalProperties", FORM_SCHEMA, VALUE_OBJECT},
    {"allOf", FORM_SCHEMAS},
    {"anyOf", FORM_SCHEMAS},
    {"const", FORM_ANYTHING, VALUE_ANY, 6},
    {"contains", FORM_SCHEMA, VALUE_ARRAY, 6},
    {"dependencies", FORM_DEPENDENCIES, VALUE_OBJECT},
    {"dependentRequired", FORM_DEPENDENCIES, VALUE_OBJECT, DRAFT_2019},
    {"dependentSchemas", FORM_MAP, VALUE_OBJECT, DRAFT_2019},
    {"discriminator", FORM_ANYTHING, VALUE_ANY, INT32_MAX},
    {"else", FORM_SCHEMA, 0, 7},
    {"enum", FORM_ARRAY, VALUE_ANY},
    {"exclusiveMaximum", FORM_BOUND, VALUE_NUMBER},
    {"exclusiveMinimum", FORM_BOUND, VALUE_NUMBER},
    {"format", FORM_STRING, VALUE_STRING},
    {"if", FORM_SCHEMA, 0, 7},
    {"items", FORM_ITEMS, VALUE_ARRAY},
    {"maxContains", FORM_COUNT, VALUE_ARRAY, DRAFT_2019},
    {"maxItems", FORM_COUNT, VALUE_ARRAY},
    {"maxLength", FORM_COUNT, VALUE_STRING},
    {"maxProperties", FORM_COUNT, VALUE_OBJECT},
    {"maximum", FORM_NUMBER, VALUE_NUMBER},
    {"minContains", FORM_COUNT, VALUE_ARRAY, DRAFT_2019},
    {"minItems", FORM_COUNT, VALUE_ARRAY},
    {"minLength", FORM_COUNT, VALUE_STRING},
    {"minProperties", FORM_COUNT, VALUE_OBJECT},
    {"minimum", FORM_NUMBER, VALUE_NUMBER},
    {"multipleOf", FORM_NUMBER, VALUE_NUMBER},
    {"not", FORM_SCHEMA},
    {"oneOf", FORM_SCHEMAS},
    {"pattern", FORM_STRING, VALUE_STRING},
    {"patternProperties", FORM_MAP, VALUE_OBJECT},
    {"prefixItems", FORM_SCHEMAS, VALUE_ARRAY, DRAFT_2020},
    {"properties", FORM_MAP, VALUE_OBJECT},
    {"propertyNames", FORM_SCHEMA, VALUE_OBJECT, 6},
    {"required", FORM_NAMES, VALUE_OBJECT},
    {"then", FORM_SCHEMA, 0, 7},
    {"unevaluatedItems", FORM_SCHEMA, VALUE_ARRAY, DRAFT_2019},
    {"unevaluatedProperties", FORM_SCHEMA, VALUE_OBJECT, DRAFT_2019},
    {"uniqueItems", FORM_BOOLEAN, VALUE_ARRAY},
};

static int compare_keyword(const void *name, const void *row) {
    return strcmp(name, ((const keyword *)row)->name);
}

static const keyword *find_keyword(const char *name) {
    return bsearch(name, keywords, COUNT_OF(keywords), sizeof *keywords, compare_keyword);
}

unsigned clause_keyword_types(const clause *all) {
    unsigned types = 0;
    FOR_PARTS (part, all) {
        if (part->role != ROLE_OWN || schema_is_derived(part->schema))
            continue;
        json_object_object_foreach(part->schema, name, value) {
            const keyword *known = find_keyword(name);
            bool is_flag =
                known && known->form == FORM_NAMES && !json_object_is_type(value, json_type_array);
            types |= known && !is_flag && known->types != VALUE_ANY ? known->types : 0;
        }
    }
    return types;
}

/* ---- Drafts ---------------------------------------------------------------------------------- */

int schema_draft(const json_object *root) {
    const char *name = json_get_string(root, "$schema");
    const char *number = name ? strstr(name, "json-schema.org/draft-0") : NULL;
    int old = number ? number[strlen("json-schema.org/draft-0")] - '0' : 0;
    return old >= 3 && old <= 7 ? old : name && strstr(name, "/2019-09/") ? DRAFT_2019 : DRAFT_2020;
}

bool schema_draft_has(int draft, const char *name) {
    const keyword *known = find_keyword(name);
    if (strcmp(name, "dependencies") == 0)
        return draft < DRAFT_2019;
    if (strcmp(name, "$recursiveRef") == 0)
        return draft == DRAFT_2019;
    return known && draft >= known->since;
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
    if (grammar_arena_is_sound(self->memory) || self->has_blamed)
        return !self->has_blamed;
    buffer path = {0};
    find_path(self->root, schema, &path);
    int size = (int)utf8_valid_size(buffer_string(&path), MIN(path.size, 600));
    error_write_prefix(&self->memory->fault, "%s at #%.*s", name, size, buffer_string(&path));
    buffer_free(&path);
    self->has_blamed = true;
    return false;
}

/* ---- Checking -------------------------------------------------------------------------------- */

bool schema_is_schema(const json_object *value) {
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

static bool is_dependency(const json_object *value) {
    return schema_is_schema(value) || is_name(value) || is_array_of(value, is_name);
}

static bool is_map_of(json_object *value, bool (*fits)(const json_object *)) {
    if (!json_object_is_type(value, json_type_object))
        return false;
    json_object_object_foreach(value, key, member) {
        (void)key;
        if (!fits(member))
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
        return is_boolean || is_array_of(value, is_name) ? NULL : "an array of names";
    case FORM_SCHEMA:
        return schema_is_schema(value) ? NULL : "a schema";
    case FORM_SCHEMAS:
        return is_array_of(value, schema_is_schema) ? NULL : "an array of schemas";
    case FORM_ITEMS:
        return schema_is_schema(value) || is_array_of(value, schema_is_schema) ? NULL : "a schema";
    case FORM_MAP:
        return is_map_of(value, schema_is_schema) ? NULL : "an object of schemas";
    case FORM_DEPENDENCIES:
        return is_map_of(value, is_dependency) ? NULL : "an object of schemas or arrays of names";
    default:
        return NULL;
    }
}

/* Whether a keyword that is well formed can be enforced. */
static bool try_keyword(schema_compiler *self, const char *name, json_object *value) {
    number_range range = number_any(false);
    if (strcmp(name, "multipleOf") == 0)
        return number_step(&range, json_object_get_string(value));
    if (strcmp(name, "minLength") == 0)
        return json_object_get_double(value) <= UINT16_MAX;
    grammar_arena_reserve earlier = grammar_arena_begin_trial(self->memory);
    if (strcmp(name, "pattern") == 0)
        grammar_regex(self->rules, json_object_get_string(value),
                      (size_t)json_object_get_string_len(value), REGEX_COUNTED);
    if (strcmp(name, "patternProperties") == 0) {
        json_object_object_foreach(value, pattern, schema) {
            (void)schema;
            grammar_pattern(self->rules, pattern, strlen(pattern));
        }
    }
    grammar_arena_end_trial(self->memory, earlier);
    return !grammar_arena_forgive(self->memory);
}

/* A member's schema that is none allows anything, so that the others still count. */
static json_object *mend_properties(schema_compiler *self, json_object *properties) {
    if (!json_object_is_type(properties, json_type_object))
        return NULL;
    json_object *made = schema_derive(self, "{}", "properties", properties);
    json_object_object_foreach(properties, name, member) {
        derived_put(self, made, name,
                    schema_is_schema(member) ? member : schema_derive(self, "true", NULL, NULL));
    }
    return made;
}

static bool is_useful(schema_compiler *self, const char *name, json_object *value) {
    const keyword *known = find_keyword(name);
    return !grammar_arena_spend(self->memory, 8) || !known ||
           (!check_form(known->form, value) && try_keyword(self, name, value));
}

/* NULL if all its keywords can be enforced; or else a copy without the others, and without its
 * references, which depend on where it is. */
static json_object *useful_part(schema_compiler *self, json_object *schema) {
    json_object *made = NULL;
    json_object_iter member;
    json_object_object_foreachC(schema, member) {
        if (!made && !is_useful(self, member.key, member.val))
            made = schema_derive(self, "{}", "useful", schema);
    }
    if (!made)
        return NULL;
    json_object_set_userdata(made, NULL, NULL); /* it still says what its author expects */
    bool lacks_patterns = false;
    json_object_object_foreach(schema, name, value) {
        bool is_kept = *name != '$' && is_useful(self, name, value);
        if (is_kept || (strcmp(name, "properties") == 0 && (value = mend_properties(self, value))))
            derived_put(self, made, name, value);
        else
            lacks_patterns |= strcmp(name, "patternProperties") == 0;
    }
    if (lacks_patterns)
        derived_put(self, made, "additionalProperties", schema_derive(self, "true", NULL, NULL));
    return made;
}

/* Returns whether any of the keywords belongs in a clause. */
static bool check_keywords(schema_compiler *self, json_object *schema) {
    bool has_own = false;
    json_object_object_foreach(schema, name, value) {
        const keyword *known = find_keyword(name);
        if (!grammar_arena_spend(self->memory, 8 + (int64_t)json_length(value)) || !known)
            continue;
        const char *wanted = check_form(known->form, value);
        if (known->form == FORM_MAP && !wanted)
            grammar_arena_spend(self->memory, json_object_object_length(value));
        if (wanted)
            schema_fail(self, schema, name, INGLE_ERROR_ARGUMENT, "it must be %s", wanted);
        has_own |= known->types != 0;
    }
    return has_own;
}

/* ---- Types ----------------------------------------------------------------------------------- */

/* 0 if it names none. */
static unsigned type_named(const schema_compiler *self, json_object *name) {
    static const char *const names[] = {"null",   "boolean", "integer", "number",
                                        "string", "array",   "object",  "any"};
    for (size_t bit = 0; is_string(name) && bit < COUNT_OF(names); bit++)
        if ((self->is_lenient ? strcasecmp : strcmp)(names[bit], json_object_get_string(name)) == 0)
            return 1u << bit > VALUE_ANY         ? VALUE_ANY
                   : 1u << bit == VALUE_FRACTION ? VALUE_NUMBER
                                                 : 1u << bit;
    return 0;
}

/* Draft 3 has schemas among the names. */
static void read_types(schema_compiler *self, json_object *schema, schema_facts *facts) {
    json_object *type;
    if (!json_object_object_get_ex(schema, "type", &type))
        return;
    unsigned types = 0;
    bool has_schemas = false;
    for (size_t i = 0; i < MAX(json_length(type), 1); i++) {
        json_object *name = json_length(type) ? json_object_array_get_idx(type, i) : type;
        bool is_schema =
            self->draft == 3 && name != type && json_object_is_type(name, json_type_object);
        if (!type_named(self, name) && !is_schema) {
            if (!self->is_lenient)
                schema_fail(self, schema, "type", INGLE_ERROR_ARGUMENT,
                            "it must be null, boolean, integer, number, string, array or "
                            "object, or an array of those");
            return;
        }
        types |= type_named(self, name);
        has_schemas |= is_schema;
    }
    facts->types = has_schemas ? VALUE_ANY : types;
    json_object *union_of =
        has_schemas ? schema_derive(self, "{'anyOf':[],'of':'@'}", NULL, type) : NULL;
    for (size_t i = 0; union_of && i < json_length(type); i++) {
        json_object *name = json_object_array_get_idx(type, i);
        derived_append(self, json_get(union_of, "anyOf"),
                       is_string(name) ? schema_derive(self, "{'type':'@'}", NULL, name) : name);
    }
    if (union_of)
        derived_append(self, facts->implied, union_of);
}

/* ---- Keywords that others can say ------------------------------------------------------------ */

static json_object *list_for(const schema_compiler *self, const schema_facts *facts,
                             const char *name) {
    return schema_draft_has(self->draft, name) ? facts->implied : facts->extras;
}

static void read_references(schema_compiler *self, json_object *schema, schema_facts *facts) {
    static const char *const names[] = {"$ref", "$dynamicRef", "$recursiveRef"};
    for (size_t i = 0; i < (facts->is_indirect ? 1 : COUNT_OF(names)); i++) {
        json_object *target =
            json_get_string(schema, names[i]) ? schema_resolve(self, schema, names[i]) : NULL;
        if (target)
            derived_append(self, list_for(self, facts, names[i]), target);
    }
}

static void read_dependencies(schema_compiler *self, json_object *schema, schema_facts *facts) {
    static const char *const names[] = {"dependencies", "dependentRequired", "dependentSchemas"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (!json_get(schema, names[i]))
            continue;
        json_object_object_foreach(json_get(schema, names[i]), key, needed) {
            const char *form = is_string(needed) ? "{'required':['@']}" : "{'required':'@'}";
            json_object *then =
                schema_is_schema(needed) ? needed : schema_derive(self, form, NULL, needed);
            derived_append(self, list_for(self, facts, names[i]),
                           schema_derive(self,
                                         "{'if':{'type':'object','required':['$']},'then':'@'}",
                                         key, then));
        }
    }
}

/* A member that says it is required is common under later drafts' names too. */
static void read_draft_3(schema_compiler *self, json_object *schema, schema_facts *facts) {
    static const char *const forms[][2] = {{"extends", "{'allOf':'@'}"},
                                           {"disallow", "{'not':{'type':'@'}}"},
                                           {"divisibleBy", "{'multipleOf':'@'}"}};
    for (size_t i = 0; self->draft == 3 && i < COUNT_OF(forms); i++) {
        json_object *value = json_get(schema, forms[i][0]);
        if (value)
            derived_append(self, facts->implied,
                           i == 0 && schema_is_schema(value)
                               ? value
                               : schema_derive(self, forms[i][1], NULL, value));
    }
    json_object *properties = json_get(schema, "properties"), *demand = NULL;
    if (!properties)
        return;
    json_object_object_foreach(properties, name, member) {
        json_object *required = json_get(member, "required");
        if (!json_object_is_type(required, json_type_boolean) || !json_object_get_boolean(required))
            continue;
        if (!demand && (demand = schema_derive(self, "{'required':[],'of':'@'}", NULL, properties)))
            derived_append(self, self->draft == 3 ? facts->implied : facts->extras, demand);
        derived_append(self, json_get(demand, "required"), schema_derive(self, "'$'", name, NULL));
    }
}

/* NULL if there are only annotations beside its $ref. */
static json_object *copy_siblings(schema_compiler *self, json_object *schema) {
    json_object *made = NULL;
    json_object_object_foreach(schema, name, value) {
        if (*name == '$' || (!find_keyword(name) && strcmp(name, "type") != 0))
            continue;
        made = schema_derive(self, "{}", "siblings", schema);
        derived_put(self, made, name, value);
    }
    if (made) {
        json_object_set_userdata(made, NULL, NULL); /* it still says what its author expects */
        self->has_siblings = true;
    }
    return made;
}

schema_facts schema_study(schema_compiler *self, json_object *schema) {
    int32_t number = numbering_add(self->memory, &self->checked, &schema, sizeof schema);
    if (number < (int32_t)self->facts.count)
        return number < 0 ? (schema_facts){0} : self->facts.items[number];
    schema_facts facts = {VALUE_ANY, false, json_object_new_array_ext(1),
                          json_object_new_array_ext(1),
                          self->draft < DRAFT_2019 && json_get_string(schema, "$ref")};
    if (!facts.implied || !facts.extras)
        (void)grammar_arena_fail(self->memory, INGLE_ERROR_MEMORY, "out of memory");
    json_object *stand_in = self->is_lenient && !facts.is_indirect && !schema_is_derived(schema)
                                ? useful_part(self, schema)
                                : NULL;
    if (stand_in)
        derived_append(self, facts.implied, stand_in);
    else if (!facts.is_indirect)
        facts.has_own = check_keywords(self, schema);
    else if (!self->ignores_siblings)
        facts.siblings = copy_siblings(self, schema);
    if (grammar_arena_is_sound(self->memory))
        read_references(self, schema, &facts);
    facts.is_indirect |= stand_in != NULL;
    if (!facts.is_indirect && grammar_arena_is_sound(self->memory)) {
        read_types(self, schema, &facts);
        read_dependencies(self, schema, &facts);
        read_draft_3(self, schema, &facts);
    }
    if (grammar_arena_is_sound(self->memory) && LIST_ADD(self->memory, self->facts, facts))
        return facts;
    json_object_put(facts.implied);
    json_object_put(facts.extras);
    return (schema_facts){0};
}
