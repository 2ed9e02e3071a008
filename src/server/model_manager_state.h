/* What the model manager's own files share. */
#pragma once

#include "server/model_manager.h"
#include "server/workers.h"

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
    bool is_only_missed;  /* it has been found unusable since the last attempt to load it */
    bool is_only_resting; /* it was unloaded for being idle, and is sound */
    double stay_seconds;  /* that a model starts with */
    job_defaults defaults;
    response_store *store;
    catalog_rules rules;
    catalog known;
    TAILQ_HEAD(, model_ticket) tickets, holders;
    uint64_t uses;
    uint64_t grant_bytes; /* for the model that is to be loaded next */
    workers *workers;
    struct event *turn, *rescan, *expiry;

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

static inline void take_turn_soon(model_manager *self) {
    event_active(self->turn, EV_TIMEOUT, 0);
}

/* Returns the number of a scan that has not begun yet. */
static inline uint64_t want_scan(model_manager *self) {
    return self->scans_wanted = self->scans_begun + 1;
}

/* These give NULL if memory runs out. The second finds a model, or makes and adds it. */
managed_model *roster_make(model_manager *self, const char *name);
managed_model *roster_place(model_manager *self, const char *name);
/* As model_manager_find, but no name means a model of the kind that the ticket needs. */
managed_model *roster_find(const model_manager *self, const model_ticket *ticket, failure *problem);
/* Makes `found` the catalog that is known. */
void roster_take_catalog(model_manager *self);

/* Each takes a ticket from the queue, and wakes its request. */
void tickets_call_up(model_manager *self, model_ticket *ticket);
void tickets_refuse_load(model_manager *self, model_ticket *ticket, const ingle_error *fault);
/* For a model that has just been loaded. */
void tickets_admit_all(model_manager *self, const managed_model *model);
/* Admits those whose models are loaded. Returns the model that is to be loaded next, or NULL. */
managed_model *tickets_serve(model_manager *self);
