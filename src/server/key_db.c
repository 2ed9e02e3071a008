/* The database has a write-ahead log, so a reader never waits for a writer. */
#include "server/key_db.h"

#include "base/file.h"
#include "base/memory.h"
#include "server/private_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <sqlite3.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SCHEMA_VERSION = 1, CHANGE_PATIENCE_MS = 60000, CHARGE_PATIENCE_MS = 2000 };

/* Times are Unix seconds, and days count from 1970 in UTC. A limit of NULL is none. A key's `scope`
 * is random, so that no key of any database has had it before. `usage` also has the keys of files.
 * `recent` is the last minute's usage. `batches` has the last batch that each server has saved. */
static const char schema[] =
    "CREATE TABLE keys(id TEXT NOT NULL UNIQUE, name TEXT NOT NULL COLLATE NOCASE,"
    " scope INTEGER NOT NULL UNIQUE, digest TEXT UNIQUE, hint TEXT,"
    " admin INTEGER NOT NULL DEFAULT 0, created_at INTEGER NOT NULL, expires_at INTEGER,"
    " revoked_at INTEGER, requests_per_minute INTEGER, tokens_per_minute INTEGER,"
    " tokens_per_day INTEGER, tokens_per_month INTEGER, max_concurrent INTEGER, models TEXT);"
    "CREATE UNIQUE INDEX names ON keys(name) WHERE revoked_at IS NULL;"
    "CREATE TABLE usage(id TEXT, day INTEGER, name TEXT COLLATE NOCASE, requests INTEGER,"
    " prompt_tokens INTEGER, cached_tokens INTEGER, generated_tokens INTEGER, last_used_at INTEGER,"
    " PRIMARY KEY(id, day)) WITHOUT ROWID;"
    "CREATE TABLE recent(id TEXT, second INTEGER, requests INTEGER, tokens INTEGER,"
    " PRIMARY KEY(id, second)) WITHOUT ROWID;"
    "CREATE TABLE batches(server INTEGER PRIMARY KEY, batch INTEGER, time INTEGER);"
    "CREATE TABLE audit(time INTEGER, actor TEXT, action TEXT, id TEXT, name TEXT, changes TEXT);"
    "PRAGMA user_version = 1;";

static const char *const file_names[] = {"keys.db", "keys.db-wal", "keys.db-shm"};

struct key_db {
    key_db_use use;
    char *folder, *paths[COUNT_OF(file_names)];
    sqlite3 *handle;    /* or NULL */
    struct stat opened; /* the file that it has */
    sqlite3_stmt *statement;
    bool is_ready, writes; /* of the transaction */
    ingle_error fault;
};

char *key_db_folder(ingle_error *error) {
    const char *own = getenv("INGLE_HOME"), *data = getenv("XDG_DATA_HOME"), *home = getenv("HOME");
    bool has_home = home && *home;
    char *folder;
    if (own && *own) {
        bool is_in_home = has_home && string_starts_with(own, "~/"); /* as no shell expanded it */
        folder = string_format("%s%s", is_in_home ? home : "", own + is_in_home);
    } else if (data && *data == '/') {
        folder = file_join(data, "ingle");
    } else if (has_home) {
        folder = file_join(home, ".local/share/ingle");
    } else {
        error_write(error, INGLE_ERROR_NOT_FOUND, "set INGLE_HOME to a folder for the keys");
        return NULL;
    }
    if (!folder)
        (void)error_memory(error);
    return folder;
}

key_db *key_db_new(const char *folder, key_db_use use) {
    key_db *self = mem_array(1, sizeof *self);
    if (!self)
        return NULL;
    self->use = use;
    bool ok = (self->folder = string_format("%s%s", *folder == '/' ? "" : "./", folder)) != NULL;
    for (size_t i = 0; ok && i < COUNT_OF(file_names); i++)
        ok = (self->paths[i] = file_join(self->folder, file_names[i])) != NULL;
    if (ok)
        return self;
    key_db_free(self);
    return NULL;
}

static void disconnect(key_db *self) {
    for (sqlite3_stmt *each; self->handle && (each = sqlite3_next_stmt(self->handle, NULL));)
        sqlite3_finalize(each);
    sqlite3_close(self->handle);
    self->handle = NULL;
    self->statement = NULL;
}

