#include "server/key_admin.h"

#include "base/memory.h"
#include "server/fields.h"
#include "server/key_settings.h"

#include <openssl/rand.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#define SECRET_PREFIX "ingle-"

enum { SECRET_BYTES = 24, HINT_DIGITS = 4 };

/* ?1 is the time, ?2 today, and ?3 the first day of the month. */
#define SELECT_KEYS                                                                                \
    "SELECT id, name, hint, admin, CASE WHEN revoked_at IS NOT NULL THEN 'revoked'"                \
    " WHEN expires_at <= ?1 THEN 'expired' ELSE 'active' END AS status, created_at, expires_at,"   \
    " revoked_at, (SELECT last_used_at FROM usage WHERE id = keys.id ORDER BY day DESC)"           \
    " AS last_used_at, requests_per_minute, tokens_per_minute, tokens_per_day, tokens_per_month,"  \
    " max_concurrent, models, (SELECT ifnull(sum(prompt_tokens + generated_tokens), 0) FROM usage" \
    " WHERE id = keys.id AND day = ?2) AS tokens_today,"                                           \
    " (SELECT ifnull(sum(prompt_tokens + generated_tokens), 0) FROM usage"                         \
    " WHERE id = keys.id AND day BETWEEN ?3 AND ?2) AS tokens_this_month FROM keys"

typedef struct task {
    const key_order *order;
    key_db *db;
    key_calendar now;
    short_string id;      /* of the key that is meant */
    json_object *columns; /* to set */
    char secret[sizeof SECRET_PREFIX + 2 * (size_t)SECRET_BYTES];
    failure *problem;
} task;

/* ---- Reading --------------------------------------------------------------------------------- */

static json_object *split_models(const char *names) {
    json_object *list = json_object_new_array();
    for (const char *rest = names; list && *rest; rest += *rest == ',') {
        size_t size = strcspn(rest, ",");
        if (!json_append(list, json_object_new_string_len(rest, (int)size))) {
            json_object_put(list);
            return NULL;
        }
        rest += size;
    }
    return list;
}

/* Gives their types to the columns that SQL has none for. */
static bool mend_types(json_object *row) {
    json_object *admin = json_get(row, "admin"), *changes = NULL;
    const char *models = json_get_string(row, "models"), *text = json_get_string(row, "changes");
    return (!admin ||
            json_put(row, "admin", json_object_new_boolean(json_object_get_boolean(admin)))) &&
           (!models || json_put(row, "models", split_models(models))) &&
           (!text || !json_parse(text, strlen(text), JSON_STRICT, &changes, NULL) ||
            json_put(row, "changes", changes));
}

static json_object *checked(task *self, json_object *value, bool ok) {
    if (value && ok)
        return value;
    json_object_put(value);
    (void)failure_memory(self->problem);
    return NULL;
}

static json_object *take_row(task *self) {
    json_object *row = key_db_row(self->db);
    return checked(self, row, mend_types(row));
}

static json_object *take_rows(task *self, bool has_row) {
    json_object *list = json_object_new_object();
    bool ok =
        json_put_string(list, "object", "list") && json_put(list, "data", json_object_new_array());
    for (; ok && has_row; has_row = key_db_next(self->db))
        ok = json_append(json_get(list, "data"), take_row(self));
    return checked(self, list, ok);
}

/* A secret that was given by mistake must not be repeated. */
static bool refuse_missing(task *self) {
    const char *key = self->order->key;
    if (string_starts_with(key, SECRET_PREFIX) && strlen(key) + 1 == sizeof self->secret)
        return failure_set(self->problem, 404, "key_not_found",
                           "give the key's name or id, not its secret; the list shows how each "
                           "secret begins");
    return failure_set(self->problem, 404, "key_not_found",
                       "there is no key with the name or the id '%.100s'", key);
}

