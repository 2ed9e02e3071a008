/* JSON Schema as a grammar, every text of which is a value that the schema accepts. */
#pragma once

#include "base/json.h"
#include "grammar/grammar.h"

typedef enum notation_kind {
    NOTATION_JSON,
    NOTATION_PYTHON, /* an outermost object is (key=value, ...) */
    NOTATION_GEMMA,  /* bare keys, and strings between two marks with no escapes */
    NOTATION_TAGS,   /* each outermost member lies between tags, as JSON or as a bare string */
} notation_kind;

/* How values are written. In all but JSON, the outermost must be an object. */
typedef struct schema_notation {
    notation_kind kind;
    term quote;                                   /* Gemma's mark */
    term before_key, after_key, after_value, end; /* tags */
    const automaton *texts; /* that a string between quotes may hold; NULL for any */
    /* For tags: the bare strings that are read back as they are, under this key; NULL means any. */
    const automaton *(*bare_text)(void *user, const char *key);
    void *user;
} schema_notation;

/* Call grammar_settle before reading. A fault names the keyword and its place in the schema. */
term schema_compile(grammar *rules, json_object *schema, const schema_notation *notation,
                    bool only_objects);

/* The whitespace that may stand between two parts of a value, or none. */
term schema_space(grammar *rules);
