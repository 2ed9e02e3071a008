/* POST /api/generate as a prompt: raw, a gap to fill, or a turn of a conversation. */
#include "base/memory.h"
#include "server/conversation.h"
#include "server/inputs.h"
#include "server/ollama.h"

#include <string.h>

/* The text of a made-up answer, after which a template's next turn is found. */
#define LANDMARK "¤"

static bool has_text(json_object *body, const char *name) {
    return json_object_get_string_len(json_get(body, name)) > 0;
}

static bool refuse_extras(job *self, json_object *body, const char *cause) {
    static const char *const extras[] = {"system", "context", "images"};
    for (size_t i = 0; i < COUNT_OF(extras); i++)
        if (has_text(body, extras[i]) || json_length(json_get(body, extras[i])))
            return failure_invalid(&self->problem, extras[i], "cannot be given %s", cause);
    return true;
}

/* ---- Filling a gap --------------------------------------------------------------------------- */

static bool is_token(const ingle_model *model, const char *text) {
    size_t count;
    ingle_free(ingle_tokenize(model, text, strlen(text), 0, &count, NULL));
    return count == 1;
}

/* What comes before the prompt, before the suffix and after it; or NULL. */
static const char *const *find_markers(const ingle_model *model) {
    static const char *const markers[][3] = {
        {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"},
        {"<fim_prefix>", "<fim_suffix>", "<fim_middle>"},
        {"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"},
    };
    for (size_t i = 0; i < COUNT_OF(markers); i++)
        if (is_token(model, markers[i][0]) && is_token(model, markers[i][1]) &&
            is_token(model, markers[i][2]))
            return markers[i];
    return NULL;
}

bool ollama_can_insert(const ingle_model *model) {
    return find_markers(model) != NULL;
}

static bool read_gap(job *self, json_object *body) {
    const char *const *markers = find_markers(self->served->model);
    if (!markers)
        return failure_field(&self->problem, "unsupported_parameter", "suffix",
                             "needs a model with tokens for filling in the middle, such as "
                             "<|fim_suffix|>; %.200s does not support insert",
                             job_model_name(self));
    buffer text = {0};
    for (size_t i = 0; i < 2; i++) {
        json_object *piece = json_get(body, i ? "suffix" : "prompt");
        buffer_add_string(&text, markers[i]);
        buffer_add(&text, json_object_get_string(piece), (size_t)json_object_get_string_len(piece));
    }
    buffer_add_string(&text, markers[2]);
    bool ok = !text.failed &&
              json_put(body, "prompt", json_object_new_string_len(text.data, (int)text.size));
    buffer_free(&text);
    return (ok || failure_memory(&self->problem)) && refuse_extras(self, body, "with a suffix") &&
           inputs_read_prompts(self, body, "prompt");
}

/* ---- Going on from a context ----------------------------------------------------------------- */

/* Makes the job's prompt of the context, and then of `turn` from `start` on. */
static bool join(job *self, const ingle_prompt *context, const ingle_prompt *turn, size_t start) {
    ingle_prompt whole = *turn;
    whole.count = context->count + turn->count - start;
    whole.stable_count =
        turn->stable_count > start ? context->count + turn->stable_count - start : 0;
    int32_t *tokens = mem_array(whole.count, sizeof *tokens);
    if (!(whole.tokens = tokens))
        return failure_memory(&self->problem);
    for (size_t i = 0; i < whole.count; i++)
        tokens[i] =
            i < context->count ? context->tokens[i] : turn->tokens[i - context->count + start];
    bool ok = job_make_prompts(self, 1, "prompt") && job_set_prompt(self, 0, &whole);
    free(tokens);
    return ok;
}

/* The place of the token after the landmark; past the end if there is none. */
static size_t find_landmark(const job *self, const ingle_prompt *prompt) {
    buffer text = {0};
    size_t at = 0, size;
    for (; at <= prompt->count && !string_ends_with(buffer_string(&text), LANDMARK); at++) {
        const char *bytes = at < prompt->count
                                ? ingle_token_bytes(self->served->model, prompt->tokens[at], &size)
                                : NULL;
        if (bytes)
            buffer_add(&text, bytes, size);
    }
    buffer_free(&text);
    return at;
}

/* Clients send the same one with every turn. */
static bool holds_system(job *self, const ingle_prompt *context, json_object *body) {
    char *text =
        ingle_detokenize(self->served->model, context->tokens, context->count, 0, NULL, NULL);
    bool holds = text && strstr(text, json_get_string(body, "system"));
    ingle_free(text);
    return holds;
}

static bool add_made_up(job *self, json_object *messages, const char *role, const char *text) {
    json_object *message = json_object_new_object();
    return (json_append(messages, message) && json_put_string(message, "role", role) &&
            json_put_string(message, "content", text)) ||
           failure_memory(&self->problem);
}

static bool continue_context(job *self, conversation *talk, json_object *body,
                             const ingle_prompt *context) {
    if (json_length(json_get(body, "images")))
        return failure_invalid(&self->problem, "context",
                               "cannot be given with images; use /api/chat for a conversation");
    bool adds_system = has_text(body, "system") && !holds_system(self, context, body);
    bool ok =
        add_made_up(self, talk->messages, "user", "?") &&
        add_made_up(self, talk->messages, "assistant", LANDMARK) &&
        (!adds_system || ollama_add_message(self, talk->messages, "system", body, "system")) &&
        ollama_add_message(self, talk->messages, "user", body, "prompt");
    ingle_prompt *turn = ok ? conversation_render(talk, self) : NULL;
    size_t start = turn ? find_landmark(self, turn) : 0;
    ok = turn && (start < turn->count
                      ? join(self, context, turn, start)
                      : failure_invalid(&self->problem, "context",
                                        "cannot be continued under this template; use /api/chat"));
    ingle_prompt_free(turn);
    return ok;
}

/* ---- A turn ---------------------------------------------------------------------------------- */

static bool read_turn(job *self, json_object *body, const ingle_prompt *context) {
    conversation talk = {"prompt", json_object_new_array()};
    bool ok = conversation_read_thinking(&talk, self, body);
    if (ok && context->count)
        ok = continue_context(self, &talk, body, context);
    else if (ok)
        ok = (!has_text(body, "system") ||
              ollama_add_message(self, talk.messages, "system", body, "system")) &&
             ollama_add_message(self, talk.messages, "user", body, "prompt") &&
             conversation_ask(&talk, self);
    conversation_free(&talk);
    return ok;
}

/* A base model's prompt goes on from the context as it is. */
static bool read_plain(job *self, json_object *body, const ingle_prompt *context) {
    json_object *text = json_get(body, "prompt");
    json_object_object_del(body, "context");
    if (!refuse_extras(self, body, "to a model that has no chat template"))
        return false;
    ingle_prompt turn = {0};
    int32_t *tokens = ingle_tokenize(
        self->served->model, json_object_get_string(text), (size_t)json_object_get_string_len(text),
        context->count ? 0 : INGLE_ADD_SPECIAL, &turn.count, &self->problem.error);
    turn.tokens = tokens;
    bool ok = tokens ? join(self, context, &turn, 0) : failure_from_error(&self->problem, "prompt");
    ingle_free(tokens);
    return ok;
}

/* Tokens cannot stand for an image, so a prompt that has one gives no context. */
static bool read_prompt(job *self, json_object *body) {
    ollama_state *state = self->state;
    ingle_prompt context;
    bool has_template = ingle_model_describe(self->served->model)->has_chat_template;
    if (!inputs_read_tokens(self, json_get(body, "context"), "context", &context) ||
        !(has_template ? read_turn : read_plain)(self, body, &context))
        return false;
    state->gives_context = !self->prompts->images;
    for (size_t i = 0; state->gives_context && i < self->prompts->count; i++)
        buffer_add_format(&self->kept, "%s%d", i ? "," : "", self->prompts->tokens[i]);
    return true;
}

bool ollama_read_generate(job *self, json_object *body) {
    static const unsupported_field unsupported[] = {{"template"}, {0}};
    static const char *const texts[] = {"prompt", "suffix", "system"};
    failure *problem = &self->problem;
    json_object *unused;
    size_t window;
    bool is_raw = field_equals(body, "template", "{{ .Prompt }}") ||
                  field_equals(body, "template", "{{.Prompt}}");
    bool ok = (is_raw || (fields_refuse(body, unsupported, problem) &&
                          field_switch(body, "raw", &is_raw, problem))) &&
              ollama_read_answer(self, body, &window) &&
              field_typed(body, "context", json_type_array, &unused, problem) &&
              field_typed(body, "images", json_type_array, &unused, problem);
    for (size_t i = 0; ok && i < COUNT_OF(texts); i++)
        ok = field_typed(body, texts[i], json_type_string, &unused, problem);
    if (!ok)
        return false;
    if (has_text(body, "suffix"))
        return read_gap(self, body);
    if (!has_text(body, "prompt") && !json_length(json_get(body, "images"))) {
        ollama_write_moved(self, ((const ollama_state *)self->state)->model, "load");
        return true;
    }
    return is_raw ? refuse_extras(self, body, "in raw mode") &&
                        inputs_read_prompts(self, body, "prompt")
                  : read_prompt(self, body);
}
