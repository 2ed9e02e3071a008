/* What a run knows of each request. It lies in a temporary database, so that memory does not grow
 * with the file, and is made anew from the input and the output by every run. */
#pragma once

#include "base/error.h"

/* A line of the output. */
typedef struct batch_entry {
    uint64_t number;          /* of its request */
    uint64_t digest;          /* of the request's line */
    uint32_t model, settings; /* digests of what answered it */
    bool failed;
    uint64_t offset, size; /* in the file, without its newline */
} batch_entry;

typedef struct batch_ledger batch_ledger;

batch_ledger *batch_ledger_new(ingle_error *error);
void batch_ledger_free(batch_ledger *self);
/* The functions below give false if the database fails too. This tells whether it has. */
bool batch_ledger_check(const batch_ledger *self, ingle_error *error);

/* False if the request has one already. */
bool batch_ledger_add(batch_ledger *self, const batch_entry *entry);
/* The first entry whose number is at least this. */
bool batch_ledger_next(batch_ledger *self, uint64_t number, batch_entry *entry);
bool batch_ledger_find(batch_ledger *self, uint64_t number, batch_entry *entry);
void batch_ledger_remove(batch_ledger *self, uint64_t number);
/* Notes the digest of a custom_id. False if it has come before. */
bool batch_ledger_add_id(batch_ledger *self, uint64_t digest);
