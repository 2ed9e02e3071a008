#include "server/model_manager.h"

#include "base/memory.h"
#include "base/system.h"
#include "server/eviction.h"
#include "server/httpd.h"
#include "server/log.h"
#include "server/workers.h"

#include <stdio.h>
#include <string.h>
#include <time.h>

enum { NAMES_SHOWN = 8, RESCAN_SECONDS = 2, RESCAN_FACTOR = 50 };

/* Work for another thread, which owns it from its start until `done` is activated. */
typedef struct errand {
    worker_task task;
    struct event *done;
    bool is_running, ok;
    double seconds;
    ingle_error fault;
} errand;

struct model_manager {
    TAILQ_HEAD(, managed_model) models;
    managed_model *only;
    catalog_entry only_entry;
    bool is_only_missed; /* it has been found unusable since the last attempt to load it */
    response_store *store;
    catalog_rules rules;
    catalog known;
    TAILQ_HEAD(, model_ticket) tickets;
    uint64_t uses;
    workers *workers;
    struct event *turn, *rescan;

    errand scanning;
    catalog found;
    uint64_t scans_begun, scans_wanted;
    bool scans_beside_models; /* some were in memory when it began */

    /* One model is loaded or unloaded at a time, so that their peaks never add up. */
    errand moving;
    managed_model *mover;
    catalog_entry cargo;
    ingle_model *carried;
};

static void take_turn_soon(model_manager *self) {
    event_active(self->turn, EV_TIMEOUT, 0);
}

static void start_errand(model_manager *self, errand *work, void (*run)(void *user)) {
    work->is_running = true;
    work->seconds = -system_seconds();
    work->task = (worker_task){run, self};
    workers_add(self->workers, &work->task);
}

static void end_errand(errand *work, bool ok) {
    work->ok = ok;
    work->seconds += system_seconds();
    event_active(work->done, EV_TIMEOUT, 0);
}

/* ---- Names ----------------------------------------------------------------------------------- */

managed_model *model_manager_only(const model_manager *self) {
    return self->only;
}

managed_model *model_manager_first(const model_manager *self) {
    return TAILQ_FIRST(&self->models);
}

uint64_t model_manager_budget_bytes(const model_manager *self) {
    return self->rules.budget_bytes;
}

static managed_model *make_model(model_manager *self, const char *name) {
    managed_model *model = mem_array(1, sizeof *model + strlen(name) + 1);
    if (model) {
        memcpy(model->name, name, strlen(name) + 1);
        model->served = (served_model){NULL, model->name, time(NULL), self->store};
        model->counts.name = model->name;
    }
    return model;
}

/* Finds a model or adds it. NULL if memory runs out. */
static managed_model *place(model_manager *self, const char *name) {
    managed_model *next = model_manager_first(self);
    while (next && strcmp(next->name, name) < 0)
        next = TAILQ_NEXT(next, link);
    if (next && strcmp(next->name, name) == 0)
        return next;
    managed_model *model = make_model(self, name);
    if (model && next)
        TAILQ_INSERT_BEFORE(next, model, link);
    else if (model)
        TAILQ_INSERT_TAIL(&self->models, model, link);
    return model;
}

static void list_choices(const model_manager *self, buffer *text) {
    size_t count = 0;
    EACH_MANAGED_MODEL(each, self) {
        if (each->latest && count++ < NAMES_SHOWN)
            buffer_add_format(text, "%s%s", count > 1 ? ", " : "there are: ", each->name);
    }
    if (count > NAMES_SHOWN)
        buffer_add_format(text, " and %zu more in /v1/models", count - NAMES_SHOWN);
    if (count == 0)
        buffer_add_string(text, "there are none until `ingle pull` or `ingle link` adds one");
}

static void refuse_name(const model_manager *self, const char *name, failure *problem) {
    const catalog_entry *unfit = catalog_match(&self->known, name);
    buffer choices = {0};
    list_choices(self, &choices);
    if (!*name)
        (void)failure_invalid(problem, "model", "must name a model; %s", buffer_string(&choices));
    else if (unfit)
        error_write(&problem->error, INGLE_ERROR_NOT_FOUND, "the model '%s' is not offered: %s",
                    name, unfit->fault.message);
    else
        error_write(&problem->error, INGLE_ERROR_NOT_FOUND, "there is no model '%.200s'; %s", name,
                    buffer_string(&choices));
    if (*name)
        failure_write(problem, 404, "model_not_found", "model");
    buffer_free(&choices);
}

