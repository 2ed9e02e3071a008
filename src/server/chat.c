/* POST /v1/chat/completions */
#include "server/conversation.h"
#include "server/inputs.h"
#include "server/openai.h"
#include "server/writer.h"

static const unsupported_field unsupported[] = {
    {"audio"},         {"modalities", "[\"text\"]"},
    {"moderation"},    {"add_special_tokens", "false"},
    {"echo", "false"}, {0},
};

enum { LOGPROBS, CALLS }; /* a choice's lists */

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
              conversation_read_chat(&talk, self, body) && conversation_ask(&talk, self);
    conversation_free(&talk);
    return ok;
}

/* Leaves the object open. */
static void open_logprob(buffer *out, const ingle_model *model, ingle_token_value entry) {
    buffer_add_string(out, "{\"token\":");
    openai_write_token(out, model, entry.token);
    buffer_add_string(out, ",\"logprob\":");
    openai_write_logprob(out, entry.value);
    buffer_add_string(out, ",\"bytes\":[");
    size_t size;
    const char *bytes = ingle_token_bytes(model, entry.token, &size);
    for (size_t i = 0; i < size; i++)
        buffer_add_format(out, "%s%d", i ? "," : "", (uint8_t)bytes[i]);
    buffer_add_byte(out, ']');
}

static void add_logprobs(buffer *list, const ingle_model *model, const ingle_event *event) {
    write_comma(list);
    open_logprob(list, model, (ingle_token_value){event->token, event->logprob});
    buffer_add_string(list, ",\"top_logprobs\":[");
    for (int32_t i = 0; i < event->top_count; i++) {
        buffer_add_string(list, i ? "," : "");
        open_logprob(list, model, event->top[i]);
        buffer_add_byte(list, '}');
    }
    buffer_add_string(list, "]}");
}

/* A stream gives each event an entry of its own. Otherwise they add up to one for each call. */
static void add_call(buffer *list, bool streams, const ingle_event *event) {
    bool opens = event->kind == INGLE_EVENT_CALL;
    if (opens || streams) {
        write_comma(list);
        buffer_add_byte(list, '{');
    }
    if (streams)
        buffer_add_format(list, "\"index\":%d,", event->call_index);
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

static bool ends_answer(const job *self, int32_t token) {
    const ingle_request_options *options = &self->options;
    for (size_t i = 0; i < options->stop_token_count; i++)
        if (options->stop_tokens[i] == token)
            return true;
    return !options->ignore_eos && ingle_token_ends(self->served->model, token);
}

static void take(job *self, job_choice *choice, const ingle_event *event) {
    const ingle_model *model = self->served->model;
    if (self->stream && !choice->is_open) /* the role has a chunk of its own */
        openai_write_chunk(self, &shape, choice);
    if (event->kind == INGLE_EVENT_TOKEN) {
        if (self->options.logprobs && !ends_answer(self, event->token))
            add_logprobs(&choice->lists[LOGPROBS], model, event);
        return;
    }
    if (event->kind == INGLE_EVENT_CALL_END && self->stream)
        return;
    if (event->kind == INGLE_EVENT_CALL || event->kind == INGLE_EVENT_CALL_ARGUMENTS ||
        event->kind == INGLE_EVENT_CALL_END)
        add_call(&choice->lists[CALLS], self->stream, event);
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
