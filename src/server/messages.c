/* The replies of Anthropic's Messages. */
#include "server/messages.h"

#include "server/blocks.h"
#include "server/inputs.h"
#include "server/writer.h"

#include <inttypes.h>
#include <string.h>

enum { HELD = BLOCKS_LIST_COUNT }; /* the choice's list with the events of an unfinished call */

/* A tool whose calls are not streamed as most are. */
typedef struct special_tool {
    const char *name;
    bool is_eager;      /* its client takes input that may turn out to be broken */
    bool needs_nothing; /* it would run on an empty input */
    const struct special_tool *next;
} special_tool;

typedef struct message_state {
    block open;
    const char *stop; /* the stop string that has matched, or NULL */
    const special_tool *tools;
    special_tool called; /* by the open block; zeroed for an ordinary one */
} message_state;

/* ---- Reading --------------------------------------------------------------------------------- */

static bool read_format(job *self, json_object *body) {
    json_object *format = json_get(json_get(body, "output_config"), "format");
    return format ? inputs_read_format(self, format, "output_config.format")
                  : inputs_read_format(self, json_get(body, "output_format"), "output_format");
}

static bool keep_tool(job *self, special_tool tool) {
    message_state *state = self->state;
    if (!tool.name || (!tool.is_eager && !tool.needs_nothing))
        return true;
    special_tool *copy = arena_array(&self->memory, 1, sizeof *copy);
    if (!copy)
        return failure_memory(&self->problem);
    *copy = tool;
    copy->next = state->tools;
    state->tools = copy;
    return job_keep(self, tool.name, &copy->name);
}

/* The eager ones come last, so they are found first. */
static bool keep_tools(job *self, json_object *functions, json_object *tools) {
    bool ok = true;
    for (size_t i = 0; ok && i < json_length(functions); i++) {
        json_object *function = json_get(json_object_array_get_idx(functions, i), "function");
        json_object *required = json_get(json_get(function, "parameters"), "required");
        ok = keep_tool(self, (special_tool){json_get_string(function, "name"),
                                            .needs_nothing = !json_length(required)});
    }
    for (size_t i = 0; ok && i < json_length(tools); i++) {
        json_object *tool = json_object_array_get_idx(tools, i);
        special_tool eager = {json_get_string(tool, "name")};
        ok = (field_switch(tool, "eager_input_streaming", &eager.is_eager, &self->problem) ||
              failure_within(&self->problem, "tools[%zu]", i)) &&
             keep_tool(self, eager);
    }
    return ok;
}

static bool refuse_resumption(json_object *body, failure *problem) {
    static const unsupported_field token[] = {{"token"}, {0}};
    return fields_refuse(json_get(body, "resumption"), token, problem) ||
           failure_within(problem, "resumption");
}

static bool read_request(job *self, json_object *body) {
    static const unsupported_field unsupported[] = {
        {"mcp_servers"}, {"container"}, {"compaction"}, {"n", "1"}, {0}};
    failure *problem = &self->problem;
    conversation talk = {0};
    self->state = arena_array(&self->memory, 1, sizeof(message_state));
    bool ok = (self->state || failure_memory(problem)) &&
              fields_refuse(body, unsupported, problem) && refuse_resumption(body, problem) &&
              field_required(body, "max_tokens", problem) &&
              inputs_read_answer(self, body, "stop_sequences") && read_format(self, body) &&
              messages_read_conversation(&talk, self, body) && conversation_ask(&talk, self) &&
              keep_tools(self, talk.tools, json_get(body, "tools"));
    conversation_free(&talk);
    return ok;
}

static bool count_tokens(job *self, json_object *body) {
    conversation talk = {0};
    bool ok = messages_read_conversation(&talk, self, body) && conversation_count(&talk, self, "");
    conversation_free(&talk);
    return ok;
}

/* Claude Code reads both numbers out of this. */
static void word_overflow(ingle_error *error, size_t tokens, size_t context) {
    error_write(error, INGLE_ERROR_CONTEXT,
                "prompt is too long: %zu tokens > %zu maximum. Shorten it, or start the server "
                "with a larger --max-model-len.",
                tokens, context - (tokens == context));
}

