/* The replies of OpenAI's Responses. */
#include "server/responses.h"

#include "base/memory.h"
#include "server/blocks.h"
#include "server/custom_tools.h"
#include "server/inputs.h"
#include "server/openai.h"
#include "server/writer.h"

#include <inttypes.h>
#include <string.h>

typedef struct response_state {
    block open;
    int64_t sequence; /* of the next event */
    const response_tool *tools;
    const char *settings; /* the members that repeat the request */
    bool seals_reasoning;
    bool is_prewarming; /* it only puts the prompt into the cache */
    bool is_unstored;   /* although it was to be stored */
} response_state;

/* ---- Reading --------------------------------------------------------------------------------- */

static bool keep_buffer(job *self, buffer *text, const char **copy) {
    bool ok = job_keep(self, text->failed ? NULL : buffer_string(text), copy);
    buffer_free(text);
    return ok;
}

static bool keep_settings(job *self, json_object *body, const char **settings) {
    static const char *const repeated[][2] = {
        {"instructions", "null"},
        {"max_output_tokens", "null"},
        {"metadata", "{}"},
        {"parallel_tool_calls", "true"},
        {"previous_response_id", "null"},
        {"reasoning", "null"},
        {"text", "{\"format\":{\"type\":\"text\"}}"},
        {"tool_choice", "\"auto\""},
        {"tools", "[]"},
        {"truncation", "\"disabled\""},
    };
    buffer text = {0};
    for (size_t i = 0; i < COUNT_OF(repeated); i++) {
        json_object *value = json_get(body, repeated[i][0]);
        buffer_add_format(&text, ",\"%s\":", repeated[i][0]);
        write_json(&text, value ? field_json(value) : repeated[i][1]);
    }
    buffer_add_format(&text, ",\"temperature\":%g,\"top_p\":%g",
                      (double)self->options.sampling.temperature,
                      (double)self->options.sampling.top_p);
    return keep_buffer(self, &text, settings);
}

/* What is to be stored. */
static bool keep_input(job *self, json_object *items) {
    buffer_add_string(&self->kept, "{\"input\":");
    write_json(&self->kept, field_json(items));
    buffer_add_byte(&self->kept, '}');
    return !self->kept.failed || failure_memory(&self->problem);
}

static bool read_includes(job *self, json_object *body, response_state *state) {
    json_object *names = NULL;
    if (!field_typed(body, "include", json_type_array, &names, &self->problem))
        return false;
    for (size_t i = 0; i < json_length(names); i++) {
        const char *name = json_object_get_string(json_object_array_get_idx(names, i));
        if (name && strcmp(name, "message.output_text.logprobs") == 0)
            return failure_field(&self->problem, "unsupported_parameter", "include",
                                 "cannot ask for logprobs; use /v1/chat/completions");
        state->seals_reasoning |= name && strcmp(name, "reasoning.encrypted_content") == 0;
    }
    return true;
}

static bool refuse_within(json_object *body, const char *name, unsupported_field field,
                          failure *problem) {
    return fields_refuse(json_get(body, name), (unsupported_field[]){field, {0}}, problem) ||
           failure_within(problem, "%s", name);
}

static bool read_options(job *self, json_object *body, bool *stores) {
    static const unsupported_field unsupported[] = {{"background", "false"},
                                                    {"prompt"},
                                                    {"moderation"},
                                                    {"messages"},
                                                    {"top_logprobs", "0"},
                                                    {"n", "1"},
                                                    {0}};
    failure *problem = &self->problem;
    response_state *state = self->state;
    int32_t *limit = &self->options.max_tokens;
    json_object *text, *metadata;
    bool ok =
        fields_refuse(body, unsupported, problem) &&
        refuse_within(body, "multi_agent", (unsupported_field){"enabled", "false"}, problem) &&
        refuse_within(body, "background_options", (unsupported_field){"continuation_id"},
                      problem) &&
        inputs_read_answer(self, body, "stop") &&
        (*limit || !json_get(body, "max_output_tokens") ||
         failure_invalid(problem, "max_output_tokens", "must be at least 1, or -1 for no limit")) &&
        field_switch(body, "store", stores, problem) &&
        field_typed(body, "metadata", json_type_object, &metadata, problem) &&
        field_typed(body, "text", json_type_object, &text, problem) &&
        read_includes(self, body, state) &&
        (field_switch(json_get(body, "prompt_cache_options"), "prewarm", &state->is_prewarming,
                      problem) ||
         failure_within(problem, "prompt_cache_options"));
    *limit = state->is_prewarming ? 0 : *limit;
    return ok;
}