/* No name means the default model, or else the only one. */
managed_model *model_manager_find(const model_manager *self, const char *name, failure *problem) {
    if (self->only)
        return self->only;
    const catalog_entry *meant =
        *name ? catalog_match(&self->known, name) : catalog_find(&self->known, INGLE_DEFAULT_MODEL);
    managed_model *last = NULL;
    size_t count = 0;
    EACH_MANAGED_MODEL(each, self) {
        if (!each->latest)
            continue;
        if (each->latest == meant)
            return each;
        last = each;
        count++;
    }
    if (!*name && count == 1)
        return last;
    if (problem)
        refuse_name(self, name, problem);
    return NULL;
}

/* ---- Tickets --------------------------------------------------------------------------------- */

bool managed_model_is_usable(const managed_model *model) {
    return model->state == MODEL_LOADED && model->latest &&
           model->latest->version == model->version;
}

/* If not, it takes another scan. */
static bool can_be_loaded(const catalog_entry *latest) {
    return !latest->is_unsized && catalog_entry_is_current(latest);
}

static void call_up(model_manager *self, model_ticket *ticket) {
    TAILQ_REMOVE(&self->tickets, ticket, link);
    ticket->is_queued = false;
    event_active(ticket->ready, EV_TIMEOUT, 0);
}

static void admit(model_manager *self, model_ticket *ticket) {
    ticket->holds = true;
    ticket->served = ticket->model->served;
    ticket->model->users++;
    ticket->model->last_use = ++self->uses;
    call_up(self, ticket);
}

static void refuse_load(model_manager *self, model_ticket *ticket, const ingle_error *fault) {
    (void)failure_set(ticket->problem, 500, "model_not_loaded", "cannot load '%s': %s",
                      ticket->model->name, fault->message);
    call_up(self, ticket);
}

/* Returns the number of a scan that has not begun yet. */
static uint64_t want_scan(model_manager *self) {
    return self->scans_wanted = self->scans_begun + 1;
}

void model_manager_enter(model_manager *self, model_ticket *ticket) {
    managed_model *model = ticket->only_looks ? NULL : model_manager_find(self, ticket->name, NULL);
    /* Only a scan can tell whether a model is still the only one. */
    bool is_meant = model && (*ticket->name || strcmp(model->name, INGLE_DEFAULT_MODEL) == 0);
    if (self->only ||
        (is_meant && managed_model_is_usable(model) && catalog_entry_is_current(model->latest)))
        ticket->model = model;
    else
        ticket->scan = want_scan(self);
    ticket->is_queued = true;
    TAILQ_INSERT_TAIL(&self->tickets, ticket, link);
    take_turn_soon(self);
}

static managed_model *version_held(const model_ticket *ticket) {
    managed_model *model = ticket->model;
    while (model->served.model != ticket->served.model)
        model = TAILQ_NEXT(model, link);
    return model;
}

bool model_manager_is_moving(const model_manager *self) {
    return self->moving.is_running;
}

bool model_manager_is_in_the_way(const model_manager *self, const model_ticket *ticket) {
    return ticket->holds && version_held(ticket)->must_leave && !TAILQ_EMPTY(&self->tickets);
}

void model_manager_leave(model_manager *self, model_ticket *ticket) {
    if (ticket->is_queued)
        TAILQ_REMOVE(&self->tickets, ticket, link);
    if (ticket->holds)
        version_held(ticket)->users--;
    if (ticket->is_queued || ticket->holds)
        take_turn_soon(self);
    ticket->is_queued = ticket->holds = false;
}

/* ---- Looking at the cache -------------------------------------------------------------------- */

static void scan(void *argument) {
    model_manager *self = argument;
    end_errand(&self->scanning, catalog_scan(&self->rules, &self->known, self->scans_beside_models,
                                             &self->found, &self->scanning.fault));
}