/* ---- Blocks ---------------------------------------------------------------------------------- */

/* Nothing checks it, but some clients drop thinking that has none. */
#define SIGNATURE "\"signature\":\"unsigned\""

/* As it is so far. */
static void write_block(buffer *out, const block *part) {
    const buffer *content = part->content;
    if (part->kind == BLOCK_CALL) {
        buffer_add_format(out, "{\"type\":\"tool_use\",\"id\":\"toolu_%s\",\"name\":",
                          part->call_id + strlen("call_"));
        write_string(out, part->name);
        buffer_add_string(out, ",\"input\":");
        buffer_add_string(out, content->size ? content->data : "{}");
    } else {
        const char *type = part->kind == BLOCK_TEXT ? "text" : "thinking";
        buffer_add_format(out, "{\"type\":\"%s\",\"%s\":", type, type);
        write_text(out, buffer_string(content), content->size);
    }
    if (part->kind == BLOCK_REASONING)
        buffer_add_string(out, content->size ? "," SIGNATURE : ",\"signature\":\"\"");
    buffer_add_byte(out, '}');
}

static void open_block_event(buffer *out, const char *type, const block *part) {
    blocks_open_event(out, "content_block_", type);
    buffer_add_format(out, ",\"index\":%d", part->index);
}

static void start_block(buffer *out, const block *part) {
    block empty = *part;
    empty.content = &(buffer){0};
    open_block_event(out, "start", part);
    buffer_add_string(out, ",\"content_block\":");
    write_block(out, &empty);
    blocks_close_event(out);
}

/* SDKs complete a partial input, and agents would run it. So a call waits until it is whole. */
static bool is_held(const job *self, const block *part) {
    const message_state *state = self->state;
    return part->kind == BLOCK_CALL && !state->called.is_eager;
}

static void open_block(job *self, const block *part) {
    message_state *state = self->state;
    const special_tool *tool = part->kind == BLOCK_CALL ? state->tools : NULL;
    while (tool && strcmp(tool->name, part->name) != 0)
        tool = tool->next;
    state->called = tool ? *tool : (special_tool){0};
    if (!is_held(self, part))
        start_block(&self->output, part);
}

static void add_to_block(job *self, const block *part, const char *text, size_t size) {
    static const char *const deltas[][2] = {[BLOCK_REASONING] = {"thinking", "thinking"},
                                            [BLOCK_TEXT] = {"text", "text"},
                                            [BLOCK_CALL] = {"input_json", "partial_json"}};
    buffer *out = is_held(self, part) ? &self->choices->lists[HELD] : &self->output;
    open_block_event(out, "delta", part);
    buffer_add_format(out, ",\"delta\":{\"type\":\"%s_delta\",\"%s\":", deltas[part->kind][0],
                      deltas[part->kind][1]);
    write_text(out, text, size);
    buffer_add_byte(out, '}');
    blocks_close_event(out);
}

/* A broken call goes without its input, so that the agent refuses it and the model tries again. If
 * the tool would run even so, it does not go at all. */
static bool release_call(job *self, const block *part, bool is_whole) {
    const message_state *state = self->state;
    buffer *held = &self->choices->lists[HELD];
    if (!is_whole)
        buffer_free(held);
    if (!is_whole && state->called.needs_nothing)
        return false;
    start_block(&self->output, part);
    write_moved(&self->output, held);
    return true;
}

/* An input must be an object, so a whole reply has a broken call only as the text that follows. */
static bool close_block(job *self, const block *part, bool is_whole, buffer *list) {
    buffer *out = &self->output;
    if (!self->stream) {
        if (is_whole || part->kind != BLOCK_CALL) {
            write_comma(list);
            write_block(list, part);
        }
        return true;
    }
    if (is_held(self, part) && !release_call(self, part, is_whole))
        return false;
    if (part->kind == BLOCK_REASONING) {
        open_block_event(out, "delta", part);
        buffer_add_string(out, ",\"delta\":{\"type\":\"signature_delta\"," SIGNATURE "}");
        blocks_close_event(out);
    }
    open_block_event(out, "stop", part);
    blocks_close_event(out);
    return true;
}

