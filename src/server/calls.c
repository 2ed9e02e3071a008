#include "server/calls.h"

#include "base/hash.h"
#include "base/system.h"
#include "server/call.h"
#include "server/ollama_models.h"
#include "server/page.h"

#include <curl/curl.h>
#include <string.h>

enum { LOADING_PATIENCE = 5 }; /* a wait for a load may be so many times as long as another */

/* ---- Arriving -------------------------------------------------------------------------------- */

bool calls_is_welcome(void *argument, const httpd_connection *connection, uint64_t *share) {
    const calls *self = argument;
    return visit_is_welcome(self->entrance, connection, share);
}

const char *calls_id_of(const httpd_connection *connection, const route *found) {
    return httpd_path(connection) + strcspn(found->path, "{");
}

bool calls_write_answer(calls *self, const httpd_connection *connection, const route *found,
                        const caller *who, buffer *reply, failure *problem) {
    queue_measure(self, true);
    server_view view = {self->store,   self->models,
                        &self->counts, calls_id_of(connection, found),
                        who,           httpd_query(connection),
                        self->loras,   self->lora_count,
                        self->books};
    return found->answer(&view, reply, problem) && (!reply->failed || failure_memory(problem));
}

static bool answer_now(calls *self, httpd_connection *connection, const route *found,
                       const caller *who, failure *problem) {
    buffer reply = {0};
    bool ok = calls_write_answer(self, connection, found, who, &reply, problem);
    if (ok)
        httpd_reply(connection, 200, found->content_type ? found->content_type : "application/json",
                    &reply);
    buffer_free(&reply);
    return ok;
}

static bool dispatch(calls *self, httpd_connection *connection, visit *about, failure *problem) {
    const char *path = httpd_path(connection);
    const route *found = route_find(about->method, path);
    bool ok = visit_admit(about, self->entrance, connection, found, problem);
    const failure *refusal = httpd_refusal(connection);
    if (refusal)
        *problem = *refusal;
    if (refusal || !ok)
        return false;
    if (!found)
        return route_refuse(path, about->dialect == DIALECT_ANTHROPIC, problem);
    if (visit_is_preflight(connection)) {
        visit_answer_preflight(connection, found);
    } else if (!route_takes(found, about->method)) {
        httpd_add_header(connection, "Allow", route_methods(found).text);
        return failure_set(problem, 405, "method_not_allowed", "%s takes %s", found->path,
                           route_methods(found).text);
    } else if (found->protocol || found->is_slow ||
               (found->lists_models && !model_manager_only(self->models))) {
        return call_open(self, connection, about, found, problem);
    } else if (found->answer
                   ? !answer_now(self, connection, found, &about->who, problem)
                   : !(ollama_reply_to_probe(connection) || page_reply(connection, problem))) {
        return false;
    }
    visit_end(about, &self->counts, NULL, NULL);
    return true;
}

void calls_on_request(void *argument, httpd_connection *connection) {
    calls *self = argument;
    visit about;
    visit_begin(&about, connection, random_next(&self->id_state));
    failure problem;
    if (!dispatch(self, connection, &about, &problem)) {
        visit_end(&about, &self->counts, &problem, NULL);
        visit_refuse(&about, connection, &problem);
    }
}

/* ---- All of them ----------------------------------------------------------------------------- */

static void keep_deadlines(call *self) {
    const calls *owner = self->owner;
    double seconds = owner->keep_alive_seconds;
    if (self->ticket.is_queued && !self->ticket.was_held_back)
        self->waited_seconds +=
            model_manager_is_moving(owner->models) ? seconds / LOADING_PATIENCE : seconds;
    bool lags = model_manager_is_in_the_way(owner->models, &self->ticket) &&
                httpd_unsent_bytes(self->connection) > 0;
    self->lagged_seconds = lags ? self->lagged_seconds + seconds : 0;
    failure problem = {0};
    if (self->waited_seconds > owner->wait_seconds && self->ticket.is_queued)
        (void)failure_set(&problem, 503, "model_busy",
                          "the model is not ready after %.0f s, as %s; try again, or raise %s",
                          system_seconds() - self->about.arrived_at,
                          model_manager_is_moving(owner->models)
                              ? "a load is taking long"
                              : "others are answering in its memory",
                          "--memory-budget or --idle-timeout");
    else if (self->lagged_seconds >= owner->wait_seconds / 2)
        (void)failure_set(&problem, 503, "slow_reader",
                          "the stream was read too slowly while others waited for its model to "
                          "make room; read it as it comes");
    if (problem.status)
        call_fail(self, &problem);
}

static void on_patrol(evutil_socket_t file, short what, void *argument) {
    (void)file;
    (void)what;
    calls *self = argument;
    for (call *each = TAILQ_FIRST(&self->all), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (each->connection)
            keep_deadlines(each);
    }
}

bool calls_open(calls *self, ingle_error *error) {
    TAILQ_INIT(&self->all);
    curl_global_init(CURL_GLOBAL_DEFAULT);
    self->id_state = system_random();
    struct timeval pause = httpd_timeval(self->keep_alive_seconds);
    if (!(self->patrol = event_new(self->events, -1, EV_PERSIST, on_patrol, self)) ||
        event_add(self->patrol, &pause) != 0)
        return error_memory(error);
    return (self->readers = workers_new(error)) && (self->compilers = workers_new(error)) &&
           (self->clerks = workers_new(error));
}

void calls_abort(calls *self) {
    failure problem;
    (void)failure_set(&problem, 503, "shutting_down",
                      "the server shut down before it had answered");
    for (call *each = TAILQ_FIRST(&self->all), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (each->connection)
            call_fail(each, &problem);
    }
}

void calls_close(calls *self) {
    workers_free(self->readers);
    workers_free(self->compilers);
    workers_free(self->clerks);
    if (self->patrol)
        event_free(self->patrol);
    for (call *each = TAILQ_FIRST(&self->all), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        call_destroy(each);
    }
    metrics_free(&self->counts);
}
