/* What each key uses, and whether it has quota left. For the event loop's thread, but where a
 * comment says otherwise. */
#pragma once

#include "server/key_db.h"
#include "server/metrics.h"
#include "server/quota.h"

typedef struct accounts accounts;
/* One key's. It lasts as long as they all do. */
typedef struct account account;

/* `folder` is that of the keys' database, in which usage is then saved within a second; or NULL.
 * `reader` is borrowed. It has that database open already, so no other can lock it out. */
accounts *accounts_new(const char *folder, key_db *reader, ingle_error *error);
/* Saves what is left. */
void accounts_free(accounts *self);

/* Any thread may call these two. The second needs a database, and waits for it. */
const char *accounts_folder(const accounts *self);
bool accounts_save(accounts *self);

/* A list of the keys that the caller may see: only its own, if the database's and no admin's. */
const key_metrics *accounts_metrics(accounts *self, const caller *who);

/* Counts a request, which is under way until account_leave; or refuses it, with NULL. One that is
 * free needs no quota and takes none, but is under way like any other. */
account *accounts_admit(accounts *self, const caller *who, bool is_free, standing *left,
                        failure *problem);
void account_charge(account *self, const key_usage *usage);
void account_leave(account *self);
/* Whether the caller holds less than an even part of something of which there is `total`, divided
 * between it and the other keys that have requests under way. */
bool accounts_is_below_share(const accounts *self, const caller *who, uint64_t held,
                             uint64_t total);
