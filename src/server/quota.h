/* Whether a key has quota left. A minute is the last 60 seconds; days and months are UTC's. */
#pragma once

#include "server/caller.h"

enum { QUOTA_MINUTE = 60 };

/* What a key has used. */
typedef struct spending {
    key_calendar now;
    int64_t requests[QUOTA_MINUTE], tokens[QUOTA_MINUTE]; /* by their age in seconds */
    int64_t day_tokens, month_tokens;
    int64_t under_way;
} spending;

/* What is left of a limit. A `limit` of 0 means that there is none. */
typedef struct allowance {
    int64_t limit, remaining;
    int64_t reset_seconds; /* until all of it is back */
} allowance;

typedef struct standing {
    allowance requests, tokens; /* of the limits on tokens, the one that is nearest */
    int64_t retry_seconds;      /* until a request that was refused would be admitted */
} standing;

/* Each passes over what lies outside its windows of time. */
void spending_add_second(spending *self, int64_t second, int64_t requests, int64_t tokens);
void spending_add_day(spending *self, int64_t day, int64_t tokens);

/* Judges one more request. If it is admitted, `left` has it counted. */
bool quota_check(const caller *who, const spending *used, standing *left, failure *problem);
