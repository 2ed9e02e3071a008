/* The SQLite database of keys, their usage and the audit log. Any number of processes may have it
 * open. A key_db belongs to one thread at a time.
 *
 * All work lies between key_db_begin and key_db_end. After a fault, queries find nothing and change
 * nothing, so callers check once, at the end. */
#pragma once

#include "base/json.h"

typedef enum key_db_use {
    KEY_DB_CHANGE, /* makes the database if there is none; a change survives a loss of power */
    KEY_DB_CHARGE, /* a change survives the process, and seldom waits for the disk */
    KEY_DB_READ,   /* waits for no writer and no sync */
} key_db_use;

typedef struct key_db key_db;

/* $INGLE_HOME, or ingle's part of the user's data folder (free). */
char *key_db_folder(ingle_error *error);
/* Opens nothing yet. NULL if memory runs out. */
key_db *key_db_new(const char *folder, key_db_use use);
/* Also takes NULL. */
void key_db_free(key_db *self);

/* Takes the file that has the database's name now. If there is none, it is as if it were empty. */
void key_db_begin(key_db *self, bool writes);
/* Commits if `keeps`, or else rolls back. False only for a fault of the database. */
bool key_db_end(key_db *self, bool keeps, ingle_error *error);

/* Runs a statement as far as its first row, and returns whether it has one. `types` has a letter
 * for each value: i for int64_t, and t for text or NULL. */
bool key_db_run(key_db *self, const char *sql, const char *types, ...);
bool key_db_next(key_db *self);
/* Of the row at hand. NULL is 0, or "". */
int64_t key_db_integer(const key_db *self, int column);
const char *key_db_text(const key_db *self, int column);
/* With a member for each column (json_object_put). NULL, as a fault, if memory runs out. */
json_object *key_db_row(key_db *self);
