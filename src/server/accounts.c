/* A charge stays in memory until a thread has saved it, in a numbered batch. The database has the
 * number of the last, so what a key has used is what the database says, with every charge of no
 * batch or a later one. That holds at every moment, and between servers that share a database. */
#include "server/accounts.h"

#include "base/memory.h"
#include "base/system.h"
#include "base/thread.h"
#include "base/utf8.h"
#include "server/log.h"

#include <string.h>
#include <sys/queue.h>
#include <time.h>

enum { PAUSE_MS = 100, PAUSE_AFTER_FAULT_MS = 500, MANY_CHARGES = 4 * QUOTA_MINUTE };

typedef struct charge {
    const account *payer;
    int64_t second;
    int64_t batch; /* that is being saved, or 0 */
    key_usage usage;
} charge;

struct account {
    accounts *owner;
    uint64_t id;
    key_metrics counts;
    charge *charges; /* oldest first */
    size_t charge_count, charge_capacity;
    LIST_ENTRY(account) link;
};

struct accounts {
    /* For the charges, and for additions to the list. Its holder never waits for the disk. */
    pthread_mutex_t lock;
    pthread_mutex_t saving; /* for `writer`, `batch` and `has_failed` */
    pthread_cond_t changed;
    LIST_HEAD(, account) all;
    /* The rest is for a database. */
    char *folder;
    key_db *reader, *writer;
    int64_t server, batch;
    pthread_t saver;
    bool has_saver, has_charges, has_failed, is_closing;
};

static int64_t tokens_of(const key_usage *usage) {
    return usage->prompt_tokens + usage->generated_tokens;
}

/* ---- Saving ---------------------------------------------------------------------------------- */

/* Numbers the charges, and copies them (free). NULL if memory runs out. */
static charge *open_batch(accounts *self, size_t *count) {
    account *each;
    LIST_FOREACH(each, &self->all, link) {
        *count += each->charge_count;
    }
    charge *copies = mem_array(*count, sizeof *copies), *next = copies;
    self->batch++;
    self->has_charges = false;
    LIST_FOREACH(each, &self->all, link) {
        for (size_t i = 0; copies && i < each->charge_count; i++) {
            each->charges[i].batch = self->batch;
            *next++ = each->charges[i];
        }
    }
    return copies;
}

static void close_batch(accounts *self, bool is_saved) {
    account *each;
    LIST_FOREACH(each, &self->all, link) {
        size_t kept = 0;
        for (size_t i = 0; i < each->charge_count; i++)
            if (!is_saved || !each->charges[i].batch) {
                each->charges[i].batch = 0;
                each->charges[kept++] = each->charges[i];
            }
        each->charge_count = kept;
        self->has_charges |= kept > 0;
    }
    pthread_cond_signal(&self->changed);
}

static bool write_batch(accounts *self, const charge *charges, size_t count, ingle_error *error) {
    key_db *db = self->writer;
    int64_t now = time(NULL);
    key_db_begin(db, true);
    for (const charge *each = charges; each < charges + count; each++) {
        const key_metrics *payer = &each->payer->counts;
        const key_usage *used = &each->usage;
        key_db_run(db,
                   "INSERT INTO usage VALUES(?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8) ON CONFLICT(id, day)"
                   " DO UPDATE SET requests = requests + ?4, prompt_tokens = prompt_tokens + ?5,"
                   " cached_tokens = cached_tokens + ?6, generated_tokens = generated_tokens + ?7,"
                   " last_used_at = max(last_used_at, ?8)",
                   "titiiiii", payer->id.text, each->second / KEYS_DAY_SECONDS, payer->name,
                   used->requests, used->prompt_tokens, used->cached_tokens, used->generated_tokens,
                   each->second);
        key_db_run(db,
                   "INSERT INTO recent VALUES(?1, ?2, ?3, ?4) ON CONFLICT(id, second)"
                   " DO UPDATE SET requests = requests + ?3, tokens = tokens + ?4",
                   "tiii", payer->id.text, each->second, used->requests, tokens_of(used));
    }
    key_db_run(db, "DELETE FROM recent WHERE second <= ?", "i", now - QUOTA_MINUTE);
    key_db_run(db, "DELETE FROM batches WHERE time < ?", "i", now - KEYS_DAY_SECONDS);
    key_db_run(db, "REPLACE INTO batches VALUES(?, ?, ?)", "iii", self->server, self->batch, now);
    return key_db_end(db, true, error);
}

