/* The replies of POST /api/chat and /api/generate. */
#include "server/ollama.h"

#include "base/memory.h"
#include "base/system.h"
#include "server/openai.h"
#include "server/writer.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <time.h>

/* A choice's lists. The last is the open call, which is sent only once it is whole. */
enum { LOGPROBS, CALLS, HELD };

double ollama_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void ollama_write_time(buffer *out, double unix_seconds) {
    char date[32] = "";
    time_t whole = (time_t)MIN(MAX(unix_seconds, 0), 2.5e11);
    strftime(date, sizeof date, "%Y-%m-%dT%H:%M:%S", gmtime_r(&whole, &(struct tm){0}));
    buffer_add_format(out, "\"%s.%06dZ\"", date, (int)((unix_seconds - floor(unix_seconds)) * 1e6));
}

/* Clients divide by these, so none is 0. */
static void write_duration(buffer *out, const char *name, double seconds) {
    buffer_add_format(out, ",\"%s_duration\":%" PRId64, name, (int64_t)MAX(seconds * 1e9, 1));
}

void ollama_open_reply(job *self) {
    buffer_add_string(&self->output, "{\"model\":");
    write_string(&self->output, ((const ollama_state *)self->state)->model);
}

void ollama_write_totals(job *self) {
    write_duration(&self->output, "total", system_seconds() - self->arrived_at);
    write_duration(&self->output, "load", self->ready_at - self->arrived_at);
    buffer_add_format(&self->output, ",\"prompt_eval_count\":%" PRId64, self->usage.prompt_tokens);
}

void ollama_write_error_line(buffer *out, const failure *problem) {
    buffer_add_string(out, "{\"error\":");
    write_string(out, problem->error.message);
    buffer_add_string(out, "}\n");
}

static void write_member(buffer *out, const char *name, const char *brackets, buffer *inside) {
    buffer_add_format(out, ",\"%s\":%c", name, brackets[0]);
    write_moved(out, inside);
    buffer_add_byte(out, brackets[1]);
}

/* Moves what the choice holds into an object, which stays open. */
static void open_piece(buffer *out, const ollama_state *state, job_choice *choice) {
    buffer_add_string(out, "{\"model\":");
    write_string(out, state->model);
    buffer_add_string(out, ",\"created_at\":");
    ollama_write_time(out, ollama_now());
    buffer_add_string(out, state->is_chat ? ",\"message\":{\"role\":\"assistant\"" : "");
    write_member(out, state->is_chat ? "content" : "response", "\"\"", &choice->text);
    if (choice->reasoning.size)
        write_member(out, "thinking", "\"\"", &choice->reasoning);
    if (choice->lists[CALLS].size)
        write_member(out, "tool_calls", "[]", &choice->lists[CALLS]);
    buffer_add_string(out, state->is_chat ? "}" : "");
    if (choice->lists[LOGPROBS].size)
        write_member(out, "logprobs", "[]", &choice->lists[LOGPROBS]);
}

static void send_piece(job *self, job_choice *choice) {
    open_piece(&self->output, self->state, choice);
    buffer_add_string(&self->output, ",\"done\":false}\n");
}

void ollama_write_moved(job *self, const char *model, const char *reason) {
    ollama_state state = {model, self->protocol == &ollama_chat_protocol};
    self->stream = false;
    open_piece(&self->output, &state, &(job_choice){0});
    buffer_add_format(&self->output, ",\"done\":true,\"done_reason\":\"%s\"}", reason);
}

static void add_call(job_choice *choice, const ingle_event *event) {
    buffer *held = &choice->lists[HELD];
    if (event->kind == INGLE_EVENT_CALL) {
        buffer_add_format(held,
                          "{\"id\":\"%s\",\"function\":{\"index\":%d,\"name\":", event->call_id,
                          choice->shown_calls);
        write_text(held, event->text, event->text_size);
        buffer_add_string(held, ",\"arguments\":");
    } else if (event->kind == INGLE_EVENT_CALL_ARGUMENTS) {
        size_t start = held->size;
        write_json(held, event->text);
        for (size_t at = start; at < held->size; at++) /* which only white space can be */
            if (held->data[at] == '\n' || held->data[at] == '\r')
                held->data[at] = ' ';
    } else if (event->call_is_whole) {
        choice->shown_calls++;
        write_comma(&choice->lists[CALLS]);
        write_moved(&choice->lists[CALLS], held);
        buffer_add_string(&choice->lists[CALLS], "}}");
    } else {
        buffer_free(held);
    }
}

