/* The server's models: one that is loaded from the start, and again if its weights are overwritten;
 * or all of a catalog, which are loaded as requests name them and unloaded to make room. For the
 * event loop's thread alone; other threads do the slow work.
 *
 * Requests take tickets, which are served in order, with keys taking turns. The first whose model
 * is not loaded chooses the models that must leave for it, and those take no later ticket. An
 * outdated version finishes its answers beside the new one, if both fit. */
#pragma once

#include "server/caller.h"
#include "server/catalog.h"
#include "server/job.h"
#include "server/metrics.h"

#include <event2/event.h>
#include <sys/queue.h>

typedef enum managed_state {
    MODEL_UNLOADED,
    MODEL_LOADING,
    MODEL_LOADED,
    MODEL_UNLOADING
} managed_state;

/* It lasts as long as the model manager, so that its counts outlive an unloading; unless it has an
 * heir. */
typedef struct managed_model {
    served_model served;         /* which has a model only while it is MODEL_LOADED */
    const catalog_entry *latest; /* NULL if it has left the catalog */
    managed_state state;
    uint64_t version, bytes; /* of the entry that it was loaded from, as that was trimmed */
    int32_t users;           /* tickets that hold it */
    uint64_t last_use;
    double stay_seconds;            /* for which it stays loaded without a user; may be INFINITY */
    double idle_since;              /* by system_seconds */
    ingle_request_options defaults; /* as of its last load; follow none of their pointers */
    int32_t needed_context;         /* by a request that found too little, at `needed_at` */
    double needed_at;
    bool must_leave;
    struct managed_model *heir; /* of an outdated version: what has its name and its counts */
    ingle_stats earlier;        /* the totals of its earlier loads */
    model_metrics counts;
    TAILQ_ENTRY(managed_model) link;
    char name[];
} managed_model;

typedef struct model_ticket {
    /* Set by the caller, in a zeroed ticket. */
    char name[CATALOG_NAME_BYTES]; /* empty if the request names none */
    bool only_looks;               /* it waits for a fresh list, and takes no model */
    struct event *ready;           /* activated once, when it holds the model or has been refused */
    failure *problem;
    const caller *who; /* or NULL */
    int32_t priority;  /* among its key's */
    job *work;         /* NULL, or what tells which kind of model it needs */

    managed_model *model; /* NULL until its name has been found */
    served_model served;  /* the version that it holds */
    bool is_queued, holds;
    bool was_held_back; /* by its own key's, which is a wait like that in an engine's queue */
    uint64_t round;     /* in which its key's turn comes */
    uint64_t scan;      /* that must end before its name is looked up */
    TAILQ_ENTRY(model_ticket) link;
} model_ticket;

typedef struct model_manager model_manager;

/* Takes over `model`, which was loaded from `source` with `options`. */
model_manager *model_manager_of_one(ingle_model *model, const char *name, const char *source,
                                    const ingle_model_options *options, struct event_base *events,
                                    response_store *store, ingle_error *error);
model_manager *model_manager_of_cache(const catalog_rules *rules, struct event_base *events,
                                      response_store *store, ingle_error *error);
/* After every ticket has left. Waits for a load that is under way. */
void model_manager_free(model_manager *self);

/* The model that answers to any name; NULL for a manager of the model cache. */
managed_model *model_manager_only(const model_manager *self);
managed_model *model_manager_first(const model_manager *self);
/* In order of name. */
#define EACH_MANAGED_MODEL(each, self) \
    for (managed_model * (each) = model_manager_first(self); each; (each) = TAILQ_NEXT(each, link))
/* As of the last look at the cache. NULL, with the reason, unless it is in the catalog. */
managed_model *model_manager_find(const model_manager *self, const char *name, failure *problem);
/* The same, but also of those that are not offered. */
const catalog_entry *model_manager_match(const model_manager *self, const char *name);
const catalog_rules *model_manager_rules(const model_manager *self);
/* Has the model that the ticket holds loaded anew, with a context of at least so many tokens. */
void model_manager_grow(model_manager *self, const model_ticket *ticket, int32_t tokens);
/* Whether it is loaded, in the version that is in the catalog. */
bool managed_model_is_usable(const managed_model *model);
/* 0 for a manager of one model. */
uint64_t model_manager_budget_bytes(const model_manager *self);
/* Brings each model's `counts` up to date, and notices weights that have been overwritten. */
void model_manager_measure(model_manager *self);

/* Call it before any ticket enters. A model is unloaded once it has had no user for so long. */
void model_manager_configure(model_manager *self, double stay_seconds, job_defaults defaults);
/* Changes that for one model, until it is next loaded. */
void model_manager_set_stay(model_manager *self, managed_model *model, double seconds);

void model_manager_enter(model_manager *self, model_ticket *ticket);
/* Whether a model is being loaded or unloaded. */
bool model_manager_is_moving(const model_manager *self);
/* Whether it holds a model that has to be unloaded for another ticket. */
bool model_manager_is_in_the_way(const model_manager *self, const model_ticket *ticket);
/* Gives up its place or its model, if it has either. */
void model_manager_leave(model_manager *self, model_ticket *ticket);
