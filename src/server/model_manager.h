/* The server's models: one that is always loaded, or all of a catalog, which are loaded as requests
 * name them and unloaded to make room. For the event loop's thread alone; other threads do the
 * slow work.
 *
 * Requests take tickets, which are served in order. The first whose model is not loaded chooses the
 * models that must leave for it, and those take no later ticket. An outdated version finishes its
 * answers beside the new one, if both fit. */
#pragma once

#include "server/catalog.h"
#include "server/job.h"
#include "server/metrics.h"

#include <event2/event.h>
#include <sys/queue.h>

typedef enum shelf_state {
    SHELF_UNLOADED,
    SHELF_LOADING,
    SHELF_LOADED,
    SHELF_UNLOADING
} shelf_state;

/* It lasts as long as the shelf, so that its counts outlive an unloading; unless it has an heir. */
typedef struct shelf_model {
    served_model served; /* which has a model only while it is SHELF_LOADED */
    const offer *latest; /* NULL if it is not on offer now, or if it is the only one */
    shelf_state state;
    uint64_t version, bytes; /* of the offer that it was loaded from */
    int32_t users;           /* tickets that hold it */
    uint64_t last_use;
    bool must_leave;
    struct shelf_model *heir; /* of an outdated version: what has its name and its counts */
    ingle_stats earlier;      /* the totals of its earlier loads */
    model_metrics counts;
    TAILQ_ENTRY(shelf_model) link;
    char name[];
} shelf_model;

typedef struct shelf_ticket {
    /* Set by the caller, in a zeroed ticket. */
    char name[OFFER_NAME_BYTES]; /* empty if the request names none */
    bool only_looks;             /* it waits for a fresh list, and takes no model */
    struct event *ready;         /* activated once, when it holds the model or has been refused */
    failure *problem;

    shelf_model *model;  /* NULL until its name has been found */
    served_model served; /* the version that it holds */
    bool is_queued, holds;
    uint64_t scan; /* that must end before its name is looked up */
    TAILQ_ENTRY(shelf_ticket) link;
} shelf_ticket;

typedef struct shelf shelf;

/* `model` stays the caller's. */
shelf *shelf_of_one(ingle_model *model, const char *name, response_store *store,
                    ingle_error *error);
shelf *shelf_of_cache(const catalog_rules *rules, struct event_base *events, response_store *store,
                      ingle_error *error);
/* After every ticket has left. Waits for a load that is under way. */
void shelf_free(shelf *self);

/* The model that answers to any name; NULL on a shelf of the cache. */
shelf_model *shelf_only(const shelf *self);
shelf_model *shelf_first(const shelf *self);
/* In order of name. */
#define SHELF_EACH(each, self) \
    for (shelf_model * (each) = shelf_first(self); each; (each) = TAILQ_NEXT(each, link))
/* As of the last look at the cache. NULL, with the reason, unless it is on offer. */
shelf_model *shelf_find(const shelf *self, const char *name, failure *problem);
/* Whether it is loaded, in the version that is on offer. */
bool shelf_is_usable(const shelf_model *model);
/* 0 on a shelf of one. */
uint64_t shelf_budget_bytes(const shelf *self);
/* Brings each model's `counts` up to date. */
void shelf_measure(shelf *self);

/* For a shelf of the cache. */
void shelf_enter(shelf *self, shelf_ticket *ticket);
/* Whether a model is being loaded or unloaded. */
bool shelf_is_moving(const shelf *self);
/* Whether it holds a model that has to be unloaded for another ticket. */
bool shelf_is_in_the_way(const shelf *self, const shelf_ticket *ticket);
/* Gives up its place or its model, if it has either. */
void shelf_leave(shelf *self, shelf_ticket *ticket);
