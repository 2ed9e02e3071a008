/* POST /v1/chat/completions */
#include "server/conversation.h"
#include "server/custom_tools.h"
#include "server/inputs.h"
#include "server/openai.h"
#include "server/writer.h"

#include <string.h>

static const unsupported_field unsupported[] = {
    {"audio"},         {"modalities", "[\"text\"]"},
    {"moderation"},    {"add_special_tokens", "false"},
    {"echo", "false"}, {0},
};

/* A choice's lists. The last two are the start and the arguments of a custom tool's open call. */
enum { LOGPROBS, CALLS, HELD_START, HELD_ARGUMENTS };

typedef struct custom_names {
    size_t size;
    char text[]; /* each ends in NUL */
} custom_names;

static bool keep_custom_names(job *self, const buffer *names) {
    custom_names *kept = self->state = arena_array(&self->memory, 1, sizeof *kept + names->size);
    if (!kept)
        return failure_memory(&self->problem);
    kept->size = names->size;
    memcpy(kept->text, buffer_string(names), names->size);
    return true;
}

static bool refuse_zero(json_object *body, const char *name, failure *problem) {
    return !json_get(body, name) || json_object_get_double(json_get(body, name)) != 0 ||
           failure_invalid(problem, name, "must be at least 1, or -1 for no limit");
}

static bool read_options(job *self, json_object *body) {
    ingle_request_options *options = &self->options;
    failure *problem = &self->problem;
    bool logprobs = false;
    if (!field_switch(body, "logprobs", &logprobs, problem))
        return false;
    options->logprobs |= logprobs;
    return refuse_zero(body, "max_tokens", problem) &&
           refuse_zero(body, "max_completion_tokens", problem) &&
           field_integer(body, "top_logprobs", 0, INGLE_MAX_TOP_LOGPROBS, &options->top_logprobs,
                         problem) &&
           (options->logprobs || !options->top_logprobs ||
            failure_invalid(problem, "top_logprobs", "needs logprobs to be true"));
}

static bool read_chat(job *self, json_object *body) {
    if (json_get(body, "web_search_options")) /* even an empty one asks for a search */
        return failure_field(&self->problem, "unsupported_parameter", "web_search_options",
                             "is not supported; leave it out");
    if (json_object_is_type(json_get(body, "function_call"), json_type_object))
        return failure_field(&self->problem, "unsupported_parameter", "function_call",
                             "is not supported; use tools and tool_choice");
    conversation talk = {0};
    bool ok = fields_refuse(body, unsupported, &self->problem) &&
              inputs_read_generation(self, body) && read_options(self, body) &&
              conversation_read_chat(&talk, self, body) && conversation_ask(&talk, self) &&
              keep_custom_names(self, &talk.custom_names);
    conversation_free(&talk);
    return ok;
}

static void open_entry(job_choice *choice, bool streams) {
    write_comma(&choice->lists[CALLS]);
    buffer_add_byte(&choice->lists[CALLS], '{');
    if (streams)
        buffer_add_format(&choice->lists[CALLS], "\"index\":%d,", choice->shown_calls - 1);
}

static bool is_custom(const job *self, const ingle_event *event) {
    const custom_names *names = self->state;
    for (size_t at = 0, size; at < names->size; at += size + 1)
        if ((size = strlen(names->text + at)) == event->text_size &&
            memcmp(names->text + at, event->text, size) == 0)
            return true;
    return false;
}

/* Free text would not show that it is cut off, so the call comes only once it is whole. */
static void add_custom_call(job_choice *choice, bool streams, const ingle_event *event) {
    buffer *start = &choice->lists[HELD_START], *arguments = &choice->lists[HELD_ARGUMENTS];
    if (event->kind == INGLE_EVENT_CALL) {
        buffer_add_format(
            start, "\"id\":\"%s\",\"type\":\"custom\",\"custom\":{\"name\":", event->call_id);
        write_text(start, event->text, event->text_size);
        return;
    }
    if (event->kind == INGLE_EVENT_CALL_ARGUMENTS) {
        buffer_add(arguments, event->text, event->text_size);
        return;
    }
    if (event->call_is_whole) {
        const char *text = buffer_string(arguments);
        size_t size = arguments->size;
        json_object *parsed = custom_tool_input(&text, &size);
        choice->shown_calls++;
        open_entry(choice, streams);
        buffer_add_format(&choice->lists[CALLS], "%s,\"input\":", start->data);
        write_text(&choice->lists[CALLS], text, size);
        buffer_add_string(&choice->lists[CALLS], "}}");
        json_object_put(parsed);
    }
    buffer_free(start);
    buffer_free(arguments);
}

