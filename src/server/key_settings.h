/* What can be set on a key, as the command and the routes are given it. */
#pragma once

#include "base/json.h"
#include "server/failure.h"
#include "server/keys.h"

#define KEY_SETTINGS_MAX_LIMIT 1e15

/* As fields and as columns. */
extern const char *const key_limit_names[LIMIT_COUNT];

bool key_settings_check_name(const char *name, failure *problem);
/* Checks each of `given`, and adds it to `columns` under its column's name: as a whole number, a
 * boolean, text, or null for none. `now` is what a duration counts from. */
bool key_settings_read(json_object *given, int64_t now, json_object *columns, failure *problem);
