/* What each key uses, and whether it has quota left. For the event loop's thread, but where a
 * comment says otherwise. */
#pragma once

#include "server/metrics.h"
#include "server/quota.h"

typedef struct accounts accounts;
/* One key's. It lasts as long as they all do. */
typedef struct account account;

/* `folder` is that of the keys' database, in which usage is then saved within a second; or NULL. */
accounts *accounts_new(const char *folder, ingle_error *error);
/* Saves what is left. */
void accounts_free(accounts *self);

/* Any thread may call these two. The second needs a database, and waits for it. */
const char *accounts_folder(const accounts *self);
bool accounts_save(accounts *self);

/* A list of the keys that the caller may see: only its own, if the database's and no admin's. */
const key_metrics *accounts_metrics(accounts *self, const caller *who);

/* Counts a request, which is under way until account_leave; or refuses it, with NULL. */
account *accounts_admit(accounts *self, const caller *who, standing *left, failure *problem);
void account_charge(account *self, const key_usage *usage);
void account_leave(account *self);
/* Whether the caller holds less than an even part of something of which there is `total`, divided
 * between it and the other keys that have requests under way. */
bool accounts_is_below_share(const accounts *self, const caller *who, uint64_t held,
                             uint64_t total);
