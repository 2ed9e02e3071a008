/* What `ingle bench --profile` shows: the steps' profiles, added up. */
#pragma once

#include "base/json.h"
#include "ingle.h"

/* Zeroed, it is empty. */
typedef struct profile {
    ingle_op_profile kinds[INGLE_MAX_OP_KINDS];
    int32_t count;
} profile;

void profile_add(profile *total, const ingle_step_report *report);
/* These two leave out the kinds that were given no time. */
void profile_print(const profile *total, const char *title);
bool profile_put(const profile *total, json_object *report, const char *key);
