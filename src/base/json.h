/* JSON through json-c, with the checks that it leaves out. In json-c, null is a NULL pointer.
 * Release what these functions parse with json_object_put. */
#pragma once

#include "base/error.h"

#include <json.h>

enum { JSON_MAX_DEPTH = 64, JSON_MAX_FILE_BYTES = 64000000 };

typedef enum json_dialect {
    JSON_STRICT,
    JSON_PYTHON, /* also NaN and Infinity, which Python writes into configuration files */
} json_dialect;

/* Parses one whole value. Refuses invalid UTF-8, NUL in a key, and nesting past JSON_MAX_DEPTH. An
 * integer beyond 64 bits becomes a double that keeps its spelling. */
bool json_parse(const char *text, size_t size, json_dialect dialect, json_object **value,
                ingle_error *error);

/* Reads folder/name, which must hold an object. If the file is absent, or the folder NULL, and
 * `required` is false, succeeds with NULL. */
bool json_read_object(const char *folder, const char *name, bool required, json_object **object,
                      ingle_error *error);

/* NULL if `object` is not an object, or if the member is absent or null. */
json_object *json_get(const json_object *object, const char *key);
/* NULL unless the member is a string. */
const char *json_get_string(const json_object *object, const char *key);
bool json_is_number(const json_object *value);
/* 0 unless the value is an array. */
size_t json_length(const json_object *array);

/* Adds a new member, which `object` then owns. Fails if either is NULL, so that a chain of calls
 * needs one check for running out of memory. */
bool json_put(json_object *object, const char *key, json_object *member);
bool json_put_string(json_object *object, const char *key, const char *text);
bool json_put_integer(json_object *object, const char *key, int64_t value);
/* Written with six significant digits; null unless it is finite. */
bool json_put_number(json_object *object, const char *key, double value);
/* The same for an array. */
bool json_append(json_object *array, json_object *item);
