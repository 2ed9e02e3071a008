/* What each key uses, and whether it has quota left. For the event loop's thread, but where a
 * comment says otherwise. */
#pragma once

#include "server/caller.h"

typedef struct accounts accounts;
/* One key's. It lasts as long as they all do. */
typedef struct account account;

/* What is left of a limit. A `limit` of 0 means that there is none. */
typedef struct allowance {
    int64_t limit, remaining;
    int64_t reset_seconds; /* until all of it is back */
} allowance;

typedef struct standing {
    allowance requests, tokens; /* of the limits on tokens, the one that is nearest */
    int64_t retry_seconds;      /* until a request that was refused would be admitted */
} standing;

accounts *accounts_new(ingle_error *error);
void accounts_free(accounts *self);

/* Counts a request, which is under way until account_leave; or refuses it, with NULL. */
account *accounts_admit(accounts *self, const caller *who, standing *now, failure *problem);
void account_charge(account *self, const key_usage *usage);
void account_leave(account *self);
/* Whether the caller holds less than an even part of something of which there is `total`, divided
 * between it and the other keys that have requests under way. */
bool accounts_is_below_share(const accounts *self, const caller *who, uint64_t held,
                             uint64_t total);
