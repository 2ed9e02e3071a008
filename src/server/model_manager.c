#include "server/model_manager.h"

#include "base/memory.h"
#include "base/system.h"
#include "server/eviction.h"
#include "server/httpd.h"
#include "server/log.h"
#include "server/workers.h"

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

struct shelf {
    TAILQ_HEAD(, shelf_model) models;
    shelf_model *only;
    response_store *store;
    /* For a shelf of the cache. */
    catalog_rules rules;
    catalog known;
    TAILQ_HEAD(, shelf_ticket) tickets;
    uint64_t uses;
    workers *workers;
    struct event *turn, *rescan;

    errand scanning;
    catalog found;
    uint64_t scans_begun, scans_wanted;
    bool scans_beside_models; /* some were in memory when it began */

    /* One model is loaded or unloaded at a time, so that their peaks never add up. */
    errand moving;
    shelf_model *mover;
    offer cargo;
    ingle_model *carried;
};

static void take_turn_soon(shelf *self) {
    event_active(self->turn, EV_TIMEOUT, 0);
}

static void start_errand(shelf *self, errand *work, void (*run)(void *user)) {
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

shelf_model *shelf_only(const shelf *self) {
    return self->only;
}

shelf_model *shelf_first(const shelf *self) {
    return TAILQ_FIRST(&self->models);
}

uint64_t shelf_budget_bytes(const shelf *self) {
    return self->rules.budget_bytes;
}

static shelf_model *make_model(shelf *self, const char *name) {
    shelf_model *model = mem_array(1, sizeof *model + strlen(name) + 1);
    if (model) {
        memcpy(model->name, name, strlen(name) + 1);
        model->served = (served_model){NULL, model->name, time(NULL), self->store};
        model->counts.name = model->name;
    }
    return model;
}

/* Finds a model or adds it. NULL if memory runs out. */
static shelf_model *place(shelf *self, const char *name) {
    shelf_model *next = shelf_first(self);
    while (next && strcmp(next->name, name) < 0)
        next = TAILQ_NEXT(next, link);
    if (next && strcmp(next->name, name) == 0)
        return next;
    shelf_model *model = make_model(self, name);
    if (model && next)
        TAILQ_INSERT_BEFORE(next, model, link);
    else if (model)
        TAILQ_INSERT_TAIL(&self->models, model, link);
    return model;
}

static void list_choices(const shelf *self, buffer *text) {
    size_t count = 0;
    SHELF_EACH(each, self) {
        if (each->latest && count++ < NAMES_SHOWN)
            buffer_add_format(text, "%s%s", count > 1 ? ", " : "there are: ", each->name);
    }
    if (count > NAMES_SHOWN)
        buffer_add_format(text, " and %zu more in /v1/models", count - NAMES_SHOWN);
    if (count == 0)
        buffer_add_string(text, "there are none until `ingle pull` or `ingle link` adds one");
}

static void refuse_name(const shelf *self, const char *name, failure *problem) {
    const offer *unfit = catalog_find(&self->known, name);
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
shelf_model *shelf_find(const shelf *self, const char *name, failure *problem) {
    if (self->only)
        return self->only;
    shelf_model *last = NULL;
    size_t count = 0;
    SHELF_EACH(each, self) {
        if (!each->latest)
            continue;
        if (strcmp(each->name, *name ? name : INGLE_DEFAULT_MODEL) == 0)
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

bool shelf_is_usable(const shelf_model *model) {
    return model->state == SHELF_LOADED && model->latest &&
           model->latest->version == model->version;
}

/* If not, it takes another scan. */
static bool can_be_loaded(const offer *latest) {
    return !latest->is_unsized && offer_is_current(latest);
}

static void call_up(shelf *self, shelf_ticket *ticket) {
    TAILQ_REMOVE(&self->tickets, ticket, link);
    ticket->is_queued = false;
    event_active(ticket->ready, EV_TIMEOUT, 0);
}

static void admit(shelf *self, shelf_ticket *ticket) {
    ticket->holds = true;
    ticket->served = ticket->model->served;
    ticket->model->users++;
    ticket->model->last_use = ++self->uses;
    call_up(self, ticket);
}

static void refuse_load(shelf *self, shelf_ticket *ticket, const ingle_error *fault) {
    (void)failure_set(ticket->problem, 500, "model_not_loaded", "cannot load '%s': %s",
                      ticket->model->name, fault->message);
    call_up(self, ticket);
}

/* Returns the number of a scan that has not begun yet. */
static uint64_t want_scan(shelf *self) {
    return self->scans_wanted = self->scans_begun + 1;
}

void shelf_enter(shelf *self, shelf_ticket *ticket) {
    shelf_model *model = ticket->only_looks ? NULL : shelf_find(self, ticket->name, NULL);
    /* Only a scan can tell whether a model is still the only one. */
    bool is_meant = model && (*ticket->name || strcmp(model->name, INGLE_DEFAULT_MODEL) == 0);
    if (is_meant && shelf_is_usable(model) && offer_is_current(model->latest))
        ticket->model = model;
    else
        ticket->scan = want_scan(self);
    ticket->is_queued = true;
    TAILQ_INSERT_TAIL(&self->tickets, ticket, link);
    take_turn_soon(self);
}

static shelf_model *version_held(const shelf_ticket *ticket) {
    shelf_model *model = ticket->model;
    while (model->served.model != ticket->served.model)
        model = TAILQ_NEXT(model, link);
    return model;
}

bool shelf_is_moving(const shelf *self) {
    return self->moving.is_running;
}

bool shelf_is_in_the_way(const shelf *self, const shelf_ticket *ticket) {
    return ticket->holds && version_held(ticket)->must_leave && !TAILQ_EMPTY(&self->tickets);
}

void shelf_leave(shelf *self, shelf_ticket *ticket) {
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
    shelf *self = argument;
    end_errand(&self->scanning, catalog_scan(&self->rules, &self->known, self->scans_beside_models,
                                             &self->found, &self->scanning.fault));
}

static void take_catalog(shelf *self) {
    catalog_free(&self->known);
    self->known = self->found;
    self->found = (catalog){0};
    SHELF_EACH(each, self) {
        each->latest = NULL;
    }
    for (size_t i = 0; i < self->known.count; i++) {
        const offer *latest = &self->known.offers[i];
        shelf_model *model = latest->fault.status ? NULL : place(self, latest->name);
        if (model) {
            model->latest = latest;
            model->served.created = latest->created;
        }
    }
}

static void on_scanned(evutil_socket_t file, short what, void *argument) {
    (void)file;
    (void)what;
    shelf *self = argument;
    self->scanning.is_running = false;
    if (self->scanning.ok)
        take_catalog(self);
    else
        log_line(LOG_ERROR, "cannot list the models: %s", self->scanning.fault.message);
    for (shelf_ticket *each = TAILQ_FIRST(&self->tickets), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (each->scan > self->scans_begun)
            continue;
        if (each->only_looks || !(each->model = shelf_find(self, each->name, each->problem)))
            call_up(self, each);
        else if (!self->scanning.ok && !can_be_loaded(each->model->latest))
            refuse_load(self, each, &self->scanning.fault);
    }
    take_turn_soon(self);
}

static void on_rescan(evutil_socket_t file, short what, void *argument) {
    (void)file;
    (void)what;
    shelf *self = argument;
    want_scan(self);
    take_turn_soon(self);
}

/* While a model is loaded we also look unasked, to see it removed or updated. */
static void keep_looking(shelf *self, bool holds_any) {
    if (self->scanning.is_running)
        return;
    if (self->scans_wanted > self->scans_begun) {
        self->scans_begun++;
        self->scans_beside_models = holds_any;
        const shelf_ticket *each;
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
    shelf *self = argument;
    self->carried = offer_load(&self->cargo, &self->rules, &self->moving.fault);
    end_errand(&self->moving, self->carried != NULL);
}

static void unload(void *argument) {
    shelf *self = argument;
    offer_unload(self->carried);
    self->carried = NULL;
    end_errand(&self->moving, true);
}

static void start_load(shelf *self, shelf_model *model) {
    self->mover = model;
    self->cargo = *model->latest;
    model->state = SHELF_LOADING;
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

static void start_unload(shelf *self, shelf_model *model) {
    ingle_stats last;
    ingle_model_stats(model->served.model, &last);
    add_totals(model->heir ? &model->heir->earlier : &model->earlier, &last);
    self->mover = model;
    self->carried = model->served.model;
    model->served.model = NULL;
    model->state = SHELF_UNLOADING;
    start_errand(self, &self->moving, unload);
}

/* All that wait for the model go at once, even past the tickets of others: a load is costly. */
static void end_load(shelf *self, shelf_model *model) {
    if (self->moving.ok) {
        model->counts.loads++;
        log_loaded(model->name, model->served.model);
        const char *note = ingle_model_describe(model->served.model)->device_note;
        if (*note)
            log_line(LOG_INFO, "a GPU was passed over for %s: %s", model->name, note);
    }
    /* If its files have changed meanwhile, it may be part old and part new. */
    if (!offer_is_intact(&self->cargo)) {
        want_scan(self);
        model->version = 0;
    }
    if (!model->latest || model->latest->version != model->version)
        return;
    for (shelf_ticket *each = TAILQ_FIRST(&self->tickets), *next; each; each = next) {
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
    shelf *self = argument;
    shelf_model *model = self->mover;
    bool was_loading = model->state == SHELF_LOADING;
    self->moving.is_running = false;
    model->served.model = self->carried;
    model->state = self->carried ? SHELF_LOADED : SHELF_UNLOADED;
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
static bool set_aside(shelf *self, shelf_model *model) {
    shelf_model *old = make_model(self, model->name);
    if (!old)
        return false;
    old->heir = model;
    old->served.model = model->served.model;
    old->state = SHELF_LOADED;
    old->bytes = model->bytes;
    old->users = model->users;
    old->last_use = model->last_use;
    TAILQ_INSERT_AFTER(&self->models, model, old, link);
    model->served.model = NULL;
    model->state = SHELF_UNLOADED;
    model->bytes = model->users = 0;
    return true;
}

/* Returns the model that is to be loaded next, or NULL. */
static shelf_model *serve_tickets(shelf *self) {
    SHELF_EACH(each, self) {
        each->must_leave =
            each->state == SHELF_LOADED && !shelf_is_usable(each) && each->users == 0;
    }
    shelf_model *wanted = NULL;
    for (shelf_ticket *each = TAILQ_FIRST(&self->tickets), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        shelf_model *model = each->model;
        if (model && shelf_is_usable(model) && !model->must_leave) {
            admit(self, each);
        } else if (model && !wanted) {
            wanted = model;
            if (model->state == SHELF_LOADED) /* in an outdated version */
                model->must_leave = model->users == 0 || !set_aside(self, model);
            if (model->state != SHELF_LOADING)
                eviction_choose(self, self->rules.room_bytes - model->latest->bytes);
        }
    }
    return wanted;
}

static void on_turn(evutil_socket_t file, short what, void *argument) {
    (void)file;
    (void)what;
    shelf *self = argument;
    shelf_model *wanted = serve_tickets(self);
    uint64_t held_bytes = 0;
    SHELF_EACH(each, self) {
        held_bytes += each->bytes;
        if (each->must_leave && each->users == 0 && !self->moving.is_running)
            start_unload(self, each);
    }
    bool has_room = wanted && wanted->state == SHELF_UNLOADED &&
                    held_bytes + wanted->latest->bytes <= self->rules.room_bytes;
    if (has_room && !self->moving.is_running && !self->scanning.is_running) {
        if (can_be_loaded(wanted->latest))
            start_load(self, wanted);
        else
            want_scan(self);
    }
    keep_looking(self, held_bytes > 0 || self->moving.is_running);
}

/* ---- The whole shelf ------------------------------------------------------------------------- */

void shelf_measure(shelf *self) {
    SHELF_EACH(each, self) {
        ingle_stats now = {.healthy = true};
        if (each->served.model)
            ingle_model_stats(each->served.model, &now);
        /* If its files were overwritten, the next request loads them anew. */
        if (!now.healthy && each != self->only)
            now.healthy = !shelf_is_usable(each) || !offer_is_intact(each->latest);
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

static shelf *make_empty(response_store *store) {
    shelf *self = mem_array(1, sizeof *self);
    if (self) {
        self->store = store;
        TAILQ_INIT(&self->models);
        TAILQ_INIT(&self->tickets);
    }
    return self;
}

shelf *shelf_of_one(ingle_model *model, const char *name, response_store *store,
                    ingle_error *error) {
    shelf *self = make_empty(store);
    if (!self || !(self->only = place(self, name))) {
        shelf_free(self);
        (void)error_memory(error);
        return NULL;
    }
    self->only->served.model = model;
    self->only->state = SHELF_LOADED;
    self->only->counts.loads = 1;
    return self;
}

static bool open_cache(shelf *self, const catalog_rules *rules, struct event_base *events,
                       ingle_error *error) {
    self->rules = *rules;
    self->turn = evtimer_new(events, on_turn, self);
    self->rescan = evtimer_new(events, on_rescan, self);
    self->scanning.done = evtimer_new(events, on_scanned, self);
    self->moving.done = evtimer_new(events, on_moved, self);
    if (!self->turn || !self->rescan || !self->scanning.done || !self->moving.done)
        return error_memory(error);
    if (!(self->workers = workers_new(error)) ||
        !catalog_scan(rules, &self->known, false, &self->found, error))
        return false;
    take_catalog(self);
    return true;
}

shelf *shelf_of_cache(const catalog_rules *rules, struct event_base *events, response_store *store,
                      ingle_error *error) {
    shelf *self = make_empty(store);
    if (self ? open_cache(self, rules, events, error) : error_memory(error))
        return self;
    shelf_free(self);
    return NULL;
}

void shelf_free(shelf *self) {
    if (!self)
        return;
    workers_free(self->workers);
    ingle_model_free(self->carried);
    for (shelf_model *each = shelf_first(self), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (each != self->only)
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