static void take(job *self, job_choice *choice, const ingle_event *event) {
    const ollama_state *state = self->state;
    if (event->kind == INGLE_EVENT_TOKEN && !openai_ends_answer(self, event->token)) {
        if (self->options.logprobs)
            openai_add_logprobs(&choice->lists[LOGPROBS], self->served->model, event);
        if (state->gives_context)
            buffer_add_format(&self->kept, ",%d", event->token);
    }
    if (event->kind == INGLE_EVENT_CALL || event->kind == INGLE_EVENT_CALL_ARGUMENTS ||
        event->kind == INGLE_EVENT_CALL_END)
        add_call(choice, event);
    if (event->kind == INGLE_EVENT_TEXT)
        write_escaped(&choice->text, event->text, event->text_size);
    if (event->kind == INGLE_EVENT_REASONING)
        write_escaped(&choice->reasoning, event->text, event->text_size);
    if (self->stream && (choice->text.size || choice->reasoning.size || choice->lists[CALLS].size))
        send_piece(self, choice);
}

static void finish(job *self) {
    const ollama_state *state = self->state;
    const job_usage *usage = &self->usage;
    buffer *out = &self->output;
    open_piece(out, state, self->choices);
    buffer_add_format(out, ",\"done\":true,\"done_reason\":\"%s\"",
                      self->choices->finish == INGLE_FINISH_LENGTH ? "length" : "stop");
    if (state->gives_context)
        write_member(out, "context", "[]", &self->kept);
    ollama_write_totals(self);
    buffer_add_format(out, ",\"prompt_eval_cached_count\":%" PRId64, usage->cached_tokens);
    write_duration(out, "prompt_eval", usage->first_token_seconds);
    buffer_add_format(out, ",\"eval_count\":%" PRId64, usage->generated_tokens);
    write_duration(out, "eval", usage->last_token_seconds - usage->first_token_seconds);
    buffer_add_string(out, self->stream ? "}\n" : "}");
}

/* Clients take neither a comment nor an empty line. */
static void keep_alive(job *self) {
    send_piece(self, &(job_choice){0});
}

static void fail(job *self, const failure *problem) {
    ollama_write_error_line(&self->output, problem);
}

/* ---- Errands --------------------------------------------------------------------------------- */

static bool peek_at_answer(job *self, json_object *body) {
    bool is_empty = self->protocol == &ollama_chat_protocol
                        ? !json_length(json_get(body, "messages"))
                        : !json_object_get_string_len(json_get(body, "prompt")) &&
                              !json_length(json_get(body, "images")) &&
                              !json_object_get_string_len(json_get(body, "suffix"));
    bool ok = ollama_read_stay(self, body);
    self->only_loads = is_empty;
    if (is_empty && self->sets_stay && self->stay_seconds == 0)
        self->errand = ERRAND_UNLOAD;
    return ok;
}

static bool peek_at_errand(job *self, json_object *body) {
    self->errand = self->protocol == &ollama_show_protocol   ? ERRAND_SHOW
                   : self->protocol == &ollama_pull_protocol ? ERRAND_PULL
                                                             : ERRAND_DELETE;
    self->stream = self->errand == ERRAND_PULL;
    if (!json_object_get_string_len(json_get(body, "model")) &&
        !json_object_get_string_len(json_get(body, "name")))
        return failure_field(&self->problem, "missing_required_parameter", "model", "is required");
    return !self->stream || field_switch(body, "stream", &self->stream, &self->problem);
}

const protocol ollama_chat_protocol = {ollama_read_chat, take, finish, NULL, keep_alive, fail, NULL,
                                       peek_at_answer,   true};
const protocol ollama_generate_protocol = {
    ollama_read_generate, take, finish, NULL, keep_alive, fail, NULL, peek_at_answer, true};
const protocol ollama_show_protocol = {.peek = peek_at_errand};
const protocol ollama_pull_protocol = {.peek = peek_at_errand, .streams_lines = true};
const protocol ollama_delete_protocol = {.peek = peek_at_errand};