/* A name means the key that has it now, or else the last that had it. */
static bool find_key(task *self, bool *is_revoked) {
    if (!key_db_run(self->db,
                    "SELECT id, revoked_at IS NOT NULL FROM keys WHERE id = ?1 OR name = ?1"
                    " ORDER BY 2, rowid DESC",
                    "t", self->order->key))
        return false;
    snprintf(self->id.text, sizeof self->id.text, "%s", key_db_text(self->db, 0));
    *is_revoked = key_db_integer(self->db, 1);
    return true;
}

static json_object *show_key(task *self) {
    const key_calendar *now = &self->now;
    if (!key_db_run(self->db, SELECT_KEYS " WHERE id = ?4", "iiit", now->second, now->day,
                    now->month, self->id.text))
        return NULL;
    json_object *key = take_row(self);
    return checked(self, key, !*self->secret || json_put_string(key, "key", self->secret));
}

static bool put_day(json_object *object, const char *name, int64_t day) {
    short_string date = keys_format_time(day * KEYS_DAY_SECONDS);
    date.text[strcspn(date.text, "T")] = '\0';
    return json_put_string(object, name, date.text);
}

static json_object *show_usage(task *self) {
    const char *key = self->order->key;
    int64_t last = self->now.day, first = last - self->order->count + 1;
    if (key && !find_key(self, &(bool){0}) &&
        !key_db_run(self->db, "SELECT 1 FROM usage WHERE id = ?1 OR name = ?1", "t", key)) {
        refuse_missing(self);
        return NULL;
    }
    json_object *list = take_rows(
        self,
        key_db_run(self->db,
                   "SELECT date(day * 86400, 'unixepoch') AS day, id, name, requests,"
                   " prompt_tokens, cached_tokens, generated_tokens,"
                   " prompt_tokens + generated_tokens AS total_tokens FROM usage"
                   " WHERE usage.day BETWEEN ?1 AND ?2 AND (?3 IS NULL OR id = ?3 OR name = ?3)"
                   " ORDER BY usage.day, name, id",
                   "iit", first, last, key));
    return checked(self, list, put_day(list, "from", first) && put_day(list, "to", last));
}

/* ---- Changing -------------------------------------------------------------------------------- */

static bool draw(task *self, void *bytes, size_t size) {
    return RAND_bytes(bytes, (int)size) == 1 ||
           failure_set(self->problem, 500, "no_randomness", "the system gave no random bytes");
}

static bool give_secret(task *self) {
    unsigned char bytes[SECRET_BYTES];
    if (!draw(self, bytes, sizeof bytes))
        return false;
    char *digits = stpcpy(self->secret, SECRET_PREFIX);
    for (size_t i = 0; i < sizeof bytes; i++)
        snprintf(digits + 2 * i, 3, "%02x", bytes[i]);
    char hint[sizeof SECRET_PREFIX + HINT_DIGITS] = "", digest[KEYS_DIGEST_DIGITS + 1];
    memcpy(hint, self->secret, sizeof hint - 1);
    if (!keys_digest(self->secret, digest))
        return failure_memory(self->problem);
    key_db_run(self->db, "UPDATE keys SET digest = ?, hint = ? WHERE id = ?", "ttt", digest, hint,
               self->id.text);
    return true;
}

static bool add_key(task *self) {
    const char *name = self->order->key;
    json_object *expiry = json_get(self->columns, "expires_at");
    bool is_revoked;
    uint64_t random[2];
    if (expiry && json_object_get_int64(expiry) <= self->now.second)
        return failure_invalid(self->problem, "expires", "is in the past: %s",
                               keys_format_time(json_object_get_int64(expiry)).text);
    if (find_key(self, &is_revoked) && !is_revoked)
        return failure_set(self->problem, 409, "name_taken",
                           "there is a key named '%s' already; rotate it for a new secret, or "
                           "revoke it first",
                           name);
    if (!draw(self, random, sizeof random))
        return false;
    self->id = keys_format_id(random[0] | 1);
    key_db_run(self->db, "INSERT INTO keys(id, name, scope, created_at) VALUES(?, ?, ?, ?)", "ttii",
               self->id.text, name, (int64_t)(random[1] | 1), self->now.second);
    return true;
}