static void take_catalog(model_manager *self) {
    catalog_free(&self->known);
    self->known = self->found;
    self->found = (catalog){0};
    EACH_MANAGED_MODEL(each, self) {
        each->latest = NULL;
    }
    for (size_t i = 0; i < self->known.count; i++) {
        const catalog_entry *latest = &self->known.entries[i];
        managed_model *model = latest->fault.status ? NULL : place(self, latest->name);
        if (model) {
            model->latest = latest;
            model->served.created = latest->created;
        }
    }
}

static void on_scanned(evutil_socket_t file, short what, void *argument) {
    (void)file;
    (void)what;
    model_manager *self = argument;
    self->scanning.is_running = false;
    if (self->scanning.ok)
        take_catalog(self);
    else
        log_line(LOG_ERROR, "cannot list the models: %s", self->scanning.fault.message);
    for (model_ticket *each = TAILQ_FIRST(&self->tickets), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (each->scan > self->scans_begun)
            continue;
        if (each->only_looks ||
            !(each->model = model_manager_find(self, each->name, each->problem)))
            call_up(self, each);
        else if (!self->scanning.ok && !can_be_loaded(each->model->latest))
            refuse_load(self, each, &self->scanning.fault);
    }
    take_turn_soon(self);
}

static void on_rescan(evutil_socket_t file, short what, void *argument) {
    (void)file;
    (void)what;
    model_manager *self = argument;
    want_scan(self);
    take_turn_soon(self);
}

/* While a model is loaded we also look unasked, to see it removed or updated. */
static void keep_looking(model_manager *self, bool holds_any) {
    if (self->scanning.is_running)
        return;
    if (self->scans_wanted > self->scans_begun) {
        self->scans_begun++;
        self->scans_beside_models = holds_any;
        const model_ticket *each;
        TAILQ_FOREACH(each, &self->tickets, link) {
            if (!each->model)
                catalog_doubt(&self->known, each->name);
        }
        event_del(self->rescan);
        start_errand(self, &self->scanning, scan);
    } else if (holds_any && !evtimer_pending(self->rescan, NULL)) {
        double seconds = MAX(RESCAN_SECONDS, RESCAN_FACTOR * self->scanning.seconds);
        struct timeval pause = httpd_timeval(seconds);
        event_add(self->rescan, &pause);
    }
}

/* ---- Loading and unloading ------------------------------------------------------------------- */

static void load(void *argument) {
    model_manager *self = argument;
    self->carried = catalog_entry_load(&self->cargo, &self->rules, &self->moving.fault);
    end_errand(&self->moving, self->carried != NULL);
}

static void unload(void *argument) {
    model_manager *self = argument;
    catalog_entry_unload(self->carried);
    self->carried = NULL;
    end_errand(&self->moving, true);
}

static void start_load(model_manager *self, managed_model *model) {
    self->mover = model;
    self->cargo = *model->latest;
    model->state = MODEL_LOADING;
    model->version = self->cargo.version;
    model->bytes = self->cargo.bytes;
    start_errand(self, &self->moving, load);
}

static void add_totals(ingle_stats *sum, const ingle_stats *part) {
    sum->steps += part->steps;
    sum->prompt_tokens += part->prompt_tokens;
    sum->cached_tokens += part->cached_tokens;
    sum->generated_tokens += part->generated_tokens;
    sum->preemptions += part->preemptions;
    sum->drafted_tokens += part->drafted_tokens;
    sum->accepted_tokens += part->accepted_tokens;
}

static void start_unload(model_manager *self, managed_model *model) {
    ingle_stats last;
    ingle_model_stats(model->served.model, &last);
    add_totals(model->heir ? &model->heir->earlier : &model->earlier, &last);
    self->mover = model;
    self->carried = model->served.model;
    model->served.model = NULL;
    model->state = MODEL_UNLOADING;
    start_errand(self, &self->moving, unload);
}

