/* The manager's slow work: looking at the cache, and loading and unloading models. */
#include "base/memory.h"
#include "base/system.h"
#include "server/httpd.h"
#include "server/log.h"
#include "server/model_manager_state.h"

#include <math.h>
#include <string.h>

enum { RESCAN_SECONDS = 2, RESCAN_FACTOR = 50, LONGEST_PAUSE_SECONDS = 86400 };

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

/* ---- Looking at the cache -------------------------------------------------------------------- */

/* If not, it takes another scan. */
static bool can_be_loaded(const catalog_entry *latest) {
    return !latest->is_unsized && catalog_entry_is_current(latest);
}

static void scan(void *argument) {
    model_manager *self = argument;
    end_errand(&self->scanning, catalog_scan(&self->rules, &self->known, self->scans_beside_models,
                                             &self->found, &self->scanning.fault));
}

static void on_scanned(evutil_socket_t file, short what, void *argument) {
    (void)file;
    (void)what;
    model_manager *self = argument;
    self->scanning.is_running = false;
    if (self->scanning.ok)
        roster_take_catalog(self);
    else
        log_line(LOG_ERROR, "cannot list the models: %s", self->scanning.fault.message);
    for (model_ticket *each = TAILQ_FIRST(&self->tickets), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (each->scan > self->scans_begun)
            continue;
        if (each->only_looks || !(each->model = roster_find(self, each, each->problem)))
            tickets_call_up(self, each);
        else if (!self->scanning.ok && !can_be_loaded(each->model->latest))
            tickets_refuse_load(self, each, &self->scanning.fault);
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
    if (!self->only)
        catalog_entry_trim(&self->cargo, self->grant_bytes);
    model->served.whole_context =
        self->cargo.context < model->latest->context ? model->latest->context : 0;
    model->state = MODEL_LOADING;
    model->version = self->cargo.version;
    model->bytes = self->cargo.bytes;
    model->stay_seconds = self->stay_seconds;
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
    sum->encoded_images += part->encoded_images;
    sum->encoded_audio += part->encoded_audio;
    sum->disk_cached_tokens += part->disk_cached_tokens;
    sum->disk_written_bytes += part->disk_written_bytes;
    sum->disk_faults += part->disk_faults;
    sum->expert_hits += part->expert_hits;
    sum->expert_misses += part->expert_misses;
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
    self->is_only_resting = false;
    model->idle_since = system_seconds();
    if (self->moving.ok) {
        model->counts.loads++;
        model->defaults = job_defaults_for(self->defaults, model->served.model);
        log_loaded(model->name, model->served.model);
        const ingle_model_info *info = ingle_model_describe(model->served.model);
        if (*info->device_note)
            log_line(LOG_INFO, "a GPU was passed over for %s: %s", model->name, info->device_note);
        if (info->is_split || info->mapped_expert_bytes)
            log_line(LOG_INFO, "placed %s: %s%s", model->name, info->placement,
                     info->mapped_expert_bytes ? ", which is slower" : "");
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
    if (self->moving.ok)
        tickets_admit_all(self, model);
    for (model_ticket *each = TAILQ_FIRST(&self->tickets), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (each->model == model && !self->moving.ok)
            tickets_refuse_load(self, each, &self->moving.fault);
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

/* Its old engine has stopped, and leaves before the new one takes any memory. */
static void reload_only(model_manager *self) {
    managed_model *model = self->only;
    if (managed_model_is_usable(model) || model->state == MODEL_LOADING ||
        (!self->is_only_missed && TAILQ_EMPTY(&self->tickets)))
        return;
    failure problem = {0};
    if (!(self->is_only_resting && catalog_entry_is_intact(&self->only_entry)) &&
        !catalog_entry_renew(&self->only_entry))
        (void)failure_set(&problem, 503, "model_busy",
                          "the model's weights are being overwritten; try again shortly");
    else if (model->state != MODEL_UNLOADED)
        return;
    else
        start_load(self, model);
    self->is_only_missed = false;
    while (problem.status && !TAILQ_EMPTY(&self->tickets)) {
        *TAILQ_FIRST(&self->tickets)->problem = problem;
        tickets_call_up(self, TAILQ_FIRST(&self->tickets));
    }
}

/* Those that a ticket wants have just been given a user. */
static void expire_idle(model_manager *self) {
    double now = system_seconds(), soonest = INFINITY;
    EACH_MANAGED_MODEL(each, self) {
        double left = each->idle_since + each->stay_seconds - now;
        if (!managed_model_is_usable(each) || each->users > 0)
            continue;
        each->must_leave |= left <= 0;
        self->is_only_resting |= left <= 0 && each == self->only;
        soonest = left > 0 ? MIN(soonest, left) : soonest;
    }
    if (isfinite(soonest)) {
        struct timeval pause = httpd_timeval(MIN(soonest, LONGEST_PAUSE_SECONDS));
        event_add(self->expiry, &pause);
    }
}

static void on_turn(evutil_socket_t file, short what, void *argument) {
    (void)file;
    (void)what;
    model_manager *self = argument;
    managed_model *wanted = tickets_serve(self);
    uint64_t held_bytes = 0;
    expire_idle(self);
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
                    held_bytes + self->grant_bytes <= self->rules.room_bytes;
    if (has_room && !self->moving.is_running && !self->scanning.is_running) {
        if (can_be_loaded(wanted->latest))
            start_load(self, wanted);
        else
            want_scan(self);
    }
    keep_looking(self, held_bytes > 0 || self->moving.is_running);
}

/* ---- The whole manager ----------------------------------------------------------------------- */

uint64_t model_manager_budget_bytes(const model_manager *self) {
    return self->rules.budget_bytes;
}

const catalog_rules *model_manager_rules(const model_manager *self) {
    return &self->rules;
}

void model_manager_set_stay(model_manager *self, managed_model *model, double seconds) {
    model->stay_seconds = seconds;
    take_turn_soon(self);
}

void model_manager_configure(model_manager *self, double stay_seconds, job_defaults defaults) {
    self->stay_seconds = stay_seconds;
    self->defaults = defaults;
    if (!self->only)
        return;
    self->only->defaults = job_defaults_for(defaults, self->only->served.model);
    model_manager_set_stay(self, self->only, stay_seconds);
}

bool model_manager_is_moving(const model_manager *self) {
    return self->moving.is_running;
}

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
        if (each == self->only && !managed_model_is_usable(each) && !self->is_only_resting) {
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
        self->stay_seconds = INFINITY;
        self->expiry = evtimer_new(events, on_turn, self);
        TAILQ_INIT(&self->models);
        TAILQ_INIT(&self->tickets);
        TAILQ_INIT(&self->holders);
        self->turn = evtimer_new(events, on_turn, self);
        self->rescan = evtimer_new(events, on_rescan, self);
        self->scanning.done = evtimer_new(events, on_scanned, self);
        self->moving.done = evtimer_new(events, on_moved, self);
    }
    bool ok = self && self->turn && self->rescan && self->expiry && self->scanning.done &&
              self->moving.done;
    if (ok ? (self->workers = workers_new(error)) != NULL : error_memory(error))
        return self;
    model_manager_free(self);
    return NULL;
}

model_manager *model_manager_of_one(ingle_model *model, const char *name, const char *source,
                                    const ingle_model_options *options, struct event_base *events,
                                    response_store *store, ingle_error *error) {
    model_manager *self = make_empty(&(catalog_rules){*options}, events, store, error);
    if (!self || !((self->only = roster_place(self, name)) || error_memory(error))) {
        model_manager_free(self);
        ingle_model_free(model);
        return NULL;
    }
    catalog_entry *entry = &self->only_entry;
    catalog_entry_adopt(entry, model, source);
    entry->max_model_len = options->max_model_len;
    self->only->version = entry->version;
    entry->created = self->only->served.created;
    self->only->idle_since = system_seconds();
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
    roster_take_catalog(self);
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
    struct event *events[] = {self->turn, self->rescan, self->expiry, self->scanning.done,
                              self->moving.done};
    for (size_t i = 0; i < COUNT_OF(events); i++)
        if (events[i])
            event_free(events[i]);
    catalog_free(&self->known);
    catalog_free(&self->found);
    free(self);
}
