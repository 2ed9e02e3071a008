#include "server/openai.h"

#include "base/utf8.h"
#include "server/writer.h"

#include <inttypes.h>
#include <math.h>

static const char stream_end[] = "data: [DONE]\n\n";

static void open_reply(job *self, const openai_shape *shape) {
    buffer_add_format(&self->output,
                      "%s{\"id\":\"%s-%016" PRIx64 "\",\"object\":\"%s\",\"created\":%" PRId64
                      ",\"model\":",
                      self->stream ? "data: " : "", shape->id_prefix, self->id,
                      self->stream ? shape->chunk_object : shape->object, self->created);
    write_string(&self->output, job_model_name(self));
    buffer_add_string(&self->output, ",\"choices\":[");
}

static void write_choice(job *self, const openai_shape *shape, job_choice *choice) {
    buffer_add_format(&self->output, "{\"index\":%d,", choice->index);
    shape->write_choice(self, choice);
    buffer_add_format(&self->output, ",\"finish_reason\":%s}",
                      choice->finish == INGLE_FINISH_NONE     ? "null"
                      : choice->finish == INGLE_FINISH_CALLS  ? "\"tool_calls\""
                      : choice->finish == INGLE_FINISH_LENGTH ? "\"length\""
                                                              : "\"stop\"");
}

static void write_usage(job *self) {
    const job_usage *usage = &self->usage;
    buffer_add_format(&self->output,
                      ",\"usage\":{\"prompt_tokens\":%" PRId64 ",\"completion_tokens\":%" PRId64
                      ",\"total_tokens\":%" PRId64
                      ",\"prompt_tokens_details\":{\"cached_tokens\":%" PRId64 "}",
                      usage->prompt_tokens, usage->generated_tokens,
                      usage->prompt_tokens + usage->generated_tokens, usage->cached_tokens);
    if (usage->reasoning_tokens)
        buffer_add_format(&self->output,
                          ",\"completion_tokens_details\":{\"reasoning_tokens\":%" PRId64 "}",
                          usage->reasoning_tokens);
    buffer_add_byte(&self->output, '}');
}

static double rate(int64_t tokens, double seconds) {
    return tokens > 0 && seconds > 0 ? (double)tokens / seconds : 0;
}

/* Under the names that llama.cpp gave them, which chat front ends know. */
static void write_timings(job *self) {
    const job_usage *usage = &self->usage;
    int64_t computed = usage->prompt_tokens - usage->cached_tokens;
    double decode_seconds = usage->last_token_seconds - usage->first_token_seconds;
    buffer_add_format(&self->output,
                      ",\"timings\":{\"cache_n\":%" PRId64 ",\"prompt_n\":%" PRId64
                      ",\"prompt_ms\":%.3f,\"prompt_per_second\":%.2f,\"predicted_n\":%" PRId64
                      ",\"predicted_ms\":%.3f,\"predicted_per_second\":%.2f",
                      usage->cached_tokens, computed, usage->first_token_seconds * 1000,
                      rate(computed, usage->first_token_seconds), usage->generated_tokens,
                      decode_seconds * 1000,
                      rate(usage->generated_tokens - self->choice_count, decode_seconds));
    if (usage->drafted_tokens > 0)
        buffer_add_format(&self->output, ",\"draft_n\":%" PRId64 ",\"draft_n_accepted\":%" PRId64,
                          usage->drafted_tokens, usage->accepted_tokens);
    buffer_add_byte(&self->output, '}');
}

void openai_write_chunk(job *self, const openai_shape *shape, job_choice *choice) {
    open_reply(self, shape);
    write_choice(self, shape, choice);
    buffer_add_byte(&self->output, ']');
    if (self->format.include_usage)
        buffer_add_string(&self->output, ",\"usage\":null");
    else if (choice->finish && self->finished == self->choice_count)
        write_timings(self);
    buffer_add_string(&self->output, "}\n\n");
}

void openai_finish(job *self, const openai_shape *shape) {
    if (!self->stream || self->format.include_usage) {
        open_reply(self, shape);
        for (int32_t i = 0; !self->stream && i < self->choice_count; i++) {
            buffer_add_string(&self->output, i ? "," : "");
            write_choice(self, shape, &self->choices[i]);
        }
        buffer_add_byte(&self->output, ']');
        write_usage(self);
        write_timings(self);
        buffer_add_string(&self->output, self->stream ? "}\n\n" : "}");
    }
    if (self->stream)
        buffer_add_string(&self->output, stream_end);
}

static const char *error_type(int status) {
    switch (status) {
    case 401:
        return "authentication_error";
    case 403:
        return "permission_error";
    case 429:
        return "rate_limit_error";
    default:
        return status >= 500 ? "server_error" : "invalid_request_error";
    }
}

void openai_write_error(buffer *out, const failure *problem, bool in_stream) {
    buffer_add_format(out, "%s{\"error\":{\"message\":", in_stream ? "data: " : "");
    write_string(out, problem->error.message);
    buffer_add_format(out, ",\"type\":\"%s\",\"param\":", error_type(problem->status));
    write_string(out, *problem->field ? problem->field : NULL);
    buffer_add_format(out, ",\"code\":\"%s\"}}", problem->code);
    if (in_stream)
        buffer_add_format(out, "\n\n%s", stream_end);
}

void openai_spoil_call(job *self, job_choice *choice, const ingle_event *event) {
    if (event->kind != INGLE_EVENT_CALL_END || event->call_is_whole)
        return;
    ingle_event piece = *event;
    piece.kind = INGLE_EVENT_CALL_ARGUMENTS;
    self->protocol->take(self, choice, &piece);
}

void openai_write_token(buffer *out, const ingle_model *model, int32_t token) {
    size_t size;
    const char *bytes = ingle_token_bytes(model, token, &size);
    if (utf8_valid_size(bytes, size) == size) {
        write_text(out, bytes, size);
        return;
    }
    buffer_add_string(out, "\"bytes:");
    for (size_t i = 0; i < size; i++)
        buffer_add_format(out, "\\\\x%02x", (uint8_t)bytes[i]);
    buffer_add_byte(out, '"');
}

/* JSON has no infinity, and OpenAI writes this number for it. */
void openai_write_logprob(buffer *out, float logprob) {
    write_float(out, isfinite(logprob) ? logprob : -9999.0f);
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

void openai_add_logprobs(buffer *list, const ingle_model *model, const ingle_event *event) {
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

bool openai_ends_answer(const job *self, int32_t token) {
    const ingle_request_options *options = &self->options;
    for (size_t i = 0; i < options->stop_token_count; i++)
        if (options->stop_tokens[i] == token)
            return true;
    return !options->ignore_eos && ingle_token_ends(self->served->model, token);
}
