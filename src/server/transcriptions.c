#include "server/transcriptions.h"

#include "base/memory.h"
#include "base/utf8.h"
#include "server/form.h"
#include "server/writer.h"

#include <string.h>
#include <strings.h>

enum { MAX_TRANSCRIBING = 256, MAX_FIELD_BYTES = 1000000 };

typedef struct reply_format {
    const char *name, *content_type;
    bool has_timestamps;
} reply_format;

static const reply_format formats[] = {
    {"json", "application/json"},
    {"text", "text/plain; charset=utf-8"},
    {"verbose_json", "application/json", true},
    {"srt", "text/plain; charset=utf-8", true},
    {"vtt", "text/vtt; charset=utf-8", true},
};

typedef struct transcription {
    char *content_type; /* of the request */
    const reply_format *format;
    ingle_audio audio; /* in the call's body */
    ingle_transcribe_options options;
    bool streams, has_started;
    size_t streamed_bytes; /* of the text */

    pthread_mutex_t lock; /* for what the thread has to report */
    job_usage usage;
    buffer events;
} transcription;

/* Only its presence counts: it marks a protocol that runs a model. */
static bool read_no_json(job *self, json_object *body) {
    (void)body;
    return failure_set(&self->problem, 400, "invalid_form", "the body must be a form");
}

const protocol transcriptions_protocol = {read_no_json, .purpose = INGLE_PURPOSE_TRANSCRIBE};
const protocol translations_protocol = {read_no_json, .purpose = INGLE_PURPOSE_TRANSCRIBE};

/* ---- The form -------------------------------------------------------------------------------- */

/* An empty field counts as absent, and leaves NULL. */
static bool copy_text(job *work, const form_field *field, const char *name, const char **text) {
    *text = NULL;
    if (!field || !field->size)
        return true;
    if (field->size > MAX_FIELD_BYTES)
        return failure_invalid(&work->problem, name, "is over the limit of %s",
                               string_bytes(MAX_FIELD_BYTES).text);
    if (utf8_valid_size(field->value, field->size) < field->size ||
        memchr(field->value, '\0', field->size))
        return failure_invalid(&work->problem, name, "must be UTF-8 text");
    *text = arena_string(&work->memory, field->value, field->size);
    return *text || failure_memory(&work->problem);
}

static bool read_text(job *work, const form *fields, const char *name, const char **text) {
    const form_field *field = form_next(fields, name, NULL);
    return (!field || !form_next(fields, name, field) ||
            failure_invalid(&work->problem, name, "must be given once")) &&
           copy_text(work, field, name, text);
}

static bool read_format(job *work, const form *fields, transcription *self) {
    const char *name, *stream;
    if (!read_text(work, fields, "response_format", &name) ||
        !read_text(work, fields, "stream", &stream))
        return false;
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (strcasecmp(name ? name : "json", formats[i].name) == 0)
            self->format = &formats[i];
    if (!self->format)
        return failure_invalid(&work->problem, "response_format",
                               "must be json, text, verbose_json, srt or vtt");
    self->options.timestamps = self->format->has_timestamps;
    self->streams = stream && (strcasecmp(stream, "true") == 0 || strcmp(stream, "1") == 0);
    if (stream && !self->streams && strcasecmp(stream, "false") != 0 && strcmp(stream, "0") != 0)
        return failure_invalid(&work->problem, "stream", "must be true or false");
    return !self->streams || !self->options.timestamps ||
           failure_invalid(&work->problem, "stream", "needs the response_format json or text");
}

static bool read_sampling(job *work, const form *fields, ingle_transcribe_options *options) {
    const char *temperature, *seed;
    char *end = "";
    if (!read_text(work, fields, "temperature", &temperature) ||
        !read_text(work, fields, "seed", &seed))
        return false;
    options->temperature = temperature ? strtof(temperature, &end) : 0;
    if (*end || !(options->temperature >= 0 && options->temperature <= 2))
        return failure_invalid(&work->problem, "temperature", "must be a number from 0 to 2");
    options->has_seed = seed != NULL;
    options->seed = seed ? strtoull(seed, &end, 10) : 0;
    return !*end || failure_invalid(&work->problem, "seed", "must be an integer");
}

static bool refuse_unsupported(job *work, const form *fields) {
    static const struct {
        const char *name, *harmless, *reason;
    } table[] = {
        {"timestamp_granularities", "segment", "can only be segment, as ingle does not time words"},
        {"include", "", "is not supported; verbose_json has log-probabilities"},
        {"known_speaker_names", "", "is not supported, as Whisper does not tell speakers apart"},
    };
    for (size_t i = 0; i < COUNT_OF(table); i++)
        for (const form_field *each = NULL; (each = form_next(fields, table[i].name, each));)
            if (each->size && (each->size != strlen(table[i].harmless) ||
                               strncasecmp(each->value, table[i].harmless, each->size) != 0))
                return failure_field(&work->problem, "unsupported_parameter", table[i].name, "%s",
                                     table[i].reason);
    return true;
}

static bool read_fields(call *owner, const form *fields) {
    job *work = &owner->work;
    transcription *self = owner->speech;
    const form_field *file = form_next(fields, "file", NULL);
    const char *model;
    if (!file || form_next(fields, "file", file))
        return failure_invalid(&work->problem, "file", "must be given once, and hold a recording");
    self->audio = (ingle_audio){file->value, file->size};
    if (!read_text(work, fields, "model", &model))
        return false;
    if (model && strcasecmp(model, "whisper-1") != 0) /* which many apps cannot but ask for */
        catalog_copy_name(owner->ticket.name, model, strlen(model));
    return read_text(work, fields, "language", &self->options.language) &&
           read_text(work, fields, "prompt", &self->options.prompt) &&
           read_format(work, fields, self) && read_sampling(work, fields, &self->options) &&
           refuse_unsupported(work, fields);
}