/* The names are key_settings_read's own. */
static void set_columns(task *self) {
    json_object_object_foreach(self->columns, name, value) {
        char sql[96];
        snprintf(sql, sizeof sql, "UPDATE keys SET %s = ? WHERE id = ?", name);
        if (value && !json_object_is_type(value, json_type_string))
            key_db_run(self->db, sql, "it", json_object_get_int64(value), self->id.text);
        else
            key_db_run(self->db, sql, "tt", json_object_get_string(value), self->id.text);
    }
}

static bool audit(task *self) {
    static const char *const actions[] = {"create", "set", "rotate", "revoke"};
    const char *changes = mend_types(self->columns) ? field_json(self->columns) : NULL;
    key_db_run(self->db, "INSERT INTO audit SELECT ?, ?, ?, id, name, ? FROM keys WHERE id = ?",
               "itttt", self->now.second, self->order->actor, actions[self->order->action], changes,
               self->id.text);
    return changes || failure_memory(self->problem);
}

static bool change_key(task *self) {
    key_action action = self->order->action;
    bool is_revoked = false;
    if (action == KEY_CREATE ? !add_key(self)
                             : !find_key(self, &is_revoked) && !refuse_missing(self))
        return false;
    if (is_revoked)
        return action == KEY_REVOKE ||
               failure_set(self->problem, 409, "key_revoked",
                           "the key '%s' has been revoked, which is for good; create another",
                           self->order->key);
    if (action == KEY_REVOKE)
        key_db_run(self->db, "UPDATE keys SET revoked_at = ? WHERE id = ?", "it", self->now.second,
                   self->id.text);
    set_columns(self);
    return ((action != KEY_CREATE && action != KEY_ROTATE) || give_secret(self)) && audit(self);
}

/* ---- An order -------------------------------------------------------------------------------- */

static json_object *carry_out(task *self) {
    const key_calendar *now = &self->now;
    switch (self->order->action) {
    case KEY_LIST:
        return take_rows(self, key_db_run(self->db, SELECT_KEYS " ORDER BY rowid", "iii",
                                          now->second, now->day, now->month));
    case KEY_AUDIT:
        return take_rows(self,
                         key_db_run(self->db, "SELECT * FROM audit ORDER BY rowid DESC LIMIT ?",
                                    "i", (int64_t)self->order->count));
    case KEY_USAGE:
        return show_usage(self);
    case KEY_SHOW:
        return find_key(self, &(bool){0}) || refuse_missing(self) ? show_key(self) : NULL;
    default:
        return change_key(self) ? show_key(self) : NULL;
    }
}

static bool check_order(task *self) {
    const key_order *order = self->order;
    if ((order->action == KEY_CREATE && !key_settings_check_name(order->key, self->problem)) ||
        (order->settings &&
         !key_settings_read(order->settings, self->now.second, self->columns, self->problem)))
        return false;
    return order->action != KEY_SET || json_object_object_length(self->columns) > 0 ||
           failure_set(self->problem, 400, "invalid_value", "give at least one setting to change");
}

json_object *key_admin_run(const char *folder, const key_order *order, failure *problem) {
    task self = {order, key_db_new(folder, KEY_DB_CHANGE), keys_calendar(time(NULL)),
                 .columns = json_object_new_object(), .problem = problem};
    json_object *result = NULL;
    if (self.db && self.columns ? check_order(&self) : failure_memory(problem)) {
        key_db_begin(self.db, order->action <= KEY_REVOKE);
        result = carry_out(&self);
        if (!key_db_end(self.db, result != NULL, &problem->error)) {
            failure_write(problem, 500, "keys_unavailable", NULL);
            json_object_put(result);
            result = NULL;
        }
    }
    json_object_put(self.columns);
    key_db_free(self.db);
    return result;
}
