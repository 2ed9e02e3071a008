/* What every request goes through, whatever it asks for: the gate, its key's limits, the charge,
 * the form of a refusal, and its line in the log. For the event loop's thread alone. */
#pragma once

#include "server/accounts.h"
#include "server/gate.h"
#include "server/httpd.h"
#include "server/routes.h"

/* The form that errors and rate-limit headers take. */
typedef enum dialect { DIALECT_OPENAI, DIALECT_ANTHROPIC, DIALECT_OLLAMA } dialect;

typedef struct visit {
    const char *peer, *method;
    const char *path; /* the route's own, so that no log holds a client's text; or "-" */
    uint64_t id;
    double arrived_at;
    dialect dialect;
    const char *model; /* of several, by the cache's own name for it; or NULL */
    const char *lora;  /* the name of its adapter, or NULL */
    caller who;
    bool is_free;          /* as its route is */
    account *account;      /* from visit_check_limits until visit_end, if it has a key */
    key_usage charged;     /* so far */
    int64_t retry_seconds; /* if a limit has refused it */
} visit;

/* Before the body has been read. Gives the caller's share. */
bool visit_is_welcome(const gate *entrance, const httpd_connection *connection, uint64_t *share);
bool visit_is_preflight(const httpd_connection *connection);
void visit_answer_preflight(httpd_connection *connection, const route *found);

void visit_begin(visit *self, httpd_connection *connection, uint64_t id);
/* Finds who asks, and whether they may. `found` may be NULL. */
bool visit_admit(visit *self, const gate *entrance, httpd_connection *connection,
                 const route *found, failure *problem);
/* For a request that uses a model: admits and counts it if its key has quota left. */
bool visit_check_limits(visit *self, accounts *books, httpd_connection *connection,
                        failure *problem);
/* Charges the part of `usage` that has not been charged yet. */
void visit_charge(visit *self, const job_usage *usage);
/* Charges the rest, and tells the log and the metrics. `problem` and `usage` may be NULL. */
void visit_end(visit *self, metrics *counts, const failure *problem, const job_usage *usage);
void visit_refuse(const visit *self, httpd_connection *connection, const failure *problem);
