/* A request's JSON, and its fields by type. A field that is absent or null leaves the value as it
 * was; one of the wrong type or range is a failure that names it. */
#pragma once

#include "base/json.h"
#include "server/failure.h"

/* json-c takes about 80 bytes for a value and 800 for an object, however short their text. */
enum { FIELDS_MAX_VALUES = 2000000, FIELDS_MAX_CONTAINERS = 200000 };

/* Parses a body, which must hold an object (json_object_put). */
bool fields_parse(const char *text, size_t size, json_object **body, failure *problem);

/* Gives each member whose name has capitals that name in small letters too. */
bool fields_fold_case(json_object *object, failure *problem);

bool field_switch(const json_object *body, const char *name, bool *value, failure *problem);
bool field_number(const json_object *body, const char *name, double min, double max, float *value,
                  failure *problem);
/* A `max` of INT32_MAX means that there is none: anything larger is read as that. */
bool field_integer(const json_object *body, const char *name, int32_t min, int32_t max,
                   int32_t *value, failure *problem);
/* `type` is json_type_object, json_type_array or json_type_string. */
bool field_typed(const json_object *body, const char *name, json_type type, json_object **value,
                 failure *problem);
/* One of a NULL-terminated list of words; `value` is its place there. */
bool field_word(const json_object *body, const char *name, const char *const *words, int *value,
                failure *problem);
bool field_required(const json_object *body, const char *name, failure *problem);
/* A string that must be there. */
bool field_text(const json_object *body, const char *name, json_object **value, failure *problem);

/* Whether the field is that string. */
bool field_equals(const json_object *body, const char *name, const char *word);
/* Whether the value is a number without a fraction, such as 3 or 3.0. */
bool field_is_whole(json_object *value);
/* Compact JSON, valid as long as the value is. NULL if memory runs out. */
const char *field_json(json_object *value);

/* A field that asks for something that we cannot do. */
typedef struct unsupported_field {
    const char *name;     /* NULL ends a table */
    const char *harmless; /* the JSON of a value that asks for nothing, or NULL */
    double least, most;   /* if they differ, the numbers in this range ask for nothing either */
} unsupported_field;

/* Empty strings, arrays and objects ask for nothing either. */
bool fields_refuse(const json_object *body, const unsupported_field *table, failure *problem);
