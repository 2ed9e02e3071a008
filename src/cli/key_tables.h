/* The results of server/key_admin.h, as people read them. */
#pragma once

#include "base/json.h"

/* One key, or an array of them. */
void key_tables_keys(json_object *keys);
/* With a line for each key, or for each day. */
void key_tables_usage(json_object *usage, bool by_day);
void key_tables_audit(json_object *entries);
