/* Giving an argument the type that its tool's schema asks for. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"

/* A set of these; empty if the schema does not say. */
enum {
    TYPE_STRING = 1,
    TYPE_INTEGER = 2,
    TYPE_FRACTION = 4,
    TYPE_BOOLEAN = 8,
    TYPE_NULL = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
};

/* OpenAI wraps a function's description; transformers takes it bare as well. */
json_object *typing_function_at(const json_object *tools, size_t index);
/* NULL if no tool has the name. */
json_object *typing_find_function(const json_object *tools, const char *name);
bool typing_is_strict(const json_object *tools, const char *name);

/* The types that an argument may have. `function` may be NULL. */
unsigned typing_allowed(const json_object *function, const char *key);

/* Whether bare text of which `size` bytes have come can only be a string. */
bool typing_is_string(unsigned types, size_t size);
/* Adds bare text as JSON: what it spells, if that is allowed or a string is not; else a string. */
void typing_add_text(buffer *json, unsigned types, const buffer *text);
/* If the JSON value from `start` on has a type that is not allowed, and adding or removing quotes
 * gives one that is, does so. */
void typing_mend(buffer *json, size_t start, unsigned types);