static void read_form(void *argument) {
    call *owner = argument;
    form fields;
    if (form_parse(owner->speech->content_type, buffer_string(&owner->body), owner->body.size,
                   &fields, &owner->work.problem) &&
        read_fields(owner, &fields))
        owner->wants_stream = owner->speech->streams;
    event_active(owner->prepared, EV_TIMEOUT, 0);
}

void transcription_read(call *owner) {
    const char *type = httpd_header(owner->connection, "Content-Type");
    transcription *self = owner->speech = mem_array(1, sizeof *self);
    if (self)
        *self = (transcription){mem_string(type ? type : ""), .lock = PTHREAD_MUTEX_INITIALIZER};
    if (self && self->content_type) {
        call_hand_over(owner, owner->owner->readers, read_form, owner->body.size > MAX_FIELD_BYTES);
        return;
    }
    (void)failure_memory(&owner->work.problem);
    event_active(owner->prepared, EV_TIMEOUT, 0);
}

/* ---- On its own thread ----------------------------------------------------------------------- */

static void write_event(buffer *out, const char *kind, const char *key, const char *text) {
    buffer_add_format(out, "data: {\"type\":\"transcript.text.%s\",\"%s\":", kind, key);
    write_string(out, text);
    buffer_add_string(out, "}\n\n");
}

static bool note_window(void *argument, const ingle_transcript *so_far, double total_seconds) {
    (void)total_seconds;
    call *owner = argument;
    transcription *self = owner->speech;
    const char *news = so_far->text + self->streamed_bytes;
    self->streamed_bytes += strlen(news);
    pthread_mutex_lock(&self->lock);
    self->usage = (job_usage){so_far->prompt_tokens, 0, so_far->generated_tokens};
    if (self->streams && *news)
        write_event(&self->events, "delta", "delta", news);
    pthread_mutex_unlock(&self->lock);
    call_wake(owner);
    return true;
}

static bool is_cancelled(void *argument) {
    return ((const call *)argument)->work.is_cancelled;
}

static void blame(failure *problem) {
    const ingle_error *error = &problem->error;
    bool is_file = error->status == INGLE_ERROR_FORMAT || error->status == INGLE_ERROR_LIMIT ||
                   error->status == INGLE_ERROR_UNSUPPORTED;
    if (error->status == INGLE_ERROR_IO) /* the weights' files, as the recording is in memory */
        failure_write(problem, 500, "model_error", NULL);
    else
        failure_write_error(problem, is_file ? "file" : error->field);
}

static void *transcribe(void *argument) {
    call *owner = argument;
    job *work = &owner->work;
    transcription *self = owner->speech;
    ingle_error *error = &work->problem.error;
    ingle_transcript *all =
        ingle_transcribe(work->served->model, &self->audio, &self->options, error);
    size_t size = 0;
    char *text = all && !self->streams
                     ? ingle_transcript_format(all, self->format->name, &size, error)
                     : NULL;
    if (text)
        buffer_add(&work->output, text, size);
    else if (all && self->streams)
        write_event(&work->output, "done", "text", all->text);
    else
        blame(&work->problem);
    ingle_free(text);
    ingle_transcript_free(all);
    buffer_free(&owner->body);
    event_active(owner->prepared, EV_TIMEOUT, 0);
    return NULL;
}

/* ---- On the event loop ----------------------------------------------------------------------- */

/* It counts in the queue as a job with one choice. */
static bool start(call *owner) {
    job *work = &owner->work;
    transcription *self = owner->speech;
    const caller *who = &owner->about.who;
    const calls *all = owner->owner;
    self->options.translate = work->protocol == &translations_protocol;
    self->options.on_progress = note_window;
    self->options.cancels = is_cancelled;
    self->options.user = owner;
    self->options.share = who->scope;
    work->n = 1;
    if (!caller_check_model(who, all->models, work->served->name, NULL, &work->problem))
        return false;
    if (all->thread_count >= MAX_TRANSCRIBING &&
        !accounts_is_below_share(all->books, who, queue_threads_of(all, who), MAX_TRANSCRIBING))
        return failure_set(&work->problem, 429, "server_busy",
                           "the limit of %d recordings are being transcribed; try again shortly",
                           MAX_TRANSCRIBING);
    self->has_started = owner->is_admitted = true;
    return job_make_prompts(work, 1, "file") && call_start_thread(owner, transcribe);
}

void transcription_report(call *owner) {
    transcription *self = owner->speech;
    if (!owner->connection || !self->has_started)
        return;
    pthread_mutex_lock(&self->lock);
    job_usage usage = self->usage;
    buffer events = self->events;
    self->events = (buffer){.failed = events.failed};
    pthread_mutex_unlock(&self->lock);
    visit_charge(&owner->about, &usage);
    if (events.size && !events.failed)
        call_send(owner, &events);
    buffer_free(&events);
}

void transcription_advance(call *owner) {
    job *work = &owner->work;
    transcription *self = owner->speech;
    if (!self->has_started) {
        if (!start(owner))
            call_fail(owner, &work->problem);
        return;
    }
    transcription_report(owner);
    work->usage = self->usage;
    work->submitted = work->finished = 1;
    if (!work->problem.status && (work->output.failed || self->events.failed))
        (void)failure_memory(&work->problem);
    if (work->problem.status) {
        call_fail(owner, &work->problem);
        return;
    }
    if (self->streams)
        call_send(owner, &work->output);
    owner->content_type = self->format->content_type;
    call_succeed(owner);
}

void transcription_free(transcription *self) {
    if (!self)
        return;
    pthread_mutex_destroy(&self->lock);
    buffer_free(&self->events);
    free(self->content_type);
    free(self);
}