bool accounts_save(accounts *self) {
    pthread_mutex_lock(&self->saving);
    pthread_mutex_lock(&self->lock);
    size_t count = 0;
    charge *charges = open_batch(self, &count);
    pthread_mutex_unlock(&self->lock);
    ingle_error error;
    bool ok =
        charges ? count == 0 || write_batch(self, charges, count, &error) : error_memory(&error);
    free(charges);
    pthread_mutex_lock(&self->lock);
    close_batch(self, ok);
    pthread_mutex_unlock(&self->lock);
    if (!ok && !self->has_failed)
        log_line(LOG_ERROR, "usage is counted in memory until it can be saved: %s", error.message);
    else if (ok && self->has_failed)
        log_line(LOG_INFO, "usage is being saved again");
    self->has_failed = !ok;
    pthread_mutex_unlock(&self->saving);
    return ok;
}

static void *keep_saving(void *argument) {
    accounts *self = argument;
    for (bool is_last = false; !is_last;) {
        pthread_mutex_lock(&self->lock);
        while (!self->has_charges && !self->is_closing)
            pthread_cond_wait(&self->changed, &self->lock);
        is_last = self->is_closing;
        pthread_mutex_unlock(&self->lock);
        long pause_ms = accounts_save(self) ? PAUSE_MS : PAUSE_AFTER_FAULT_MS;
        if (!is_last)
            nanosleep(&(struct timespec){.tv_nsec = pause_ms * 1000000}, NULL);
    }
    return NULL;
}

/* ---- All of them ----------------------------------------------------------------------------- */

static bool open_database(accounts *self, const char *folder, ingle_error *error) {
    self->server = (int64_t)system_random();
    if (!(self->folder = mem_string(folder)) || !(self->writer = key_db_new(folder, KEY_DB_CHARGE)))
        return error_memory(error);
    self->has_saver = thread_start(&self->saver, keep_saving, self) == 0;
    return self->has_saver ||
           error_set(error, INGLE_ERROR_MEMORY, "cannot start the thread that saves usage");
}

accounts *accounts_new(const char *folder, key_db *reader, ingle_error *error) {
    accounts *self = mem_array(1, sizeof *self);
    if (!self) {
        (void)error_memory(error);
        return NULL;
    }
    *self = (accounts){PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER,
                       PTHREAD_COND_INITIALIZER, .reader = reader};
    if (!folder || open_database(self, folder, error))
        return self;
    accounts_free(self);
    return NULL;
}

void accounts_free(accounts *self) {
    if (!self)
        return;
    pthread_mutex_lock(&self->lock);
    self->is_closing = true;
    pthread_cond_signal(&self->changed);
    pthread_mutex_unlock(&self->lock);
    if (self->has_saver)
        pthread_join(self->saver, NULL);
    for (account *each = LIST_FIRST(&self->all), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        free(each->charges);
        free(each);
    }
    key_db_free(self->writer);
    free(self->folder);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->saving);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

const char *accounts_folder(const accounts *self) {
    return self->folder;
}

bool accounts_is_below_share(const accounts *self, const caller *who, uint64_t held,
                             uint64_t total) {
    uint64_t keys = 1;
    const account *each;
    LIST_FOREACH(each, &self->all, link) {
        keys += each->counts.under_way > 0 && each->id != who->id;
    }
    return keys > 1 && held * keys < total;
}

const key_metrics *accounts_metrics(accounts *self, const caller *who) {
    const key_metrics *first = NULL;
    account *each;
    LIST_FOREACH(each, &self->all, link) {
        if (who->is_admin || !who->is_in_database || each->id == who->id) {
            each->counts.next = first;
            first = &each->counts;
        }
    }
    return first;
}

/* ---- One key's ------------------------------------------------------------------------------- */

/* While nothing can be saved, only the day matters of what is over a minute old. */
static void merge_old_charges(account *self, int64_t now) {
    size_t kept = 1;
    for (size_t i = 1; i < self->charge_count; i++) {
        charge *last = &self->charges[kept - 1], *each = &self->charges[i];
        if (each->second <= now - QUOTA_MINUTE && each->batch == last->batch &&
            each->second / KEYS_DAY_SECONDS == last->second / KEYS_DAY_SECONDS)
            key_usage_add(&last->usage, &each->usage);
        else
            self->charges[kept++] = *each;
    }
    self->charge_count = kept;
}