void key_db_free(key_db *self) {
    if (!self)
        return;
    disconnect(self);
    for (size_t i = 0; i < COUNT_OF(file_names); i++)
        free(self->paths[i]);
    free(self->folder);
    free(self);
}

/* ---- Statements ------------------------------------------------------------------------------ */

static bool check(key_db *self, int result) {
    if (result == SQLITE_OK || result == SQLITE_ROW || result == SQLITE_DONE)
        return true;
    int number = result == SQLITE_IOERR || result == SQLITE_CANTOPEN ? errno : 0;
    if (!self->fault.status)
        error_write(&self->fault, INGLE_ERROR_IO, "cannot use %s: %s%s%s", self->paths[0],
                    sqlite3_errmsg(self->handle), number ? ": " : "",
                    number ? strerror(number) : "");
    return self->is_ready = false;
}

static bool execute(key_db *self, const char *sql) {
    return check(self, sqlite3_exec(self->handle, sql, NULL, NULL, NULL));
}

bool key_db_next(key_db *self) {
    if (!self->is_ready)
        return false;
    int result = sqlite3_step(self->statement);
    return check(self, result) && result == SQLITE_ROW;
}

/* A statement is kept for its next use. */
static bool prepare(key_db *self, const char *sql) {
    sqlite3_reset(self->statement);
    for (self->statement = NULL;
         (self->statement = sqlite3_next_stmt(self->handle, self->statement));)
        if (strcmp(sqlite3_sql(self->statement), sql) == 0)
            return true;
    return check(self, sqlite3_prepare_v2(self->handle, sql, -1, &self->statement, NULL));
}

bool key_db_run(key_db *self, const char *sql, const char *types, ...) {
    if (!self->is_ready || !prepare(self, sql))
        return false;
    va_list values;
    va_start(values, types);
    for (int i = 0; types[i]; i++)
        check(self, types[i] == 'i'
                        ? sqlite3_bind_int64(self->statement, i + 1, va_arg(values, int64_t))
                        : sqlite3_bind_text(self->statement, i + 1, va_arg(values, const char *),
                                            -1, SQLITE_TRANSIENT));
    va_end(values);
    return key_db_next(self);
}

int64_t key_db_integer(const key_db *self, int column) {
    return sqlite3_column_int64(self->statement, column);
}

const char *key_db_text(const key_db *self, int column) {
    const char *text = (const char *)sqlite3_column_text(self->statement, column);
    return text ? text : "";
}

json_object *key_db_row(key_db *self) {
    json_object *row = json_object_new_object();
    bool ok = row != NULL;
    for (int i = 0; ok && i < sqlite3_column_count(self->statement); i++) {
        const char *name = sqlite3_column_name(self->statement, i);
        int type = sqlite3_column_type(self->statement, i);
        ok =
            name && (type == SQLITE_NULL      ? json_object_object_add(row, name, NULL) == 0
                     : type == SQLITE_INTEGER ? json_put_integer(row, name, key_db_integer(self, i))
                                              : json_put_string(row, name, key_db_text(self, i)));
    }
    if (ok)
        return row;
    json_object_put(row);
    self->is_ready = error_memory(&self->fault);
    return NULL;
}

/* ---- Opening --------------------------------------------------------------------------------- */

static bool connect_to_file(key_db *self) {
    int flags = self->use == KEY_DB_READ ? SQLITE_OPEN_READONLY : SQLITE_OPEN_READWRITE;
    bool ok = check(self, sqlite3_open_v2(self->paths[0], &self->handle, flags, NULL));
    if (ok && self->use != KEY_DB_READ) {
        bool changes = self->use == KEY_DB_CHANGE;
        sqlite3_busy_timeout(self->handle, changes ? CHANGE_PATIENCE_MS : CHARGE_PATIENCE_MS);
        /* The log's index stays, so that there is room for it when the disk is full. */
        sqlite3_file_control(self->handle, "main", SQLITE_FCNTL_PERSIST_WAL, &(int){1});
        ok =
            execute(self, "PRAGMA journal_size_limit = 1000000; PRAGMA wal_autocheckpoint = 200") &&
            execute(self, changes ? "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON"
                                  : "PRAGMA synchronous = NORMAL");
    }
    if (!ok)
        disconnect(self);
    return ok;
}

