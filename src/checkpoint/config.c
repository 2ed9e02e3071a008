#include "checkpoint/config.h"

#include <math.h>
#include <stdio.h>

static const char *value_text(config section, const char *key) {
    const char *text = json_object_to_json_string(json_get(section.object, key));
    return text ? text : "?";
}

static const char *file_of(config section) {
    return section.file ? section.file : "config.json";
}

static void reject(config section, const char *key, const char *expected) {
    fault_set(section.fault, INGLE_ERROR_FORMAT, "%s: \"%s\" must be %s, not %.80s",
              file_of(section), key, expected, value_text(section, key));
}

/* The member, if it is there and has the type. */
static json_object *get_typed(config section, const char *key, json_type type,
                              const char *expected) {
    json_object *value = json_get(section.object, key);
    if (!value || json_object_is_type(value, type))
        return value;
    reject(section, key, expected);
    return NULL;
}

static double get_number(config section, const char *key, bool whole, double min, double max) {
    const json_object *value = json_get(section.object, key);
    double number = json_is_number(value) ? json_object_get_double(value) : NAN;
    if (number >= min && number <= max && (!whole || number == floor(number)))
        return number;
    char expected[80];
    snprintf(expected, sizeof expected, "a %snumber from %.10g to %.10g", whole ? "whole " : "",
             min, max);
    reject(section, key, expected);
    return min;
}

int32_t config_int(config section, const char *key, int32_t fallback, int32_t min, int32_t max) {
    return config_has(section, key) ? (int32_t)get_number(section, key, true, min, max) : fallback;
}

double config_number(config section, const char *key, double fallback, double min, double max) {
    return config_has(section, key) ? get_number(section, key, false, min, max) : fallback;
}

bool config_bool(config section, const char *key, bool fallback) {
    json_object *value = get_typed(section, key, json_type_boolean, "true or false");
    return value ? json_object_get_boolean(value) : fallback;
}

const char *config_string(config section, const char *key, const char *fallback) {
    json_object *value = get_typed(section, key, json_type_string, "a string");
    return value ? json_object_get_string(value) : fallback;
}

config config_section(config section, const char *key) {
    return (config){get_typed(section, key, json_type_object, "an object"), section.fault,
                    section.file};
}

bool config_has(config section, const char *key) {
    return json_get(section.object, key) != NULL;
}

bool config_is_null(config section, const char *key) {
    return json_object_object_get_ex(section.object, key, NULL) && !config_has(section, key);
}

void config_require(config section, const char *key) {
    if (!config_has(section, key))
        fault_set(section.fault, INGLE_ERROR_FORMAT, "%s: \"%s\" is missing", file_of(section),
                  key);
}

void config_refuse(config section, const char *key, const char *remedy) {
    fault_set(section.fault, INGLE_ERROR_UNSUPPORTED, "%s: \"%s\": %.80s is not supported; %s",
              file_of(section), key, value_text(section, key), remedy);
}