static bool read_format(job *self, json_object *body, json_object *update) {
    return update ? inputs_read_format(self, json_get(update, "format"), "input.text.format")
                  : inputs_read_format(self, json_get(json_get(body, "text"), "format"),
                                       "text.format");
}

static bool read_request(job *self, json_object *body) {
    response_state *state = self->state = arena_array(&self->memory, 1, sizeof *state);
    if (!state)
        return failure_memory(&self->problem);
    conversation talk = {0};
    json_object *items = NULL;
    size_t own;
    bool stores = true;
    response_reader reader = {self};
    bool ok = read_options(self, body, &stores) && keep_settings(self, body, &state->settings) &&
              responses_gather(self, body, &items, &own) &&
              responses_read_conversation(&reader, &talk, body, items, own) &&
              read_format(self, body, reader.text) && conversation_ask(&talk, self) &&
              (!stores || keep_input(self, items));
    state->tools = reader.tools;
    json_object_put(items);
    conversation_free(&talk);
    return ok;
}

static bool count_tokens(job *self, json_object *body) {
    conversation talk = {0};
    json_object *items = NULL;
    size_t own;
    bool ok = responses_gather(self, body, &items, &own) &&
              responses_read_conversation(&(response_reader){self}, &talk, body, items, own) &&
              conversation_count(&talk, self, "\"object\":\"response.input_tokens\",");
    json_object_put(items);
    conversation_free(&talk);
    return ok;
}

/* ---- Items ----------------------------------------------------------------------------------- */

typedef struct item_shape {
    const char *type, *id_prefix;
    const char *event;  /* what its "delta" and "done" events begin with; NULL if it has none */
    const char *member; /* that holds its content */
    const char *part;   /* the type of its one part; NULL for a call */
} item_shape;

static const item_shape reasoning_shape = {"reasoning", "rs", "response.reasoning_text.", "text",
                                           "reasoning_text"};
static const item_shape message_shape = {"message", "msg", "response.output_text.", "text",
                                         "output_text"};
static const item_shape call_shapes[] = {
    [RESPONSE_FUNCTION] = {"function_call", "fc", "response.function_call_arguments.", "arguments"},
    [RESPONSE_CUSTOM] = {"custom_tool_call", "ctc", "response.custom_tool_call_input.", "input"},
    [RESPONSE_SEARCH] = {"tool_search_call", "tsc", NULL, "arguments"},
};

/* A block as the client is to see it. */
typedef struct item {
    const item_shape *shape;
    const block *source;
    const response_tool *tool; /* NULL unless it calls one that was offered */
    const char *text;
    size_t size;
} item;

static item item_of(const job *self, const block *part) {
    const response_state *state = self->state;
    const response_tool *tool = part->kind == BLOCK_CALL ? state->tools : NULL;
    while (tool && strcmp(tool->shown, part->name) != 0)
        tool = tool->next;
    return (item){part->kind == BLOCK_REASONING ? &reasoning_shape
                  : part->kind == BLOCK_TEXT    ? &message_shape
                                             : &call_shapes[tool ? tool->kind : RESPONSE_FUNCTION],
                  part, tool, buffer_string(part->content), part->content->size};
}

static void write_id(buffer *out, const job *self, const item *one) {
    buffer_add_format(out, "\"%s_%016" PRIx64 "%04x\"", one->shape->id_prefix, self->id,
                      (unsigned)one->source->index);
}

static void write_part(buffer *out, const item *one) {
    buffer_add_format(out, "{\"type\":\"%s\",\"text\":", one->shape->part);
    write_text(out, one->text, one->size);
    buffer_add_string(out,
                      one->shape == &message_shape ? ",\"annotations\":[],\"logprobs\":[]}" : "}");
}

