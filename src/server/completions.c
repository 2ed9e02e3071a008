/* POST /v1/completions */
#include "base/memory.h"
#include "server/inputs.h"
#include "server/openai.h"
#include "server/writer.h"

#include <string.h>

enum { DEFAULT_MAX_TOKENS = 16 }; /* OpenAI's */
enum { TOKENS, LOGPROBS, TOPS, OFFSETS };
static const char *const list_names[] = {"tokens", "token_logprobs", "top_logprobs", "text_offset"};

static bool read_options(job *self, json_object *body) {
    static const unsupported_field unsupported[] = {
        {"suffix"}, {"top_logprobs", "0"}, {"add_special_tokens", "true"}, {0}};
    ingle_request_options *options = &self->options;
    failure *problem = &self->problem;
    if (options->max_tokens < 0) /* neither the request nor a flag has said */
        options->max_tokens = MAX(DEFAULT_MAX_TOKENS, options->min_tokens);
    json_object *logprobs = json_get(body, "logprobs");
    bool scores = logprobs && (!json_object_is_type(logprobs, json_type_boolean) ||
                               json_object_get_boolean(logprobs));
    options->logprobs |= scores;
    bool ok = fields_refuse(body, unsupported, problem) &&
              (!scores || field_integer(body, "logprobs", 0, INGLE_MAX_TOP_LOGPROBS,
                                        &options->top_logprobs, problem)) &&
              field_switch(body, "echo", &self->format.echo, problem);
    options->prompt_logprobs = options->logprobs && self->format.echo;
    return ok;
}

static bool read_completion(job *self, json_object *body) {
    return inputs_read_generation(self, body) && read_options(self, body) &&
           inputs_read_prompts(self, body, "prompt");
}

/* ---- Offsets, in characters of the choice's text --------------------------------------------- */

static size_t count_characters(const char *text, size_t size) {
    size_t count = 0;
    for (size_t i = 0; i < size; i++)
        count += ((uint8_t)text[i] & 0xC0) != 0x80;
    return count;
}

/* A tokenizer may add a token such as BOS, or a space, that the prompt's text lacks. */
static void pass_prompt_token(const ingle_model *model, job_choice *choice, int32_t token) {
    const char *text = choice->prompt->text + choice->text_bytes;
    size_t size, left = choice->prompt->text_size - choice->text_bytes;
    const char *bytes = ingle_token_bytes(model, token, &size);
    if (size > left || memcmp(text, bytes, size) != 0)
        size = ingle_token_is_control(model, token) ? 0 : MIN(size - (*bytes == ' '), left);
    choice->text_bytes += size;
    choice->text_characters += count_characters(text, size);
}

static void pass_answer_token(const ingle_model *model, job_choice *choice, int32_t token) {
    size_t size;
    const char *bytes = ingle_token_bytes(model, token, &size);
    if (!ingle_token_is_control(model, token))
        choice->text_characters += count_characters(bytes, size);
}

/* ---- Log-probabilities ----------------------------------------------------------------------- */

static bool are_spelt_alike(const ingle_model *model, int32_t token, int32_t other) {
    size_t size, other_size;
    const char *bytes = ingle_token_bytes(model, token, &size);
    const char *other_bytes = ingle_token_bytes(model, other, &other_size);
    return size == other_size && (size == 0 || memcmp(bytes, other_bytes, size) == 0);
}

/* The likeliest tokens, and then the one that was taken, each spelling once. */
static void write_top(buffer *out, const ingle_model *model, const ingle_event *event) {
    for (int32_t i = 0; i <= event->top_count; i++) {
        ingle_token_value entry = {event->token, event->logprob};
        if (i < event->top_count)
            entry = event->top[i];
        int32_t earlier = 0;
        while (earlier < i && !are_spelt_alike(model, entry.token, event->top[earlier].token))
            earlier++;
        if (earlier < i)
            continue;
        buffer_add_byte(out, i ? ',' : '{');
        openai_write_token(out, model, entry.token);
        buffer_add_byte(out, ':');
        openai_write_logprob(out, entry.value);
    }
    buffer_add_byte(out, '}');
}

/* `event` is NULL for the prompt's first token, which has no probability. */
static void add_entry(const ingle_model *model, job_choice *choice, int32_t token,
                      const ingle_event *event) {
    for (size_t i = 0; i < COUNT_OF(list_names); i++)
        write_comma(&choice->lists[i]);
    openai_write_token(&choice->lists[TOKENS], model, token);
    buffer_add_format(&choice->lists[OFFSETS], "%zu", choice->text_characters);
    if (event) {
        openai_write_logprob(&choice->lists[LOGPROBS], event->logprob);
        write_top(&choice->lists[TOPS], model, event);
    } else {
        buffer_add_string(&choice->lists[LOGPROBS], "null");
        buffer_add_string(&choice->lists[TOPS], "null");
    }
    if (event && event->kind == INGLE_EVENT_TOKEN)
        pass_answer_token(model, choice, token);
    else
        pass_prompt_token(model, choice, token);
}

/* ---- The reply ------------------------------------------------------------------------------- */

static void write_choice(job *self, job_choice *choice) {
    buffer *out = &self->output;
    buffer_add_string(out, "\"text\":\"");
    write_moved(out, &choice->text);
    buffer_add_string(out, "\",\"logprobs\":");
    for (size_t i = 0; self->options.logprobs && i < COUNT_OF(list_names); i++) {
        buffer_add_format(out, "%s\"%s\":[", i ? "]," : "{", list_names[i]);
        write_moved(out, &choice->lists[i]);
    }
    buffer_add_string(out, self->options.logprobs ? "]}" : "null");
}

static const openai_shape shape = {"cmpl", "text_completion", "text_completion", write_choice};

static void take(job *self, job_choice *choice, const ingle_event *event) {
    const ingle_model *model = self->served->model;
    const ingle_prompt *prompt = choice->prompt;
    if (!choice->is_open && self->format.echo) {
        write_escaped(&choice->text, prompt->text, prompt->text_size);
        if (self->options.logprobs)
            add_entry(model, choice, prompt->tokens[0], NULL);
    }
    choice->is_open = true;
    if (event->kind == INGLE_EVENT_TOKEN && choice->generated_tokens == 1 && self->format.echo)
        choice->text_characters = count_characters(prompt->text, prompt->text_size);
    if (event->kind == INGLE_EVENT_TOKEN || event->kind == INGLE_EVENT_PROMPT_TOKEN) {
        if (self->options.logprobs)
            add_entry(model, choice, event->token, event);
        return;
    }
    if (event->kind == INGLE_EVENT_TEXT)
        write_escaped(&choice->text, event->text, event->text_size);
    if (self->stream)
        openai_write_chunk(self, &shape, choice);
}

static void finish(job *self) {
    openai_finish(self, &shape);
}

const protocol completions_protocol = {read_completion, take, finish};
