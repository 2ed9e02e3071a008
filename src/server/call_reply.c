/* A call's reply, whole or as a stream, and its end. */
#include "base/system.h"
#include "server/call.h"
#include "server/early.h"
#include "server/openai.h"
#include "server/transcriptions.h"

#include <stdlib.h>

enum { CLIENT_LEFT = 499 };
static const double turn_seconds = 0.001; /* that one call may hold the event loop */

void call_destroy(call *self) {
    call_join_thread(self);
    errands_free(self);
    transcription_free(self->speech);
    job_free(&self->work); /* after which the engine no longer activates `wake` */
    self->owner->grammar_bytes[self->grammar_bytes > SMALL_GRAMMAR] -= self->grammar_bytes;
    call_leave_manager(self);
    if (self->prepared)
        event_free(self->prepared);
    if (self->wake)
        event_free(self->wake);
    if (self->keep_alive)
        event_free(self->keep_alive);
    buffer_free(&self->body);
    buffer_free(&self->id);
    buffer_free(&self->query);
    TAILQ_REMOVE(&self->owner->all, self, link);
    free(self);
}

/* Records the call and lets go of its connection, which it returns. */
static httpd_connection *leave(call *self, const failure *problem) {
    bool has_run = !self->is_preparing && self->work.submitted > 0;
    if (self->ticket.model && !model_manager_only(self->owner->models))
        self->about.model = self->ticket.model->name;
    self->about.lora = has_run ? self->work.options.lora : NULL;
    visit_end(&self->about, &self->owner->counts, problem, has_run ? &self->work.usage : NULL);
    if (has_run && !problem)
        metrics_observe(&self->ticket.model->counts.duration,
                        system_seconds() - self->about.arrived_at);
    httpd_connection *connection = self->connection;
    self->connection = NULL;
    return connection;
}

static void release(call *self) {
    self->work.is_cancelled = true;
    event_del(self->keep_alive);
    if (!self->is_preparing || (self->crew && workers_withdraw(self->crew, &self->preparation)))
        call_destroy(self);
}

void call_fail(call *self, const failure *problem) {
    httpd_connection *connection = leave(self, problem);
    job *work = &self->work;
    if (self->is_streaming && !work->has_begun) {
        buffer event = {0};
        early_write_error(&event, work->protocol, problem, self->about.id);
        httpd_send(connection, &event);
        httpd_end_stream(connection);
    } else if (self->is_streaming) {
        if (work->output.failed)
            buffer_free(&work->output);
        if (work->protocol->fail)
            work->protocol->fail(work, problem);
        else
            openai_write_error(&work->output, problem, true);
        httpd_send(connection, &work->output);
        httpd_end_stream(connection);
    } else {
        visit_refuse(&self->about, connection, problem);
    }
    release(self);
}

void call_succeed(call *self) {
    httpd_connection *connection = leave(self, NULL);
    if (self->is_streaming)
        httpd_end_stream(connection);
    else
        httpd_reply(connection, 200, self->content_type ? self->content_type : "application/json",
                    &self->work.output);
    release(self);
}

void call_on_close(void *self) {
    leave(self, &(failure){.status = CLIENT_LEFT});
    release(self);
}

void call_wake(void *self) {
    event_active(((call *)self)->wake, EV_TIMEOUT, 0);
}

void call_time_silence(call *self) {
    struct timeval pause = httpd_timeval(self->owner->keep_alive_seconds);
    event_add(self->keep_alive, &pause);
}

void call_send(call *self, buffer *events) {
    if (!self->is_streaming)
        httpd_start_stream(self->connection,
                           self->work.protocol->streams_lines ? "application/x-ndjson" : NULL);
    if (!self->is_streaming || events->size)
        call_time_silence(self);
    self->is_streaming = true;
    httpd_send(self->connection, events);
}

void call_on_silence(evutil_socket_t file, short what, void *argument) {
    (void)file;
    (void)what;
    call *self = argument;
    if (httpd_unsent_bytes(self->connection) > 0) /* it is the client that is slow */
        return;
    job *work = &self->work;
    if (work->protocol->streams_lines && !work->has_begun) /* which have no event for that */
        return;
    buffer early = {0}, *events = work->has_begun ? &work->output : &early;
    if (work->has_begun && work->protocol->keep_alive)
        work->protocol->keep_alive(work);
    else
        early_write_keep_alive(events, work->protocol);
    call_send(self, events);
}

/* While the client lags, events stay in the engine, which pauses a request that has too many. */
void call_pump(call *self) {
    job *work = &self->work;
    if (httpd_unsent_bytes(self->connection) >= CALL_MAX_UNSENT_BYTES)
        return;
    job_state state = job_pump(work, turn_seconds, CALL_MAX_UNSENT_BYTES);
    if (state == JOB_FAILED) {
        call_fail(self, &work->problem);
        return;
    }
    if (work->submitted > 0)
        visit_charge(&self->about, &work->usage);
    if (work->stream)
        call_send(self, &work->output);
    if (state == JOB_DONE)
        call_succeed(self);
    else if (state == JOB_READY)
        call_wake(self);
}

void call_on_wake(evutil_socket_t file, short what, void *argument) {
    (void)file;
    (void)what;
    call *self = argument;
    if (self->pull && self->connection)
        errands_send_progress(self);
    else if (self->speech)
        transcription_report(self);
    else if (!self->is_preparing && self->work.served)
        call_pump(self);
}