static void write_call(buffer *out, const item *one) {
    buffer_add_format(out, ",\"call_id\":\"%s\"", one->source->call_id);
    if (one->shape == &call_shapes[RESPONSE_SEARCH]) {
        buffer_add_string(out, ",\"execution\":\"client\",\"arguments\":");
        write_json(out, one->size ? one->text : "{}");
        return;
    }
    buffer_add_string(out, ",\"name\":");
    write_string(out, one->tool ? one->tool->name : one->source->name);
    if (one->tool && one->tool->space) {
        buffer_add_string(out, ",\"namespace\":");
        write_string(out, one->tool->space);
    }
    buffer_add_format(out, ",\"%s\":", one->shape->member);
    write_text(out, one->text, one->size);
}

static void write_item(buffer *out, const job *self, const item *one, const char *status) {
    const response_state *state = self->state;
    buffer_add_string(out, "{\"id\":");
    write_id(out, self, one);
    buffer_add_format(out, ",\"type\":\"%s\",\"status\":\"%s\"", one->shape->type, status);
    if (one->shape->part) {
        buffer_add_format(out, ",%s,\"content\":[",
                          one->shape == &message_shape ? "\"role\":\"assistant\""
                                                       : "\"summary\":[]");
        if (one->size)
            write_part(out, one);
        buffer_add_byte(out, ']');
    } else {
        write_call(out, one);
    }
    if (one->shape == &reasoning_shape && state->seals_reasoning && one->size) {
        buffer_add_string(out, ",\"encrypted_content\":\"" RESPONSES_PLAIN_MARK);
        write_escaped(out, one->text, one->size);
        buffer_add_byte(out, '"');
    }
    buffer_add_byte(out, '}');
}

/* ---- An item's events ------------------------------------------------------------------------ */

static void open_event(job *self, const char *prefix, const char *type) {
    response_state *state = self->state;
    blocks_open_event(&self->output, prefix, type);
    buffer_add_format(&self->output, ",\"sequence_number\":%" PRId64, state->sequence++);
}

static void send_item(job *self, const char *type, const item *one, const char *status) {
    open_event(self, "response.output_item.", type);
    buffer_add_format(&self->output, ",\"output_index\":%d,\"item\":", one->source->index);
    write_item(&self->output, self, one, status);
    blocks_close_event(&self->output);
}

static void open_inner_event(job *self, const char *prefix, const char *type, const item *one) {
    open_event(self, prefix, type);
    buffer_add_string(&self->output, ",\"item_id\":");
    write_id(&self->output, self, one);
    buffer_add_format(&self->output, ",\"output_index\":%d%s", one->source->index,
                      one->shape->part ? ",\"content_index\":0" : "");
}

static void send_part(job *self, const char *type, const item *one) {
    if (!one->shape->part)
        return;
    open_inner_event(self, "response.content_part.", type, one);
    buffer_add_string(&self->output, ",\"part\":");
    write_part(&self->output, one);
    blocks_close_event(&self->output);
}

static void send_text(job *self, const char *type, const char *member, const item *one) {
    if (!one->shape->event)
        return;
    open_inner_event(self, one->shape->event, type, one);
    buffer_add_format(&self->output, ",\"%s\":", member);
    write_text(&self->output, one->text, one->size);
    buffer_add_string(&self->output, one->shape == &message_shape ? ",\"logprobs\":[]" : "");
    blocks_close_event(&self->output);
}

static void announce(job *self, item one) {
    one.size = 0;
    send_item(self, "added", &one, "in_progress");
    send_part(self, "added", &one);
}

/* Neither free text nor an object would show that it is cut off, so these wait until they are
 * whole. */
static bool is_held(const item *one) {
    return one->tool && one->tool->kind != RESPONSE_FUNCTION;
}

static void open_block(job *self, const block *part) {
    item one = item_of(self, part);
    if (!is_held(&one))
        announce(self, one);
}

static void add_to_block(job *self, const block *part, const char *text, size_t size) {
    item one = item_of(self, part);
    one.text = text;
    one.size = size;
    if (!is_held(&one))
        send_text(self, "delta", "delta", &one);
}

