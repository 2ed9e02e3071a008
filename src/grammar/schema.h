/* JSON Schema as a grammar, every text of which is a value that the schema accepts. */
#pragma once

#include "base/json.h"
#include "grammar/grammar.h"

enum {
    VALUE_NULL = 1,
    VALUE_BOOLEAN = 2,
    VALUE_INTEGER = 4,
    VALUE_FRACTION = 8,
    VALUE_STRING = 16,
    VALUE_ARRAY = 32,
    VALUE_OBJECT = 64,
    VALUE_NUMBER = VALUE_INTEGER | VALUE_FRACTION,
    VALUE_CONTAINER = VALUE_ARRAY | VALUE_OBJECT,
    VALUE_ANY = 127,
};

typedef enum notation_kind {
    NOTATION_JSON,
    NOTATION_PYTHON, /* an outermost object is (key=value, ...) */
    NOTATION_GEMMA,  /* bare keys, and strings between two marks with no escapes */
    NOTATION_TAGS,   /* each outermost member lies between tags, as JSON or as a bare string */
} notation_kind;

/* How values are written. In all but JSON, the outermost must be an object. */
typedef struct schema_notation {
    notation_kind kind;
    term quote; /* Gemma's mark */
    /* Tags. Where a value is left unclosed, `next_key` stands for after_value and before_key, and
     * `last` for after_value and end. */
    term before_key, after_key, after_value, end, next_key, last;
    const automaton *texts; /* that a string between quotes may hold; NULL for any */
    /* For tags: the bare strings that are read back as they are, under this key; NULL means any.
     * Takes out of `types` those whose values would be read back as strings. */
    const automaton *(*bare_text)(void *user, const char *key, unsigned *types);
    void *user;
} schema_notation;

typedef struct schema_options {
    bool only_objects;
    /* What cannot be enforced is left out, so that the grammar may allow more than the schema. */
    bool is_lenient;
    json_object *other_names; /* or NULL: an array of what an outermost "name" must not be */
} schema_options;

/* The result is settled. A fault names the keyword and its place in the schema. */
term schema_compile(grammar *rules, json_object *schema, const schema_notation *notation,
                    schema_options options);

/* The whitespace that may stand between two parts of a value, or none. */
term schema_space(grammar *rules);
