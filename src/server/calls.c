#include "server/calls.h"

#include "base/hash.h"
#include "base/memory.h"
#include "base/system.h"
#include "server/early.h"
#include "server/openai.h"
#include "server/page.h"
#include "server/visit.h"

#include <string.h>

enum { LARGE_BODY_BYTES = 256000, MANY_CHOICES = 8, MAX_UNSENT_BYTES = 64000, CLIENT_LEFT = 499 };
/* The memory for all small grammars, and for all that are larger than SMALL_GRAMMAR. */
enum {
    SMALL_GRAMMAR = 2000000,
    SMALL_GRAMMARS_BYTES = 750000000,
    LARGE_GRAMMARS_BYTES = 250000000
};
enum { LOADING_PATIENCE = 5 }; /* a wait for a load may be so many times as long as another */
static const double turn_seconds = 0.001; /* that one call may hold the event loop */

typedef struct call {
    calls *owner;
    httpd_connection *connection; /* NULL once the reply has ended, or the client has left */
    visit about;
    buffer body;
    buffer id, query; /* for a slow route, which may outlast its connection */
    worker_task preparation;
    workers *crew;     /* that it was last handed to */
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
    struct event *prepared, *wake, *keep_alive;
    TAILQ_ENTRY(call) link;
} call;

/* ---- The queue ------------------------------------------------------------------------------- */

/* Measures the models, and returns how many answers wait: whatever we hold that no engine runs. */
static int32_t take_stats(calls *self, bool counts_preparing) {
    model_manager_measure(self->models);
    EACH_MANAGED_MODEL(model, self->models) {
        model->counts.stats.waiting = -model->counts.stats.running;
    }
    int32_t waiting = 0;
    const call *each;
    TAILQ_FOREACH(each, &self->all, link) {
        managed_model *model = each->ticket.model;
        int32_t *count = model ? &model->counts.stats.waiting : &waiting;
        if (each->is_preparing && each->is_admitted)
            *count += each->work.choice_count;
        else if (each->is_preparing || !each->work.served)
            *count += counts_preparing && !each->listing;
        else
            *count += each->work.submitted - each->work.finished;
    }
    EACH_MANAGED_MODEL(model, self->models) {
        model->counts.stats.waiting = MAX(model->counts.stats.waiting, 0);
        waiting += model->counts.stats.waiting;
    }
    return waiting;
}

/* What one key's requests hold. */
typedef struct holding {
    uint64_t answers, grammar_bytes[2];
} holding;

static holding holding_of(const calls *self, const caller *who) {
    holding sum = {0};
    const call *each;
    TAILQ_FOREACH(each, &self->all, link) {
        if (each->about.who.scope != who->scope || each->listing)
            continue;
        const job *work = &each->work;
        sum.answers += each->is_preparing ? (each->is_admitted ? (uint64_t)work->choice_count : 1)
                       : work->served     ? (uint64_t)(work->submitted - work->finished)
                                          : 1;
        sum.grammar_bytes[each->grammar_bytes > SMALL_GRAMMAR] += each->grammar_bytes;
    }
    return sum;
}

/* A key that fills the queue shuts out only itself. */
static bool has_room(calls *self, const caller *who, bool counts_preparing, failure *problem) {
    return take_stats(self, counts_preparing) < self->max_queue ||
           accounts_is_below_share(self->books, who, holding_of(self, who).answers,
                                   (uint64_t)self->max_queue) ||
           failure_set(problem, 429, "queue_full",
                       "the queue is at its limit of %d, which --max-queue sets; try again shortly",
                       self->max_queue);
}

static const char *id_of(const httpd_connection *connection, const route *found) {
    return httpd_path(connection) + strcspn(found->path, "{");
}

