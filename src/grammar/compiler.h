/* Shared by the files that compile a schema. They work on a clause: a list of schemas that must all
 * hold. Each clause becomes one rule, so references may go in circles. */
#pragma once

#include "grammar/schema.h"

enum { CLAUSE_MAX_SCHEMAS = 32, SCHEMA_MAX_REFERENCE_DEPTH = 64 };
enum { VALUE_MAX_DEPTH = 24 }; /* or a model that repeats itself would never leave a recursion */

enum {
    VALUE_NULL = 1,
    VALUE_BOOLEAN = 2,
    VALUE_INTEGER = 4,
    VALUE_FRACTION = 8,
    VALUE_STRING = 16,
    VALUE_ARRAY = 32,
    VALUE_OBJECT = 64,
    VALUE_NUMBER = VALUE_INTEGER | VALUE_FRACTION,
    VALUE_ANY = 127,
};

typedef enum value_place {
    PLACE_INSIDE,
    PLACE_OUTERMOST,
    PLACE_TAGGED, /* a string is bare here */
} value_place;

typedef struct clause_part {
    json_object *schema;
    const char
        *choice; /* NULL for its own keywords; or "anyOf" or "oneOf", yet to be chosen from */
} clause_part;

/* Its bytes, up to the last part in use, are a key. */
typedef struct clause {
    const automaton *bare_text; /* with PLACE_TAGGED */
    uint16_t types;             /* that it allows */
    uint8_t place;
    uint8_t depth; /* of the arrays and objects around the value */
    int32_t count;
    clause_part parts[CLAUSE_MAX_SCHEMAS];
} clause;

typedef struct schema_compiler {
    grammar *rules;
    workshop *shop;
    json_object *root;
    const schema_notation *notation;
    term space, comma, quote;
    numbering clauses; /* whose values are their rules */
    bool has_blamed;
} schema_compiler;

static inline clause clause_any(void) {
    return (clause){.types = VALUE_ANY};
}

static inline clause clause_inside(const clause *container) {
    return (clause){.types = VALUE_ANY, .depth = container->depth + 1};
}

/* ---- clause.c -------------------------------------------------------------------------------- */

/* If there is a new fault, says that it lies in this keyword. Returns whether there is none. */
bool schema_blame(schema_compiler *self, const json_object *schema, const char *name);
#define schema_fail(self, schema, keyword, ...) \
    ((void)workshop_fail((self)->shop, __VA_ARGS__), schema_blame(self, schema, keyword))

/* Adds a schema, with those that it refers to or must all satisfy. */
void clause_add(schema_compiler *self, clause *all, json_object *schema);
/* Adds the schemas that `object` has for a member. */
void clause_add_member(schema_compiler *self, clause *member, const clause *object,
                       const char *key);
/* A tag is a member that `discriminator` and `properties` both name. Readers choose a branch by it,
 * so it is always written, required or not. */
bool clause_has_tag(const clause *object, const char *key);
/* The tag that one of its parts asks for, or NULL. */
const char *clause_tag(const clause *object, const clause_part *part);
/* The first part that has the keyword, or NULL. */
json_object *clause_find(const clause *all, const char *name);
/* The tightest of a keyword such as minItems or maxItems; 0 or UNBOUNDED without any. */
int32_t clause_count(const clause *all, const char *name);
/* The types that its keywords are about, other than enum and const. */
unsigned clause_keyword_types(const clause *all);
/* Takes out the first part that is a choice, and returns it; its schema is NULL if none is. */
clause_part clause_take_choice(clause *all);

/* NULL for a keyword of a part that is a choice. */
static inline json_object *part_get(const clause_part *part, const char *keyword) {
    return part->choice ? NULL : json_get(part->schema, keyword);
}

/* ---- scalars.c ------------------------------------------------------------------------------- */

/* By patterns and formats. */
const automaton *clause_texts(schema_compiler *self, const clause *all);
number_range clause_range(schema_compiler *self, const clause *all);
/* How many values its first enum or const lists, or -1 if it has neither. */
int32_t clause_listed_count(const clause *all);
json_object *clause_listed_value(const clause *all, int32_t index);
/* Whether an earlier value equals that one. */
bool clause_lists_again(const clause *all, int32_t index);
/* Goes by all its keywords but the choices, and those about the insides of arrays and objects. */
bool clause_may_accept(schema_compiler *self, const clause *all, json_object *value);

term schema_write_string(schema_compiler *self, const automaton *texts, int32_t min, int32_t max);
term schema_write_literal_string(schema_compiler *self, const char *text, size_t size);
term schema_write_scalars(schema_compiler *self, const clause *all, unsigned types);
/* One of the listed values, if the other keywords allow it. */
term schema_write_listed(schema_compiler *self, const clause *all, int32_t index);

/* ---- formats.c ------------------------------------------------------------------------------- */

/* An expression for texts of the format; "" if it says nothing of a text, and NULL if unknown. */
const char *schema_format_pattern(const char *name);

/* ---- objects.c ------------------------------------------------------------------------------- */

/* A key, and what separates it from its value. */
term schema_write_key(schema_compiler *self, const char *key, value_place place);
term schema_write_object(schema_compiler *compiler, const clause *all);

/* ---- schema.c -------------------------------------------------------------------------------- */

/* The clause's rule, whose body is compiled later. */
term clause_rule(schema_compiler *self, const clause *all);
