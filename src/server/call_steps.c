/* A call's way to the engine: to its model, and through the workers that read and compile it. */
#include "base/memory.h"
#include "base/system.h"
#include "base/thread.h"
#include "server/call.h"
#include "server/early.h"
#include "server/transcriptions.h"

#include <string.h>

enum { LARGE_BODY_BYTES = 256000, MANY_CHOICES = 8, MAX_FETCHING = 256 };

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
    if (!job_starts_again(&self->work))
        buffer_free(&self->body);
    event_active(self->prepared, EV_TIMEOUT, 0);
}

static void *fetch(void *argument) {
    call *self = argument;
    media_fetch(&self->work.images, &self->work.is_cancelled, &self->work.problem);
    event_active(self->prepared, EV_TIMEOUT, 0);
    return NULL;
}

/* The body is parsed again later, as it would take much more memory to wait in that form. */
static void read_model_name(void *argument) {
    call *self = argument;
    failure *problem = &self->work.problem;
    const protocol *spoken = self->work.protocol;
    json_object *fields, *name = NULL;
    if (job_parse(&self->work, buffer_string(&self->body), self->body.size, &fields) &&
        field_typed(fields, "model", json_type_string, &name, problem) && spoken->peek)
        spoken->peek(&self->work, fields);
    if (!spoken->read && !json_object_get_string_len(name)) /* Ollama's older field */
        name = json_get(fields, "name");
    catalog_copy_name(self->ticket.name, json_object_get_string(name),
                      (size_t)json_object_get_string_len(name));
    self->ticket.priority = json_object_get_int(json_get(fields, "priority"));
    json_object *stream = json_get(fields, "stream");
    self->wants_stream = json_object_is_type(stream, json_type_boolean) &&
                         json_object_get_boolean(stream) && early_may_stream(spoken);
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

void call_hand_over(call *self, workers *crew, void (*run)(void *user), bool is_large) {
    self->is_preparing = true;
    self->crew = crew;
    self->preparation = (worker_task){run, self, is_large, self->about.who.scope};
    workers_add(crew, &self->preparation);
}

/* A few bytes may hold many pixels or samples, or name them. */
static bool is_slow_to_read(const call *self) {
    const served_model *served = self->work.served;
    const ingle_model_info *info = served ? ingle_model_describe(served->model) : NULL;
    const char *body = buffer_string(&self->body);
    return self->body.size > LARGE_BODY_BYTES ||
           (info && (info->sees_images || info->hears_audio) &&
            (strstr(body, "\"image") || strstr(body, "_image\"") || strstr(body, "\"audio") ||
             strstr(body, "_audio\"")));
}

static void hand_to_reader(call *self, void (*run)(void *user)) {
    call_hand_over(self, self->owner->readers, run, is_slow_to_read(self));
}

bool call_start_thread(call *self, void *(*run)(void *user)) {
    self->crew = NULL;
    self->is_preparing = self->has_thread = thread_start(&self->thread, run, self) == 0;
    self->owner->thread_count += self->has_thread;
    return self->has_thread || failure_memory(&self->work.problem);
}

/* Its last act is to activate `prepared`. */
void call_join_thread(call *self) {
    if (self->has_thread)
        pthread_join(self->thread, NULL);
    self->owner->thread_count -= self->has_thread;
    self->has_thread = false;
}

/* How long a model stays is everyone's concern, so only an admin has a say. */
static void begin_job(call *self) {
    job *work = &self->work;
    if (work->sets_stay && self->about.who.is_admin)
        model_manager_set_stay(self->owner->models, self->ticket.model, work->stay_seconds);
    work->served = &self->ticket.served;
    work->ready_at = system_seconds();
    if (self->speech)
        transcription_advance(self);
    else
        hand_to_reader(self, prepare);
}

void call_leave_manager(call *self) {
    if (self->work.wanted_context)
        model_manager_grow(self->owner->models, &self->ticket, self->work.wanted_context);
    model_manager_leave(self->owner->models, &self->ticket);
    self->ticket.model = NULL;
    self->has_entered = false;
    self->work.served = NULL;
    self->work.wanted_context = 0;
}

/* It lets go of its model meanwhile, which may have to make room, and then starts again. */
static void begin_fetch(call *self) {
    job *work = &self->work;
    call_leave_manager(self);
    if (self->owner->thread_count >= MAX_FETCHING &&
        !accounts_is_below_share(self->owner->books, &self->about.who,
                                 queue_threads_of(self->owner, &self->about.who), MAX_FETCHING))
        (void)failure_set(&work->problem, 429, "server_busy",
                          "the limit of %d requests are fetching images; try again shortly",
                          MAX_FETCHING);
    if (work->problem.status || !call_start_thread(self, fetch))
        call_fail(self, &work->problem);
}

void call_enter_manager(call *self) {
    self->has_entered = true;
    self->ticket.only_looks = self->listing || self->next_step;
    self->ticket.ready = self->prepared;
    self->ticket.problem = &self->work.problem;
    self->ticket.work = self->ticket.only_looks ? NULL : &self->work;
    self->ticket.who = &self->about.who;
    model_manager_enter(self->owner->models, &self->ticket);
}

/* Takes the next step of a call that has no model yet. */
static void seek_model(call *self) {
    job *work = &self->work;
    if (self->listing && !self->listing->is_slow)
        calls_write_answer(self->owner, self->connection, self->listing, &self->about.who,
                           &work->output, &work->problem);
    if (!self->listing && self->has_entered && !self->ticket.model)
        caller_check_model(&self->about.who, self->owner->models, NULL, NULL, &work->problem);
    if (work->problem.status)
        call_fail(self, &work->problem);
    else if (self->listing)
        call_succeed(self);
    else if (self->has_entered)
        begin_job(self);
    else
        call_enter_manager(self);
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
    if (work->images.is_wanted && !work->problem.status) {
        begin_fetch(self);
    } else if (work->wanted_context && !work->problem.status && !self->is_admitted) {
        call_leave_manager(self);
        call_enter_manager(self);
    } else if (!is_ready && job_needs_grammar(work)) {
        call_hand_over(self, owner->compilers, compile, self->preparation.run == compile);
    } else if (!is_ready && !(queue_has_room(owner, &self->about.who, false, &work->problem) &&
                              queue_charge_grammar(self))) {
        call_fail(self, &work->problem);
    } else if (!is_ready && job_is_slow_to_submit(work)) {
        self->is_admitted = true;
        call_hand_over(self, owner->readers, submit,
                       work->choice_count > MANY_CHOICES || self->grammar_bytes > SMALL_GRAMMAR);
    } else {
        call_pump(self);
    }
}

static void on_prepared(evutil_socket_t file, short what, void *argument) {
    (void)file;
    (void)what;
    call *self = argument;
    self->is_preparing = false;
    call_join_thread(self);
    if (!self->connection) {
        call_destroy(self);
        return;
    }
    if ((self->wants_stream || self->work.stream) && !evtimer_pending(self->keep_alive, NULL))
        call_time_silence(self);
    if (self->work.errand != ERRAND_ANSWER)
        errands_advance(self);
    else if (self->work.served && self->speech)
        transcription_advance(self);
    else if (self->work.served)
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

bool call_open(calls *owner, httpd_connection *connection, visit *about, const route *found,
               failure *problem) {
    bool uses_model = found->protocol && found->protocol->read;
    if (uses_model && !(queue_has_room(owner, &about->who, true, problem) &&
                        visit_check_limits(about, owner->books, connection, problem)))
        return false;
    call *self = mem_array(1, sizeof *self);
    if (!self)
        return failure_memory(problem);
    *self = (call){owner, connection, *about, .listing = found->protocol ? NULL : found};
    self->work =
        (job){found->protocol, NULL, about->id,       about->who.scope,     call_wake,
              on_token,        self, owner->defaults, {owner->media_hosts}, about->arrived_at};
    TAILQ_INSERT_TAIL(&owner->all, self, link);
    self->prepared = evtimer_new(owner->events, on_prepared, self);
    self->wake = evtimer_new(owner->events, call_on_wake, self);
    self->keep_alive = event_new(owner->events, -1, EV_PERSIST, call_on_silence, self);
    httpd_take_body(connection, &self->body);
    if (found->is_slow) {
        buffer_add_string(&self->id, calls_id_of(connection, found));
        buffer_add_string(&self->query, httpd_query(connection));
    }
    if (!self->prepared || !self->wake || !self->keep_alive || self->body.failed ||
        self->id.failed || self->query.failed) {
        call_destroy(self);
        return failure_memory(problem);
    }
    httpd_watch(connection, (httpd_watcher){call_wake, call_on_close, self});
    const managed_model *only = model_manager_only(owner->models);
    if (found->is_slow)
        call_hand_over(self, owner->clerks, answer_slowly, false);
    else if (transcription_is(found->protocol))
        transcription_read(self);
    else if (self->listing || (only && managed_model_is_usable(only) && !found->protocol->peek))
        call_enter_manager(self);
    else
        hand_to_reader(self, read_model_name);
    return true;
}
