/* One request that takes time, and what the files that carry it along share. */
#pragma once

#include "server/calls.h"
#include "server/visit.h"

#include <pthread.h>

enum { CALL_MAX_UNSENT_BYTES = 64000, SMALL_GRAMMAR = 2000000 };

typedef struct call {
    calls *owner;
    httpd_connection *connection; /* NULL once the reply has ended, or the client has left */
    visit about;
    buffer body;
    buffer id, query; /* for a slow route, which may outlast its connection */
    worker_task preparation;
    workers *crew; /* that it was last handed to; NULL if that was a thread of its own */
    pthread_t thread;
    bool has_thread;   /* that is yet to be joined */
    bool is_preparing; /* a worker owns the body and the job, and will activate `prepared` once */
    bool is_admitted;  /* to the queue, so that all a worker has left to do is submit it */
    bool wants_stream, is_streaming;
    uint64_t grammar_bytes; /* its part of the total */
    double waited_seconds;  /* for its model */
    double lagged_seconds;  /* on end, with its client not reading and its model wanted gone */
    const route *listing; /* if it has no job, and only waits for the list of models, or is slow */
    model_ticket ticket;
    bool has_entered; /* the model manager, which will activate `prepared` once */
    job work;
    void (*next_step)(struct call *self); /* of its errand, if it has one */
    struct download *pull;                /* NULL unless that is to download */
    catalog_entry *subject;               /* NULL, or a copy of what the errand is about */
    struct transcription *speech;         /* NULL unless it has a recording to transcribe */
    const char *content_type;             /* of a whole reply; NULL for JSON */
    struct event *prepared, *wake, *keep_alive;
    TAILQ_ENTRY(call) link;
} call;

/* ---- Routes that answer by themselves: calls.c ----------------------------------------------- */

const char *calls_id_of(const httpd_connection *connection, const route *found);
bool calls_write_answer(calls *self, const httpd_connection *connection, const route *found,
                        const caller *who, buffer *reply, failure *problem);

/* ---- What all calls hold together: call_queue.c ---------------------------------------------- */

/* Measures the models, and returns how many answers wait: whatever we hold that no engine runs. */
int32_t queue_measure(calls *self, bool counts_preparing);
bool queue_has_room(calls *self, const caller *who, bool counts_preparing, failure *problem);
uint64_t queue_threads_of(const calls *self, const caller *who);
bool queue_charge_grammar(call *self);

/* ---- On its way to the engine: call_steps.c -------------------------------------------------- */

bool call_open(calls *owner, httpd_connection *connection, visit *about, const route *found,
               failure *problem);
/* `prepared` is activated after each of these; by `run`, if there is one. */
void call_enter_manager(call *self);
void call_leave_manager(call *self);
void call_hand_over(call *self, workers *crew, void (*run)(void *user), bool is_large);
/* For what waits on a network, and so must keep no worker from others. */
bool call_start_thread(call *self, void *(*run)(void *user));
void call_join_thread(call *self);

/* ---- Its reply: call_reply.c ----------------------------------------------------------------- */

/* These end it. It is freed once no other thread has it. */
void call_fail(call *self, const failure *problem);
void call_succeed(call *self);
void call_on_close(void *self);
void call_destroy(call *self);

void call_pump(call *self);
/* Begins the stream if need be, and empties `events`. */
void call_send(call *self, buffer *events);
void call_time_silence(call *self);
void call_on_silence(evutil_socket_t file, short what, void *argument);
/* Any thread may call this. */
void call_wake(void *self);
void call_on_wake(evutil_socket_t file, short what, void *argument);

/* ---- Managing a model instead of asking it: call_errands.c ----------------------------------- */

void errands_advance(call *self);
void errands_send_progress(call *self);
void errands_free(call *self);
