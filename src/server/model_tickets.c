/* The queue of requests that wait for a model, and whose turn it is. */
#include "base/system.h"
#include "server/eviction.h"
#include "server/model_manager_state.h"

#include <string.h>

bool managed_model_is_usable(const managed_model *model) {
    return model->state == MODEL_LOADED && model->latest &&
           model->latest->version == model->version;
}

void tickets_call_up(model_manager *self, model_ticket *ticket) {
    TAILQ_REMOVE(&self->tickets, ticket, link);
    ticket->is_queued = false;
    event_active(ticket->ready, EV_TIMEOUT, 0);
}

void tickets_admit(model_manager *self, model_ticket *ticket) {
    ticket->holds = true;
    ticket->served = ticket->model->served;
    ticket->model->users++;
    ticket->model->last_use = ++self->uses;
    tickets_call_up(self, ticket);
}

void tickets_refuse_load(model_manager *self, model_ticket *ticket, const ingle_error *fault) {
    (void)failure_set(ticket->problem, 500, "model_not_loaded", "cannot load '%s': %s",
                      ticket->model->name, fault->message);
    tickets_call_up(self, ticket);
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

bool model_manager_is_in_the_way(const model_manager *self, const model_ticket *ticket) {
    return ticket->holds && version_held(ticket)->must_leave && !TAILQ_EMPTY(&self->tickets);
}

void model_manager_leave(model_manager *self, model_ticket *ticket) {
    if (ticket->is_queued)
        TAILQ_REMOVE(&self->tickets, ticket, link);
    if (ticket->holds) {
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

managed_model *tickets_serve(model_manager *self) {
    EACH_MANAGED_MODEL(each, self) {
        each->must_leave =
            each->state == MODEL_LOADED && !managed_model_is_usable(each) && each->users == 0;
    }
    managed_model *wanted = NULL;
    for (model_ticket *each = TAILQ_FIRST(&self->tickets), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        managed_model *model = each->model;
        if (model && each->who && !self->only &&
            !caller_check_model(each->who, self, model->name, NULL, each->problem)) {
            tickets_call_up(self, each);
        } else if (model && managed_model_is_usable(model) && !model->must_leave) {
            tickets_admit(self, each);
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