/* All that wait for the model go at once, even past the tickets of others: a load is costly. */
static void end_load(model_manager *self, managed_model *model) {
    if (self->moving.ok) {
        model->counts.loads++;
        log_loaded(model->name, model->served.model);
        const char *note = ingle_model_describe(model->served.model)->device_note;
        if (*note)
            log_line(LOG_INFO, "a GPU was passed over for %s: %s", model->name, note);
    } else if (self->only) {
        log_line(LOG_ERROR, "cannot load %s again: %s", model->name, self->moving.fault.message);
    }
    /* If its files have changed meanwhile, it may be part old and part new. */
    if (!catalog_entry_is_intact(&self->cargo)) {
        want_scan(self);
        model->version = 0;
    }
    if (!model->latest || model->latest->version != model->version)
        return;
    for (model_ticket *each = TAILQ_FIRST(&self->tickets), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (each->model == model && self->moving.ok)
            admit(self, each);
        else if (each->model == model)
            refuse_load(self, each, &self->moving.fault);
    }
}

static void on_moved(evutil_socket_t file, short what, void *argument) {
    (void)file;
    (void)what;
    model_manager *self = argument;
    managed_model *model = self->mover;
    bool was_loading = model->state == MODEL_LOADING;
    self->moving.is_running = false;
    model->served.model = self->carried;
    model->state = self->carried ? MODEL_LOADED : MODEL_UNLOADED;
    model->bytes = self->carried ? model->bytes : 0;
    self->carried = NULL;
    if (was_loading)
        end_load(self, model);
    else
        log_line(LOG_INFO, "unloaded %s", model->name);
    if (model->heir) {
        TAILQ_REMOVE(&self->models, model, link);
        free(model);
    }
    take_turn_soon(self);
}

/* ---- Whose turn it is ------------------------------------------------------------------------ */

/* Moves a busy, outdated version to a place of its own, behind its heir. */
static bool set_aside(model_manager *self, managed_model *model) {
    managed_model *old = make_model(self, model->name);
    if (!old)
        return false;
    old->heir = model;
    old->served.model = model->served.model;
    old->state = MODEL_LOADED;
    old->bytes = model->bytes;
    old->users = model->users;
    old->last_use = model->last_use;
    TAILQ_INSERT_AFTER(&self->models, model, old, link);
    model->served.model = NULL;
    model->state = MODEL_UNLOADED;
    model->bytes = model->users = 0;
    return true;
}

/* Returns the model that is to be loaded next, or NULL. */
static managed_model *serve_tickets(model_manager *self) {
    EACH_MANAGED_MODEL(each, self) {
        each->must_leave =
            each->state == MODEL_LOADED && !managed_model_is_usable(each) && each->users == 0;
    }
    managed_model *wanted = NULL;
    for (model_ticket *each = TAILQ_FIRST(&self->tickets), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        managed_model *model = each->model;
        if (model && managed_model_is_usable(model) && !model->must_leave) {
            admit(self, each);
        } else if (model && !wanted) {
            wanted = model;
            if (model->state == MODEL_LOADED) /* in an outdated version */
                model->must_leave = model->users == 0 || self->only || !set_aside(self, model);
            if (model->state != MODEL_LOADING)
                eviction_choose(self, self->rules.room_bytes - model->latest->bytes);
        }
    }
    return wanted;
}

/* Its old engine has stopped, and leaves before the new one takes any memory. */
static void reload_only(model_manager *self) {
    managed_model *model = self->only;
    if (managed_model_is_usable(model) || model->state == MODEL_LOADING ||
        (!self->is_only_missed && TAILQ_EMPTY(&self->tickets)))
        return;
    failure problem = {0};
    if (!catalog_entry_renew(&self->only_entry))
        (void)failure_set(&problem, 503, "model_busy",
                          "the model's weights are being overwritten; try again shortly");
    else if (model->state != MODEL_UNLOADED)
        return;
    else
        start_load(self, model);
    self->is_only_missed = false;
    while (problem.status && !TAILQ_EMPTY(&self->tickets)) {
        *TAILQ_FIRST(&self->tickets)->problem = problem;
        call_up(self, TAILQ_FIRST(&self->tickets));
    }
}

static void on_turn(evutil_socket_t file, short what, void *argument) {
    (void)file;
    (void)what;
    model_manager *self = argument;
    managed_model *wanted = serve_tickets(self);
    uint64_t held_bytes = 0;
    EACH_MANAGED_MODEL(each, self) {
        held_bytes += each->bytes;
        if (each->must_leave && each->users == 0 && !self->moving.is_running)
            start_unload(self, each);
    }
    if (self->only) {
        reload_only(self);
        return;
    }
    bool has_room = wanted && wanted->state == MODEL_UNLOADED &&
                    held_bytes + wanted->latest->bytes <= self->rules.room_bytes;
    if (has_room && !self->moving.is_running && !self->scanning.is_running) {
        if (can_be_loaded(wanted->latest))
            start_load(self, wanted);
        else
            want_scan(self);
    }
    keep_looking(self, held_bytes > 0 || self->moving.is_running);
}