/* Whether it has our tables. Any others are a fault. */
static bool has_schema(key_db *self) {
    self->is_ready = true;
    if (!key_db_run(self, "PRAGMA user_version", ""))
        return false;
    int64_t version = key_db_integer(self, 0);
    if (version > SCHEMA_VERSION)
        error_write(&self->fault, INGLE_ERROR_UNSUPPORTED,
                    "%s was written by a newer ingle (its schema has version %lld, and this one "
                    "knows %d); upgrade ingle",
                    self->paths[0], (long long)version, SCHEMA_VERSION);
    else if (version != SCHEMA_VERSION && key_db_run(self, "SELECT 1 FROM sqlite_master", ""))
        error_write(&self->fault, INGLE_ERROR_FORMAT, "%s is another program's database",
                    self->paths[0]);
    sqlite3_reset(self->statement);
    return self->is_ready = version == SCHEMA_VERSION;
}

/* SQLite gives its other files the mode and the owner of this one. What root makes belongs to the
 * folder's owner, such as a service. The log of a deleted database must not pass to the new one. */
static bool make_file(key_db *self, int folder) {
    if (!file_exists(self->paths[0])) {
        for (size_t i = 1; i < COUNT_OF(file_names); i++)
            unlink(self->paths[i]);
        int file = open(self->paths[0], O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        struct stat place;
        if (file < 0)
            (void)error_errno(&self->fault, "create", self->paths[0]);
        else if (geteuid() == 0 && fstat(folder, &place) == 0)
            (void)!fchown(file, place.st_uid, place.st_gid); /* a container may forbid it */
        if (file >= 0)
            close(file);
    }
    for (size_t i = 0; i < COUNT_OF(file_names); i++) { /* as after a copy from a backup */
        struct stat status;
        if (stat(self->paths[i], &status) == 0 && S_ISREG(status.st_mode) && status.st_mode & 077)
            chmod(self->paths[i], status.st_mode & 0700);
    }
    return !self->fault.status;
}

/* The folder is locked, as SQLite does not wait for another process that starts the log. */
static void open_or_make(key_db *self) {
    if (!private_folder_make(self->folder, &self->fault))
        return;
    int folder = open(self->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0) {
        (void)error_errno(&self->fault, "open", self->folder);
        return;
    }
    flock(folder, LOCK_EX);
    if (make_file(self, folder) && stat(self->paths[0], &self->opened) == 0 &&
        connect_to_file(self)) {
        bool is_made = has_schema(self);
        if (!self->fault.status && execute(self, "PRAGMA journal_mode = WAL") && !is_made &&
            execute(self, "BEGIN IMMEDIATE") && execute(self, schema))
            execute(self, "COMMIT");
    }
    close(folder);
    if (self->fault.status)
        disconnect(self);
}

void key_db_begin(key_db *self, bool writes) {
    self->fault.status = INGLE_OK;
    self->writes = writes;
    struct stat now;
    bool exists = stat(self->paths[0], &now) == 0;
    if (!exists && errno != ENOENT && errno != ENOTDIR) {
        (void)error_errno(&self->fault, "open", self->paths[0]);
        return;
    }
    if (!exists || now.st_ino != self->opened.st_ino || now.st_dev != self->opened.st_dev)
        disconnect(self);
    if (!self->handle && self->use == KEY_DB_CHANGE)
        open_or_make(self);
    else if (!self->handle && exists && now.st_size > 0 && connect_to_file(self))
        self->opened = now;
    self->is_ready = self->handle != NULL;
    key_db_run(self, writes ? "BEGIN IMMEDIATE" : "BEGIN", "");
    if (self->is_ready)
        has_schema(self);
}

/* A checkpoint lets the next write use the log's room again, which a full disk may not add to. It
 * also puts a change to the keys in the one file that someone may think to copy. */
bool key_db_end(key_db *self, bool keeps, ingle_error *error) {
    if (keeps)
        key_db_run(self, "COMMIT", "");
    sqlite3_reset(self->statement);
    if (self->handle && !sqlite3_get_autocommit(self->handle))
        sqlite3_exec(self->handle, "ROLLBACK", NULL, NULL, NULL);
    if (self->handle && self->writes && self->fault.status != INGLE_ERROR_UNSUPPORTED &&
        (self->fault.status || self->use == KEY_DB_CHANGE))
        sqlite3_wal_checkpoint(self->handle, NULL);
    self->is_ready = false;
    return error_pass(&self->fault, error);
}