static bool close_block(job *self, const block *part, bool is_whole, buffer *list) {
    item one = item_of(self, part);
    const char *status = is_whole ? "completed" : "incomplete";
    json_object *arguments = NULL;
    if (is_held(&one) && !is_whole)
        return false;
    if (one.shape == &call_shapes[RESPONSE_CUSTOM])
        arguments = custom_tool_input(&one.text, &one.size);
    if (is_held(&one) && self->stream) {
        announce(self, one);
        send_text(self, "delta", "delta", &one);
    }
    if (self->stream) {
        send_text(self, "done", one.shape->member, &one);
        send_part(self, "done", &one);
        send_item(self, "done", &one, status);
    }
    write_comma(list);
    write_item(list, self, &one, status);
    json_object_put(arguments);
    return true;
}

static void take(job *self, job_choice *choice, const ingle_event *event) {
    static const block_writer writer = {open_block, add_to_block, close_block};
    response_state *state = self->state;
    openai_spoil_call(self, choice, event);
    blocks_take(self, &writer, &state->open, event);
}

/* ---- The response ---------------------------------------------------------------------------- */

static void write_usage(buffer *out, const job_usage *usage) {
    buffer_add_format(out,
                      "{\"input_tokens\":%" PRId64
                      ",\"input_tokens_details\":{\"cached_tokens\":%" PRId64
                      ",\"cache_write_tokens\":0},\"output_tokens\":%" PRId64
                      ",\"output_tokens_details\":{\"reasoning_tokens\":%" PRId64
                      "},\"total_tokens\":%" PRId64 "}",
                      usage->prompt_tokens, usage->cached_tokens, usage->generated_tokens,
                      usage->reasoning_tokens, usage->prompt_tokens + usage->generated_tokens);
}

static bool is_cut(const job *self) {
    const response_state *state = self->state;
    return self->choices->finish == INGLE_FINISH_LENGTH && !state->is_prewarming;
}

static const char *status_of(const job *self, const failure *problem) {
    return problem                  ? "failed"
           : !self->choices->finish ? "in_progress"
           : is_cut(self)           ? "incomplete"
                                    : "completed";
}

static void write_response(buffer *out, const job *self, const failure *problem) {
    const response_state *state = self->state;
    ingle_finish finish = problem ? INGLE_FINISH_NONE : self->choices->finish;
    buffer_add_format(out,
                      "{\"id\":\"resp_%016" PRIx64
                      "\",\"object\":\"response\",\"created_at\":%" PRId64
                      ",\"status\":\"%s\",\"incomplete_details\":%s,\"error\":",
                      self->id, self->created, status_of(self, problem),
                      finish && is_cut(self) ? "{\"reason\":\"max_output_tokens\"}" : "null");
    buffer_add_string(out, problem ? "{\"code\":\"server_error\",\"message\":" : "");
    write_string(out, problem ? problem->error.message : NULL);
    buffer_add_format(out, "%s,\"model\":", problem ? "}" : "");
    write_string(out, job_model_name(self));
    buffer_add_string(out, ",\"output\":[");
    buffer_add_string(out, blocks_closed(self)->failed ? "" : buffer_string(blocks_closed(self)));
    buffer_add_byte(out, ']');
    buffer_add_string(out, state->settings);
    buffer_add_string(out, state->is_unstored ? ",\"store\":false" : "");
    buffer_add_string(out, finish ? ",\"usage\":" : ",\"usage\":null");
    if (finish)
        write_usage(out, &self->usage);
    buffer_add_byte(out, '}');
}

static void send_response(job *self, const char *type, const failure *problem) {
    open_event(self, "response.", type);
    buffer_add_string(&self->output, ",\"response\":");
    write_response(&self->output, self, problem);
    blocks_close_event(&self->output);
}

/* Codex does not count a comment as a sign of life. */
static void keep_alive(job *self) {
    send_response(self, "in_progress", NULL);
}

static void begin(job *self) {
    send_response(self, "created", NULL);
    keep_alive(self);
}

static void fail(job *self, const failure *problem) {
    send_response(self, "failed", problem);
}

static void finish(job *self) {
    response_state *state = self->state;
    if (self->kept.size) {
        buffer reply = {0};
        write_response(&reply, self, NULL);
        state->is_unstored =
            !store_put(self->served->store, self->cache_scope, self->id, &self->kept, &reply);
    }
    if (self->stream)
        send_response(self, status_of(self, NULL), NULL);
    else
        write_response(&self->output, self, NULL);
}

const protocol responses_protocol = {read_request, take, finish, begin, keep_alive, fail};
const protocol responses_count_protocol = {count_tokens};