void account_charge(account *self, const key_usage *usage) {
    accounts *owner = self->owner;
    key_usage_add(&self->counts.usage, usage);
    if (!owner->folder)
        return;
    int64_t now = time(NULL);
    pthread_mutex_lock(&owner->lock);
    if (self->charge_count >= MANY_CHARGES)
        merge_old_charges(self, now);
    charge *last = self->charge_count ? &self->charges[self->charge_count - 1] : NULL;
    if (last && last->second == now && !last->batch)
        key_usage_add(&last->usage, usage);
    else if (MEM_GROW(self->charges, self->charge_capacity, self->charge_count + 1))
        self->charges[self->charge_count++] = (charge){self, now, 0, *usage};
    owner->has_charges = true;
    pthread_cond_signal(&owner->changed);
    pthread_mutex_unlock(&owner->lock);
}

void account_leave(account *self) {
    self->counts.under_way--;
}

static account *find_account(accounts *self, const caller *who) {
    account *own = LIST_FIRST(&self->all);
    while (own && own->id != who->id)
        own = LIST_NEXT(own, link);
    if (own || !(own = mem_array(1, sizeof *own)))
        return own;
    *own = (account){self, who->id, .counts.id = keys_format_id(who->id)};
    memcpy(own->counts.name, who->name, utf8_valid_size(who->name, strlen(who->name)));
    pthread_mutex_lock(&self->lock);
    LIST_INSERT_HEAD(&self->all, own, link);
    pthread_mutex_unlock(&self->lock);
    return own;
}

/* The lock keeps a batch in memory that is saved only after the database has been read. */
static bool read_spending(accounts *self, const account *own, spending *used, failure *problem) {
    key_db *db = self->reader;
    const char *id = own->counts.id.text;
    pthread_mutex_lock(&self->lock);
    key_db_begin(db, false);
    int64_t saved = key_db_run(db, "SELECT batch FROM batches WHERE server = ?", "i", self->server)
                        ? key_db_integer(db, 0)
                        : 0;
    for (bool has_row =
             key_db_run(db, "SELECT second, requests, tokens FROM recent WHERE id = ?", "t", id);
         has_row; has_row = key_db_next(db))
        spending_add_second(used, key_db_integer(db, 0), key_db_integer(db, 1),
                            key_db_integer(db, 2));
    for (bool has_row = key_db_run(
             db,
             "SELECT day, prompt_tokens + generated_tokens FROM usage WHERE id = ? AND day >= ?",
             "ti", id, used->now.month);
         has_row; has_row = key_db_next(db))
        spending_add_day(used, key_db_integer(db, 0), key_db_integer(db, 1));
    bool ok = key_db_end(db, true, &problem->error);
    for (size_t i = 0; i < own->charge_count; i++) {
        const charge *each = &own->charges[i];
        if (each->batch && each->batch <= saved)
            continue;
        spending_add_second(used, each->second, each->usage.requests, tokens_of(&each->usage));
        spending_add_day(used, each->second / KEYS_DAY_SECONDS, tokens_of(&each->usage));
    }
    pthread_mutex_unlock(&self->lock);
    if (!ok)
        failure_write(problem, 503, "keys_unavailable", NULL);
    return ok;
}

account *accounts_admit(accounts *self, const caller *who, bool is_free, standing *left,
                        failure *problem) {
    account *own = find_account(self, who);
    if (!own) {
        (void)failure_memory(problem);
        return NULL;
    }
    spending used = {keys_calendar(time(NULL)), .under_way = own->counts.under_way};
    caller judged = *who;
    bool has_quota = false;
    for (size_t i = 0; i < LIMIT_MAX_CONCURRENT; i++) {
        if (is_free)
            judged.limits.most[i] = 0;
        has_quota |= judged.limits.most[i] > 0;
    }
    if (has_quota && !read_spending(self, own, &used, problem))
        return NULL;
    if (!quota_check(&judged, &used, left, problem)) {
        own->counts.refused++;
        return NULL;
    }
    own->counts.under_way++;
    if (!is_free)
        account_charge(own, &(key_usage){.requests = 1});
    return own;
}
