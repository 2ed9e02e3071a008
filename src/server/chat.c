/* POST /v1/chat/completions */
#include "server/inputs.h"
#include "server/openai.h"
#include "server/writer.h"

#include <string.h>

static const unsupported_field unsupported[] = {
    {"function_call", "\"none\""},
    {"audio"},
    {"modalities", "[\"text\"]"},
    {"moderation"},
    {"verbosity", "\"medium\""},
    {"echo", "false"},
    {0},
};

/* Tools can be shown to the model, but its calls are not read back. */
static bool refuse_calls(json_object *body, failure *problem) {
    static const unsupported_field choices[] = {{"tool_choice", "\"auto\""}, {0}};
    const char *choice = json_get_string(body, "tool_choice");
    if (json_get(body, "web_search_options")) /* even an empty one asks for a search */
        return failure_field(problem, "unsupported_parameter", "web_search_options",
                             "is not supported; leave it out");
    if (choice && strcmp(choice, "none") == 0)
        return true;
    return fields_refuse(body, choices, problem) &&
           (!json_length(json_get(body, "tools")) ||
            failure_field(problem, "unsupported_parameter", "tools",
                          "is supported only with a tool_choice of \"none\""));
}

static bool read_options(job *self, json_object *body) {
    ingle_request_options *options = &self->options;
    failure *problem = &self->problem;
    return field_integer(body, "max_tokens", 1, INT32_MAX, &options->max_tokens, problem) &&
           field_integer(body, "max_completion_tokens", 1, INT32_MAX, &options->max_tokens,
                         problem) &&
           field_switch(body, "logprobs", &options->logprobs, problem) &&
           field_integer(body, "top_logprobs", 0, INGLE_MAX_TOP_LOGPROBS, &options->top_logprobs,
                         problem) &&
           (options->logprobs || !options->top_logprobs ||
            failure_invalid(problem, "top_logprobs", "needs logprobs to be true"));
}

static bool read_chat(job *self, json_object *body) {
    if (!fields_refuse(body, unsupported, &self->problem) || !refuse_calls(body, &self->problem) ||
        !inputs_read_generation(self, body) || !read_options(self, body) ||
        !job_make_prompts(self, 1, "messages"))
        return false;
    ingle_prompt *prompt = inputs_read_conversation(self, body);
    bool ok = prompt && job_set_prompt(self, 0, prompt);
    ingle_prompt_free(prompt);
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

static void write_member(buffer *out, const char *name, buffer *escaped) {
    buffer_add_format(out, "%s\"%s\":\"", out->size && out->data[out->size - 1] == '{' ? "" : ",",
                      name);
    write_moved(out, escaped);
    buffer_add_byte(out, '"');
}

static void write_choice(job *self, job_choice *choice) {
    buffer *out = &self->output;
    bool opens = !choice->is_open;
    buffer_add_string(out, self->stream ? "\"delta\":{" : "\"message\":{");
    if (opens)
        buffer_add_string(out, "\"role\":\"assistant\"");
    if (opens || choice->text.size)
        write_member(out, "content", &choice->text);
    if (choice->reasoning.size)
        write_member(out, "reasoning_content", &choice->reasoning);
    buffer_add_string(out, self->stream ? "}" : ",\"refusal\":null}");
    choice->is_open = true;
    if (self->stream ? !choice->lists[0].size : !self->options.logprobs) {
        buffer_add_string(out, ",\"logprobs\":null");
        return;
    }
    buffer_add_string(out, ",\"logprobs\":{\"content\":[");
    write_moved(out, &choice->lists[0]);
    buffer_add_string(out, "],\"refusal\":null}");
}

static const openai_shape shape = {"chatcmpl", "chat.completion", "chat.completion.chunk",
                                   write_choice};

static void take(job *self, job_choice *choice, const ingle_event *event) {
    const ingle_model *model = self->served->model;
    if (self->stream && !choice->is_open) /* the role has a chunk of its own */
        openai_write_chunk(self, &shape, choice);
    if (event->kind == INGLE_EVENT_TOKEN) {
        bool is_end = !self->options.ignore_eos && ingle_token_ends(model, event->token);
        if (self->options.logprobs && !is_end)
            add_logprobs(&choice->lists[0], model, event);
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

const dialect chat_dialect = {read_chat, take, finish};