static void take(job *self, job_choice *choice, const ingle_event *event) {
    static const block_writer writer = {open_block, add_to_block, close_block};
    message_state *state = self->state;
    blocks_take(self, &writer, &state->open, event);
    if (choice->finish == INGLE_FINISH_STOP)
        state->stop = self->options.stop[event->stop_index];
}

/* ---- The message ----------------------------------------------------------------------------- */

static void write_ending(job *self) {
    static const char *const reasons[] = {[INGLE_FINISH_END] = "end_turn",
                                          [INGLE_FINISH_STOP] = "stop_sequence",
                                          [INGLE_FINISH_LENGTH] = "max_tokens",
                                          [INGLE_FINISH_CALLS] = "tool_use"};
    const message_state *state = self->state;
    buffer_add_string(&self->output, "\"stop_reason\":");
    write_string(&self->output, reasons[self->choices->finish]);
    buffer_add_string(&self->output, ",\"stop_sequence\":");
    write_string(&self->output, state->stop);
}

/* Here the cached tokens are not among the input's. */
static void write_usage(job *self) {
    const job_usage *usage = &self->usage;
    buffer_add_format(&self->output,
                      ",\"usage\":{\"input_tokens\":%" PRId64 ",\"cache_creation_input_tokens\":0,"
                      "\"cache_read_input_tokens\":%" PRId64 ",\"output_tokens\":%" PRId64
                      ",\"output_tokens_details\":{\"thinking_tokens\":%" PRId64 "}}",
                      usage->prompt_tokens - usage->cached_tokens, usage->cached_tokens,
                      usage->generated_tokens, usage->reasoning_tokens);
}

static void write_message(job *self) {
    buffer *out = &self->output;
    buffer_add_format(out,
                      "{\"id\":\"msg_%016" PRIx64 "\",\"type\":\"message\",\"role\":\"assistant\","
                      "\"model\":",
                      self->id);
    write_string(out, job_model_name(self));
    buffer_add_string(out, ",\"content\":[");
    buffer_add_string(out, buffer_string(blocks_closed(self)));
    buffer_add_string(out, "],");
    write_ending(self);
    write_usage(self);
    buffer_add_byte(out, '}');
}

static void begin(job *self) {
    blocks_open_event(&self->output, "message_", "start");
    buffer_add_string(&self->output, ",\"message\":");
    write_message(self);
    blocks_close_event(&self->output);
}

static void keep_alive(job *self) {
    blocks_open_event(&self->output, "", "ping");
    blocks_close_event(&self->output);
}

static void finish(job *self) {
    buffer *out = &self->output;
    if (!self->stream) {
        write_message(self);
        return;
    }
    blocks_open_event(out, "message_", "delta");
    buffer_add_string(out, ",\"delta\":{");
    write_ending(self);
    buffer_add_byte(out, '}');
    write_usage(self);
    blocks_close_event(out);
    blocks_open_event(out, "message_", "stop");
    blocks_close_event(out);
}

/* ---- Errors ---------------------------------------------------------------------------------- */

static const char *error_type(int status) {
    switch (status) {
    case 401:
        return "authentication_error";
    case 403:
        return "permission_error";
    case 404:
        return "not_found_error";
    case 413:
        return "request_too_large";
    case 429:
        return "rate_limit_error";
    case 503:
        return "overloaded_error";
    default:
        return status >= 500 ? "api_error" : "invalid_request_error";
    }
}

void messages_write_error(buffer *out, const failure *problem, uint64_t request_id) {
    buffer_add_format(out, "{\"type\":\"error\",\"error\":{\"type\":\"%s\",\"message\":",
                      error_type(problem->status));
    write_string(out, problem->error.message);
    buffer_add_format(out, "},\"request_id\":\"%016" PRIx64 "\"}", request_id);
}

static void fail(job *self, const failure *problem) {
    buffer_add_string(&self->output, "event: error\ndata: ");
    messages_write_error(&self->output, problem, self->id);
    buffer_add_string(&self->output, "\n\n");
}

const protocol messages_protocol = {read_request, take, finish,       begin,
                                    keep_alive,   fail, word_overflow};
const protocol messages_count_protocol = {count_tokens};
