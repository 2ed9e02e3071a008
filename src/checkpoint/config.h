/* Typed reads from config.json. Errors are sticky: the first one stays in `fault`, and a read that
 * fails still returns a value in its range, so a caller makes many reads and checks once. */
#pragma once

#include "base/json.h"

/* An object in the file. Reads from an absent one give their fallbacks. */
typedef struct config {
    const json_object *object;
    ingle_error *fault;
    const char *file; /* for errors; NULL means config.json */
} config;

/* As error_write, unless there is an error already. */
#define fault_set(fault, ...) \
    ((fault)->status == INGLE_OK ? error_write(fault, __VA_ARGS__) : (void)0)

/* Each gives the fallback, unchecked, if the key is absent or null. */
int32_t config_int(config section, const char *key, int32_t fallback, int32_t min, int32_t max);
double config_number(config section, const char *key, double fallback, double min, double max);
bool config_bool(config section, const char *key, bool fallback);
const char *config_string(config section, const char *key, const char *fallback);
config config_section(config section, const char *key);

/* Whether the key is there and is not null. */
bool config_has(config section, const char *key);
/* Whether the key is there and is null, which some settings tell from being left out. */
bool config_is_null(config section, const char *key);

/* Fails unless config_has the key. */
void config_require(config section, const char *key);
/* Fails, naming the key and its value as something that ingle does not implement. */
void config_refuse(config section, const char *key, const char *remedy);