/* A stream gives each event an entry of its own. Otherwise they add up to one for each call. */
static void add_call(job_choice *choice, bool streams, const ingle_event *event) {
    buffer *list = &choice->lists[CALLS];
    bool opens = event->kind == INGLE_EVENT_CALL;
    if (streams && event->kind == INGLE_EVENT_CALL_END)
        return;
    choice->shown_calls += opens;
    if (opens || streams)
        open_entry(choice, streams);
    if (opens) {
        buffer_add_format(
            list, "\"id\":\"%s\",\"type\":\"function\",\"function\":{\"name\":", event->call_id);
        write_text(list, event->text, event->text_size);
        buffer_add_string(list, ",\"arguments\":\"");
    } else if (event->kind == INGLE_EVENT_CALL_ARGUMENTS) {
        buffer_add_string(list, streams ? "\"function\":{\"arguments\":\"" : "");
        write_escaped(list, event->text, event->text_size);
    }
    if (streams || event->kind == INGLE_EVENT_CALL_END)
        buffer_add_string(list, "\"}}");
}

static void write_name(buffer *out, const char *name) {
    bool is_first = out->size && out->data[out->size - 1] == '{';
    buffer_add_format(out, "%s\"%s\":", is_first ? "" : ",", name);
}

static void write_member(buffer *out, const char *name, buffer *escaped) {
    write_name(out, name);
    buffer_add_byte(out, '"');
    write_moved(out, escaped);
    buffer_add_byte(out, '"');
}

static void write_choice(job *self, job_choice *choice) {
    buffer *out = &self->output;
    bool opens = !choice->is_open;
    buffer_add_string(out, self->stream ? "\"delta\":{" : "\"message\":{");
    if (opens)
        buffer_add_string(out, "\"role\":\"assistant\"");
    if (opens && !choice->text.size && choice->lists[CALLS].size)
        buffer_add_string(out, ",\"content\":null");
    else if (opens || choice->text.size)
        write_member(out, "content", &choice->text);
    if (choice->reasoning.size)
        write_member(out, "reasoning_content", &choice->reasoning);
    if (choice->lists[CALLS].size) {
        write_name(out, "tool_calls");
        buffer_add_byte(out, '[');
        write_moved(out, &choice->lists[CALLS]);
        buffer_add_byte(out, ']');
    }
    buffer_add_string(out, self->stream ? "}" : ",\"refusal\":null}");
    choice->is_open = true;
    if (self->stream ? !choice->lists[LOGPROBS].size : !self->options.logprobs) {
        buffer_add_string(out, ",\"logprobs\":null");
        return;
    }
    buffer_add_string(out, ",\"logprobs\":{\"content\":[");
    write_moved(out, &choice->lists[LOGPROBS]);
    buffer_add_string(out, "],\"refusal\":null}");
}

static const openai_shape shape = {"chatcmpl", "chat.completion", "chat.completion.chunk",
                                   write_choice};

static void take(job *self, job_choice *choice, const ingle_event *event) {
    const ingle_model *model = self->served->model;
    openai_spoil_call(self, choice, event);
    if (self->stream && !choice->is_open) /* the role has a chunk of its own */
        openai_write_chunk(self, &shape, choice);
    if (event->kind == INGLE_EVENT_TOKEN) {
        if (self->options.logprobs && !openai_ends_answer(self, event->token))
            openai_add_logprobs(&choice->lists[LOGPROBS], model, event);
        return;
    }
    if (event->kind == INGLE_EVENT_CALL || event->kind == INGLE_EVENT_CALL_ARGUMENTS ||
        event->kind == INGLE_EVENT_CALL_END) {
        if (choice->lists[HELD_START].size ||
            (event->kind == INGLE_EVENT_CALL && is_custom(self, event)))
            add_custom_call(choice, self->stream, event);
        else
            add_call(choice, self->stream, event);
        if (!choice->lists[CALLS].size)
            return;
    }
    if (event->kind == INGLE_EVENT_TEXT)
        write_escaped(&choice->text, event->text, event->text_size);
    if (event->kind == INGLE_EVENT_REASONING)
        write_escaped(&choice->reasoning, event->text, event->text_size);
    if (self->stream)
        openai_write_chunk(self, &shape, choice);
}

static void finish(job *self) {
    openai_finish(self, &shape);
}

const protocol chat_protocol = {read_chat, take, finish};
