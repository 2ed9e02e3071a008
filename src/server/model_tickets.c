/* The queue of requests that wait for a model, and whose turn it is. */
#include "base/memory.h"
#include "base/system.h"
#include "server/eviction.h"
#include "server/model_manager_state.h"

#include <string.h>

enum { SPARE_HOLDS = 4 }; /* beyond a batch, so that an engine never waits for the next request */

bool managed_model_is_usable(const managed_model *model) {
    return model->state == MODEL_LOADED && model->latest &&
           model->latest->version == model->version;
}

void tickets_call_up(model_manager *self, model_ticket *ticket) {
    TAILQ_REMOVE(&self->tickets, ticket, link);
    ticket->is_queued = false;
    event_active(ticket->ready, EV_TIMEOUT, 0);
}

static uint64_t share_of(const model_ticket *ticket) {
    return ticket->who ? ticket->who->scope : 0;
}

static bool are_alike(const model_ticket *one, const model_ticket *other) {
    return one->model == other->model && share_of(one) == share_of(other);
}

/* A model cannot leave until all that hold it have ended. So if it may have to, a key holds it for
 * about one batch, and the rest of its requests wait here, where another key's can pass them. */
static bool holds_enough(const model_manager *self, const model_ticket *ticket) {
    int32_t most = ingle_model_describe(ticket->model->served.model)->sequences + SPARE_HOLDS;
    if (self->only || !share_of(ticket) || ticket->model->users < most)
        return false;
    uint64_t bytes = 0;
    EACH_MANAGED_MODEL(each, self) {
        bytes += each->latest ? each->latest->bytes : 0;
    }
    const model_ticket *holder;
    TAILQ_FOREACH(holder, &self->holders, link) {
        most -= are_alike(holder, ticket);
    }
    return most <= 0 && bytes > self->rules.room_bytes;
}

/* It gives its turn to any of its key's that has a higher priority, and takes that one's place.
 * Returns false if it has to wait, and the queue is as it was. */
static bool admit(model_manager *self, model_ticket *ticket) {
    if (holds_enough(self, ticket)) {
        ticket->was_held_back = true;
        return false;
    }
    model_ticket *first = ticket;
    for (model_ticket *each = ticket; each; each = TAILQ_NEXT(each, link))
        if (each->priority < first->priority && are_alike(each, ticket))
            first = each;
    if (first != ticket) {
        TAILQ_REMOVE(&self->tickets, ticket, link);
        TAILQ_INSERT_AFTER(&self->tickets, first, ticket, link);
        ticket->round = first->round;
    }
    first->holds = true;
    first->served = first->model->served;
    first->model->users++;
    first->model->last_use = ++self->uses;
    tickets_call_up(self, first);
    TAILQ_INSERT_TAIL(&self->holders, first, link);
    return true;
}

/* `passed` is the last ticket that has kept its place, or NULL. */
static model_ticket *next_in_line(const model_manager *self, const model_ticket *passed) {
    return passed ? TAILQ_NEXT(passed, link) : TAILQ_FIRST(&self->tickets);
}

void tickets_admit_all(model_manager *self, const managed_model *model) {
    for (model_ticket *passed = NULL, *each; (each = next_in_line(self, passed));)
        if (each->model != model || !admit(self, each))
            passed = each;
}

/* A key has one ticket in each round. A newcomer joins the round after the one that has begun. */
static void enqueue(model_manager *self, model_ticket *ticket) {
    model_ticket *next = TAILQ_FIRST(&self->tickets), *each;
    ticket->round = next ? next->round + 1 : 0;
    TAILQ_FOREACH(each, &self->tickets, link) {
        if (share_of(each) == share_of(ticket))
            ticket->round = each->round + 1;
    }
    while (next && next->round <= ticket->round)
        next = TAILQ_NEXT(next, link);
    ticket->is_queued = true;
    if (next)
        TAILQ_INSERT_BEFORE(next, ticket, link);
    else
        TAILQ_INSERT_TAIL(&self->tickets, ticket, link);
}

