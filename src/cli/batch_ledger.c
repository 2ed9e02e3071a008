#include "cli/batch_ledger.h"

#include "base/memory.h"

#include <sqlite3.h>
#include <string.h>

enum { ADD, NEXT, REMOVE, ADD_ID, STATEMENTS };

struct batch_ledger {
    sqlite3 *database;
    sqlite3_stmt *statements[STATEMENTS];
    int failure; /* SQLite's first */
};

batch_ledger *batch_ledger_new(ingle_error *error) {
    static const char setup[] = "PRAGMA journal_mode = OFF; PRAGMA cache_size = -128; BEGIN;"
                                "CREATE TABLE entries (number INTEGER PRIMARY KEY, entry BLOB);"
                                "CREATE TABLE ids (digest INTEGER PRIMARY KEY)";
    static const char *const texts[] = {
        [ADD] = "INSERT OR IGNORE INTO entries VALUES (?, ?)",
        [NEXT] = "SELECT entry FROM entries WHERE number >= ? ORDER BY number LIMIT 1",
        [REMOVE] = "DELETE FROM entries WHERE number = ?",
        [ADD_ID] = "INSERT OR IGNORE INTO ids VALUES (?)",
    };
    batch_ledger *self = mem_array(1, sizeof *self);
    if (!self) {
        (void)error_memory(error);
        return NULL;
    }
    /* One with no name has a file only once its cache is full, and that is deleted at once. */
    if (!(self->failure = sqlite3_open("", &self->database)))
        self->failure = sqlite3_exec(self->database, setup, NULL, NULL, NULL);
    for (size_t i = 0; !self->failure && i < STATEMENTS; i++)
        self->failure =
            sqlite3_prepare_v2(self->database, texts[i], -1, &self->statements[i], NULL);
    if (batch_ledger_check(self, error))
        return self;
    batch_ledger_free(self);
    return NULL;
}

void batch_ledger_free(batch_ledger *self) {
    if (!self)
        return;
    for (size_t i = 0; i < STATEMENTS; i++)
        sqlite3_finalize(self->statements[i]);
    sqlite3_close(self->database);
    free(self);
}

bool batch_ledger_check(const batch_ledger *self, ingle_error *error) {
    return !self->failure ||
           error_set(error, INGLE_ERROR_IO,
                     "cannot keep a temporary file: %s; set TMPDIR to a folder that has room",
                     sqlite3_errstr(self->failure));
}

/* Whether it has found a row, which goes into `found`; or else changed one. */
static bool run(batch_ledger *self, int which, uint64_t key, batch_entry *found) {
    if (self->failure)
        return false;
    sqlite3_stmt *statement = self->statements[which];
    sqlite3_bind_int64(statement, 1, (int64_t)key);
    int result = sqlite3_step(statement);
    const void *row = found && result == SQLITE_ROW ? sqlite3_column_blob(statement, 0) : NULL;
    if (row)
        memcpy(found, row, sizeof *found);
    else if (result != SQLITE_DONE)
        self->failure = result;
    sqlite3_reset(statement);
    return found ? row != NULL : !self->failure && sqlite3_changes(self->database) > 0;
}

bool batch_ledger_add(batch_ledger *self, const batch_entry *entry) {
    sqlite3_bind_blob(self->statements[ADD], 2, entry, sizeof *entry, SQLITE_STATIC);
    return run(self, ADD, entry->number, NULL);
}

bool batch_ledger_next(batch_ledger *self, uint64_t number, batch_entry *entry) {
    return run(self, NEXT, number, entry);
}

bool batch_ledger_find(batch_ledger *self, uint64_t number, batch_entry *entry) {
    return batch_ledger_next(self, number, entry) && entry->number == number;
}

void batch_ledger_remove(batch_ledger *self, uint64_t number) {
    run(self, REMOVE, number, NULL);
}

bool batch_ledger_add_id(batch_ledger *self, uint64_t digest) {
    return run(self, ADD_ID, digest, NULL);
}