static bool write_answer(calls *self, const httpd_connection *connection, const route *found,
                         const caller *who, buffer *reply, failure *problem) {
    take_stats(self, true);
    server_view view = {self->store,   self->models,
                        &self->counts, id_of(connection, found),
                        who,           httpd_query(connection),
                        self->loras,   self->lora_count,
                        self->books};
    return found->answer(&view, reply, problem) && (!reply->failed || failure_memory(problem));
}

/* ---- A call that has a job ------------------------------------------------------------------- */

static void destroy(call *self) {
    job_free(&self->work); /* after which the engine no longer activates `wake` */
    self->owner->grammar_bytes[self->grammar_bytes > SMALL_GRAMMAR] -= self->grammar_bytes;
    model_manager_leave(self->owner->models, &self->ticket);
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
    if (!self->is_preparing || workers_withdraw(self->crew, &self->preparation))
        destroy(self);
}

static void fail(call *self, const failure *problem) {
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

static void succeed(call *self) {
    httpd_connection *connection = leave(self, NULL);
    if (self->is_streaming)
        httpd_end_stream(connection);
    else
        httpd_reply(connection, 200, "application/json", &self->work.output);
    release(self);
}

static void on_close(void *self) {
    leave(self, &(failure){.status = CLIENT_LEFT});
    release(self);
}

/* Any thread may call this. */
static void wake(void *self) {
    event_active(((call *)self)->wake, EV_TIMEOUT, 0);
}

static void time_silence(call *self) {
    struct timeval pause = httpd_timeval(self->owner->keep_alive_seconds);
    event_add(self->keep_alive, &pause);
}

static void send_events(call *self, buffer *events) {
    if (!self->is_streaming)
        httpd_start_stream(self->connection, NULL);
    if (!self->is_streaming || events->size)
        time_silence(self);
    self->is_streaming = true;
    httpd_send(self->connection, events);
}

static void on_silence(evutil_socket_t file, short what, void *argument) {
    (void)file;
    (void)what;
    call *self = argument;
    if (httpd_unsent_bytes(self->connection) > 0) /* it is the client that is slow */
        return;
    job *work = &self->work;
    buffer early = {0}, *events = work->has_begun ? &work->output : &early;
    if (work->has_begun && work->protocol->keep_alive)
        work->protocol->keep_alive(work);
    else
        early_write_keep_alive(events, work->protocol);
    send_events(self, events);
}

/* While the client lags, events stay in the engine, which pauses a request that has too many. */
static void pump(call *self) {
    job *work = &self->work;
    if (httpd_unsent_bytes(self->connection) >= MAX_UNSENT_BYTES)
        return;
    job_state state = job_pump(work, turn_seconds, MAX_UNSENT_BYTES);
    if (state == JOB_FAILED) {
        fail(self, &work->problem);
        return;
    }
    if (work->submitted > 0)
        visit_charge(&self->about, &work->usage);
    if (work->stream)
        send_events(self, &work->output);
    if (state == JOB_DONE)
        succeed(self);
    else if (state == JOB_READY)
        wake(self);
}

static void on_wake(evutil_socket_t file, short what, void *argument) {
    (void)file;
    (void)what;
    call *self = argument;
    if (!self->is_preparing && self->work.served)
        pump(self);
}

static void submit(void *argument) {
    call *self = argument;
    job_submit(&self->work);
    event_active(self->prepared, EV_TIMEOUT, 0);
}

static void compile(void *argument) {
    call *self = argument;
    job_compile(&self->work, !self->preparation.is_large);
    event_active(self->prepared, EV_TIMEOUT, 0);
}

static void prepare(void *argument) {
    call *self = argument;
    job_prepare(&self->work, buffer_string(&self->body), self->body.size);
    buffer_free(&self->body);
    event_active(self->prepared, EV_TIMEOUT, 0);
}

/* The body is parsed again later, as it would take much more memory to wait in that form. */
static void read_model_name(void *argument) {
    call *self = argument;
    failure *problem = &self->work.problem;
    json_object *fields, *name = NULL;
    if (fields_parse(buffer_string(&self->body), self->body.size, &fields, problem) &&
        field_typed(fields, "model", json_type_string, &name, problem) && name)
        catalog_copy_name(self->ticket.name, json_object_get_string(name),
                          (size_t)json_object_get_string_len(name));
    json_object *stream = json_get(fields, "stream");
    self->wants_stream = json_object_is_type(stream, json_type_boolean) &&
                         json_object_get_boolean(stream) && early_may_stream(self->work.protocol);
    json_object_put(fields);
    event_active(self->prepared, EV_TIMEOUT, 0);
}

static void answer_slowly(void *argument) {
    call *self = argument;
    job *work = &self->work;
    server_view view = {
        self->owner->store,          .id = buffer_string(&self->id), &self->about.who,
        buffer_string(&self->query), .books = self->owner->books,    &self->body};
    if (self->listing->answer(&view, &work->output, &work->problem) && work->output.failed)
        (void)failure_memory(&work->problem);
    event_active(self->prepared, EV_TIMEOUT, 0);
}

static void hand_over(call *self, workers *crew, void (*run)(void *user), bool is_large) {
    self->is_preparing = true;
    self->crew = crew;
    self->preparation = (worker_task){run, self, is_large, self->about.who.scope};
    workers_add(crew, &self->preparation);
}

static void hand_to_reader(call *self, void (*run)(void *user)) {
    hand_over(self, self->owner->readers, run, self->body.size > LARGE_BODY_BYTES);
}

static void begin_job(call *self) {
    self->work.served = &self->ticket.served;
    hand_to_reader(self, prepare);
}

static void enter_manager(call *self) {
    self->has_entered = true;
    self->ticket.only_looks = self->listing != NULL;
    self->ticket.ready = self->prepared;
    self->ticket.problem = &self->work.problem;
    self->ticket.who = &self->about.who;
    model_manager_enter(self->owner->models, &self->ticket);
}

/* Takes the next step of a call that has no model yet. */
static void seek_model(call *self) {
    job *work = &self->work;
    if (self->listing && !self->listing->is_slow)
        write_answer(self->owner, self->connection, self->listing, &self->about.who, &work->output,
                     &work->problem);
    if (!self->listing && self->has_entered && !self->ticket.model)
        caller_check_model(&self->about.who, self->owner->models, NULL, NULL, &work->problem);
    if (work->problem.status)
        fail(self, &work->problem);
    else if (self->listing)
        succeed(self);
    else if (self->has_entered)
        begin_job(self);
    else
        enter_manager(self);
}

static bool charge_grammar(call *self) {
    uint64_t bytes = ingle_grammar_bytes(self->work.grammar, 0);
    uint64_t most = bytes > SMALL_GRAMMAR ? LARGE_GRAMMARS_BYTES : SMALL_GRAMMARS_BYTES;
    uint64_t *total = &self->owner->grammar_bytes[bytes > SMALL_GRAMMAR];
    const caller *who = &self->about.who;
    if (*total > 0 && *total + bytes > most &&
        !accounts_is_below_share(self->owner->books, who,
                                 holding_of(self->owner, who).grammar_bytes[bytes > SMALL_GRAMMAR],
                                 most))
        return failure_set(&self->work.problem, 429, "schemas_full",
                           "the schemas and tools of requests under way are at their limit of %s "
                           "of memory; try again shortly",
                           string_bytes(most).text);
    self->grammar_bytes = bytes;
    *total += bytes;
    return true;
}

/* Takes the next step of a job that has been read. Only an attempt tells what a schema costs, so
 * each is first tried among the small ones. */
static void seek_engine(call *self) {
    calls *owner = self->owner;
    job *work = &self->work;
    if (self->preparation.run == prepare && !work->problem.status) /* its adapter is known now */
        caller_check_model(&self->about.who, owner->models, work->served->name, work->options.lora,
                           &work->problem);
    bool is_ready = self->is_admitted || work->problem.status || work->choice_count == 0;
    if (!is_ready && job_needs_grammar(work)) {
        hand_over(self, owner->compilers, compile, self->preparation.run == compile);
    } else if (!is_ready && !(has_room(owner, &self->about.who, false, &work->problem) &&
                              charge_grammar(self))) {
        fail(self, &work->problem);
    } else if (!is_ready && job_is_slow_to_submit(work)) {
        self->is_admitted = true;
        hand_over(self, owner->readers, submit,
                  work->choice_count > MANY_CHOICES || self->grammar_bytes > SMALL_GRAMMAR);
    } else {
        pump(self);
    }
}

static void on_prepared(evutil_socket_t file, short what, void *argument) {
    (void)file;
    (void)what;
    call *self = argument;
    self->is_preparing = false;
    if (!self->connection) {
        destroy(self);
        return;
    }
    if ((self->wants_stream || self->work.stream) && !evtimer_pending(self->keep_alive, NULL))
        time_silence(self);
    if (self->work.served)
        seek_engine(self);
    else
        seek_model(self);
}

static void on_token(void *argument, bool is_first, double seconds) {
    call *self = argument;
    model_metrics *counts = &self->ticket.model->counts;
    if (is_first)
        metrics_observe(&counts->first_token,
                        self->work.started_at - self->about.arrived_at + seconds);
    else
        metrics_observe(&counts->between_tokens, seconds);
}

static bool start(calls *owner, httpd_connection *connection, visit *about, const route *found,
                  failure *problem) {
    if (found->protocol && !(has_room(owner, &about->who, true, problem) &&
                             visit_check_limits(about, owner->books, connection, problem)))
        return false;
    call *self = mem_array(1, sizeof *self);
    if (!self)
        return failure_memory(problem);
    *self = (call){owner, connection, *about, .listing = found->protocol ? NULL : found};
    self->work = (job){found->protocol, NULL, about->id,      about->who.scope, wake,
                       on_token,        self, owner->defaults};
    TAILQ_INSERT_TAIL(&owner->all, self, link);
    self->prepared = evtimer_new(owner->events, on_prepared, self);
    self->wake = evtimer_new(owner->events, on_wake, self);
    self->keep_alive = event_new(owner->events, -1, EV_PERSIST, on_silence, self);
    httpd_take_body(connection, &self->body);
    if (found->is_slow) {
        buffer_add_string(&self->id, id_of(connection, found));
        buffer_add_string(&self->query, httpd_query(connection));
    }
    if (!self->prepared || !self->wake || !self->keep_alive || self->body.failed ||
        self->id.failed || self->query.failed) {
        destroy(self);
        return failure_memory(problem);
    }
    httpd_watch(connection, (httpd_watcher){wake, on_close, self});
    const managed_model *only = model_manager_only(owner->models);
    if (found->is_slow)
        hand_over(self, owner->clerks, answer_slowly, false);
    else if (self->listing || (only && managed_model_is_usable(only)))
        enter_manager(self);
    else
        hand_to_reader(self, read_model_name);
    return true;
}

/* ---- Arriving -------------------------------------------------------------------------------- */

bool calls_is_welcome(void *argument, const httpd_connection *connection, uint64_t *share) {
    const calls *self = argument;
    return visit_is_welcome(self->entrance, connection, share);
}

static bool answer_now(calls *self, httpd_connection *connection, const route *found,
                       const caller *who, failure *problem) {
    buffer reply = {0};
    bool ok = write_answer(self, connection, found, who, &reply, problem);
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
        return start(self, connection, about, found, problem);
    } else if (found->answer ? !answer_now(self, connection, found, &about->who, problem)
                             : !page_reply(connection, problem)) {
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
    if (self->ticket.is_queued)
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
        fail(self, &problem);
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
            fail(each, &problem);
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
        destroy(each);
    }
    metrics_free(&self->counts);
}
