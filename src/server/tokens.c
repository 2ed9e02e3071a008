/* POST /tokenize, /detokenize and /apply-template, which do not run the model. */
#include "server/conversation.h"
#include "server/inputs.h"
#include "server/openai.h"
#include "server/writer.h"

static void write_tokens(job *self, const int32_t *tokens, size_t count) {
    buffer_add_format(&self->output, "{\"count\":%zu,\"max_model_len\":%d", count,
                      served_model_context(self->served));
    if (self->format.echo) {
        buffer_add_string(&self->output, ",\"tokens\":[");
        for (size_t i = 0; i < count; i++)
            buffer_add_format(&self->output, "%s%d", i ? "," : "", tokens[i]);
        buffer_add_byte(&self->output, ']');
    }
    buffer_add_byte(&self->output, '}');
}

static void write_prompt(job *self, const char *text, size_t size) {
    buffer_add_string(&self->output, "{\"prompt\":");
    write_text(&self->output, text, size);
    buffer_add_byte(&self->output, '}');
}

static ingle_prompt *render_chat(job *self, json_object *body) {
    conversation talk = {0};
    bool ok = inputs_rename_thinking(self, body) && conversation_read_chat(&talk, self, body);
    ingle_prompt *prompt = ok ? conversation_render(&talk, self) : NULL;
    conversation_free(&talk);
    return prompt;
}

static bool tokenize_text(job *self, json_object *body) {
    failure *problem = &self->problem;
    json_object *text = NULL;
    bool adds_special = true;
    if (!field_required(body, "prompt", problem) ||
        !field_typed(body, "prompt", json_type_string, &text, problem) ||
        !field_switch(body, "add_special_tokens", &adds_special, problem))
        return false;
    size_t count;
    int32_t *tokens = ingle_tokenize(self->served->model, json_object_get_string(text),
                                     (size_t)json_object_get_string_len(text),
                                     adds_special ? INGLE_ADD_SPECIAL : 0, &count, &problem->error);
    if (!tokens)
        return failure_from_error(problem, "prompt");
    write_tokens(self, tokens, count);
    ingle_free(tokens);
    return true;
}

static bool tokenize(job *self, json_object *body) {
    self->format.echo = true;
    if (!field_switch(body, "return_tokens", &self->format.echo, &self->problem))
        return false;
    if (!json_get(body, "messages"))
        return tokenize_text(self, body);
    if (json_get(body, "prompt"))
        return failure_invalid(&self->problem, "prompt", "cannot be given together with messages");
    ingle_prompt *prompt = render_chat(self, body);
    if (!prompt)
        return false;
    write_tokens(self, prompt->tokens, prompt->count);
    ingle_prompt_free(prompt);
    return true;
}

static bool detokenize(job *self, json_object *body) {
    failure *problem = &self->problem;
    json_object *array = NULL;
    ingle_prompt prompt;
    if (!field_required(body, "tokens", problem) ||
        !field_typed(body, "tokens", json_type_array, &array, problem) ||
        !inputs_read_tokens(self, array, "tokens", &prompt))
        return false;
    size_t size;
    char *text = ingle_detokenize(self->served->model, prompt.tokens, prompt.count, 0, &size,
                                  &problem->error);
    if (!text)
        return failure_from_error(problem, "tokens");
    write_prompt(self, text, size);
    ingle_free(text);
    return true;
}

static bool apply_template(job *self, json_object *body) {
    ingle_prompt *prompt = render_chat(self, body);
    if (!prompt)
        return false;
    write_prompt(self, prompt->text, prompt->text_size);
    ingle_prompt_free(prompt);
    return true;
}

const protocol tokenize_protocol = {tokenize, .takes_any_model = true};
const protocol detokenize_protocol = {detokenize, .takes_any_model = true};
const protocol template_protocol = {apply_template};