/* ---- The whole manager ----------------------------------------------------------------------- */

void model_manager_measure(model_manager *self) {
    EACH_MANAGED_MODEL(each, self) {
        ingle_stats now = {.healthy = true};
        if (each->served.model)
            ingle_model_stats(each->served.model, &now);
        if (now.weights_changed) {
            each->version = 0;
            now.healthy = true; /* the next request loads it anew */
            take_turn_soon(self);
        }
        if (each == self->only && !managed_model_is_usable(each)) {
            now.healthy = false; /* so no request may come, and a look at its health must do */
            self->is_only_missed = true;
            take_turn_soon(self);
        }
        model_metrics *counts = each->heir ? &each->heir->counts : &each->counts;
        if (each->heir) {
            each->counts.stats.healthy = true;
            add_totals(&counts->stats, &now);
            counts->stats.running += now.running;
        } else {
            counts->stats = now;
            add_totals(&counts->stats, &each->earlier);
            counts->is_loaded = false;
            counts->budget_bytes = 0;
        }
        counts->is_loaded |= each->served.model != NULL;
        counts->budget_bytes += each->bytes;
    }
}

static model_manager *make_empty(const catalog_rules *rules, struct event_base *events,
                                 response_store *store, ingle_error *error) {
    model_manager *self = mem_array(1, sizeof *self);
    if (self) {
        self->rules = *rules;
        self->store = store;
        TAILQ_INIT(&self->models);
        TAILQ_INIT(&self->tickets);
        self->turn = evtimer_new(events, on_turn, self);
        self->rescan = evtimer_new(events, on_rescan, self);
        self->scanning.done = evtimer_new(events, on_scanned, self);
        self->moving.done = evtimer_new(events, on_moved, self);
    }
    bool ok = self && self->turn && self->rescan && self->scanning.done && self->moving.done;
    if (ok ? (self->workers = workers_new(error)) != NULL : error_memory(error))
        return self;
    model_manager_free(self);
    return NULL;
}

model_manager *model_manager_of_one(ingle_model *model, const char *name,
                                    const ingle_model_options *options, struct event_base *events,
                                    response_store *store, ingle_error *error) {
    model_manager *self = make_empty(&(catalog_rules){*options}, events, store, error);
    if (!self || !((self->only = place(self, name)) || error_memory(error))) {
        model_manager_free(self);
        ingle_model_free(model);
        return NULL;
    }
    const ingle_model_info *info = ingle_model_describe(model);
    catalog_entry *entry = &self->only_entry;
    snprintf(entry->folder, sizeof entry->folder, "%s", info->folder ? info->folder : "");
    entry->context = info->context;
    entry->max_model_len = options->max_model_len;
    self->only->version = entry->version = 1;
    self->only->latest = entry;
    self->only->served.model = model;
    self->only->state = MODEL_LOADED;
    self->only->counts.loads = 1;
    return self;
}

model_manager *model_manager_of_cache(const catalog_rules *rules, struct event_base *events,
                                      response_store *store, ingle_error *error) {
    model_manager *self = make_empty(rules, events, store, error);
    if (!self || !catalog_scan(rules, &self->known, false, &self->found, error)) {
        model_manager_free(self);
        return NULL;
    }
    take_catalog(self);
    return self;
}

void model_manager_free(model_manager *self) {
    if (!self)
        return;
    workers_free(self->workers);
    ingle_model_free(self->carried);
    for (managed_model *each = model_manager_first(self), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        ingle_model_free(each->served.model);
        free(each);
    }
    struct event *events[] = {self->turn, self->rescan, self->scanning.done, self->moving.done};
    for (size_t i = 0; i < COUNT_OF(events); i++)
        if (events[i])
            event_free(events[i]);
    catalog_free(&self->known);
    catalog_free(&self->found);
    free(self);
}