void tickets_refuse_load(model_manager *self, model_ticket *ticket, const ingle_error *fault) {
    (void)failure_set(ticket->problem, 500, "model_not_loaded", "cannot load '%s': %s",
                      ticket->model->name, fault->message);
    tickets_call_up(self, ticket);
}

void model_manager_enter(model_manager *self, model_ticket *ticket) {
    managed_model *model = ticket->only_looks ? NULL : roster_find(self, ticket, NULL);
    /* Only a scan can tell whether a model is still the only one. */
    bool is_meant = model && (*ticket->name || strcmp(model->name, INGLE_DEFAULT_MODEL) == 0);
    if (self->only ||
        (is_meant && managed_model_is_usable(model) && catalog_entry_is_current(model->latest)))
        ticket->model = model;
    else
        ticket->scan = want_scan(self);
    enqueue(self, ticket);
    take_turn_soon(self);
}

static managed_model *version_held(const model_ticket *ticket) {
    managed_model *model = ticket->model;
    while (model->served.model != ticket->served.model)
        model = TAILQ_NEXT(model, link);
    return model;
}

bool model_manager_is_in_the_way(const model_manager *self, const model_ticket *ticket) {
    return ticket->holds && version_held(ticket)->must_leave && !TAILQ_EMPTY(&self->tickets);
}

/* It doubles, so that a conversation that goes on costs few loads. */
void model_manager_grow(model_manager *self, const model_ticket *ticket, int32_t tokens) {
    managed_model *model = ticket->model;
    if (!managed_model_is_usable(model) || model->served.model != ticket->served.model)
        return;
    int64_t has = catalog_entry_context(model->latest, model->bytes);
    model->needed_context = (int32_t)MIN(MAX(tokens, 2 * has), model->latest->context);
    model->needed_at = system_seconds();
    model->version = 0;
    take_turn_soon(self);
}

void model_manager_leave(model_manager *self, model_ticket *ticket) {
    if (ticket->is_queued)
        TAILQ_REMOVE(&self->tickets, ticket, link);
    if (ticket->holds) {
        TAILQ_REMOVE(&self->holders, ticket, link);
        version_held(ticket)->users--;
        version_held(ticket)->idle_since = system_seconds();
    }
    if (ticket->is_queued || ticket->holds)
        take_turn_soon(self);
    ticket->is_queued = ticket->holds = false;
}

/* Moves a busy, outdated version to a place of its own, behind its heir. */
static bool set_aside(model_manager *self, managed_model *model) {
    managed_model *old = roster_make(self, model->name);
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

static void make_room(model_manager *self, const managed_model *model) {
    company together = company_of(self, model);
    self->grant_bytes = company_grant(&together);
    eviction_choose(self, &together, self->rules.room_bytes - self->grant_bytes);
}

managed_model *tickets_serve(model_manager *self) {
    EACH_MANAGED_MODEL(each, self) {
        each->must_leave =
            each->state == MODEL_LOADED && !managed_model_is_usable(each) && each->users == 0;
    }
    managed_model *wanted = NULL;
    for (model_ticket *passed = NULL, *each; (each = next_in_line(self, passed));) {
        managed_model *model = each->model;
        if (model && each->who && !self->only &&
            !caller_check_model(each->who, self, model->name, NULL, each->problem)) {
            tickets_call_up(self, each);
            continue;
        }
        if (model && each->work &&
            !job_check_purpose(each->work, model->latest->info.purpose, model->name)) {
            tickets_call_up(self, each);
            continue;
        }
        if (model && managed_model_is_usable(model) && !model->must_leave) {
            if (admit(self, each))
                continue;
        } else if (model && !wanted) {
            wanted = model;
            if (model->state == MODEL_LOADED) /* in an outdated version */
                model->must_leave = model->users == 0 || self->only || !set_aside(self, model);
            if (model->state != MODEL_LOADING)
                make_room(self, model);
        }
        passed = each;
    }
    return wanted;
}
