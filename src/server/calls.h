/* A request from its arrival to its line in the log: through the gate, to its model, to a worker,
 * into the engine and back out. For the event loop's thread alone. */
#pragma once

#include "server/accounts.h"
#include "server/gate.h"
#include "server/httpd.h"
#include "server/job.h"
#include "server/model_manager.h"
#include "server/workers.h"

typedef struct calls {
    const gate *entrance;
    model_manager *models;
    response_store *store;
    struct event_base *events;
    int32_t max_queue;
    double keep_alive_seconds;
    job_defaults defaults;
    double wait_seconds;     /* for a model */
    const ingle_lora *loras; /* of the only model, even while it is being loaded again */
    size_t lora_count;
    accounts *books;
    const name_list *media_hosts;
    /* The rest is set up by calls_open. */
    workers *readers;          /* of bodies */
    workers *compilers;        /* of grammars, which a request that needs none never waits for */
    workers *clerks;           /* for slow routes */
    uint64_t grammar_bytes[2]; /* of small ones, and of large */
    int32_t thread_count;      /* of calls that have their own */
    struct event *patrol;
    metrics counts;
    uint64_t id_state;
    TAILQ_HEAD(, call) all;
} calls;

bool calls_open(calls *self, ingle_error *error);
/* Ends every reply with an error. */
void calls_abort(calls *self);
/* After the connections have been closed. Also takes a zeroed one. */
void calls_close(calls *self);

/* For httpd_options, whose `user` is the calls. */
bool calls_is_welcome(void *argument, const httpd_connection *connection, uint64_t *share);
void calls_on_request(void *argument, httpd_connection *connection);
