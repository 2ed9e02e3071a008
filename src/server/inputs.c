#include "server/inputs.h"

#include "base/memory.h"
#include "server/sampling_fields.h"

#include <openssl/sha.h>
#include <string.h>

static int32_t vocabulary_size(const job *self) {
    return ingle_model_describe(self->served->model)->vocab_size;
}

static size_t string_size(json_object *string) {
    return (size_t)json_object_get_string_len(string);
}

/* ---- Generation ------------------------------------------------------------------------------ */

/* A hash that cannot be steered, so that no salt leads into the scope of another key. */
bool inputs_read_salt(job *self, json_object *body) {
    json_object *salt = NULL;
    if (!field_typed(body, "cache_salt", json_type_string, &salt, &self->problem))
        return false;
    if (!salt || !string_size(salt))
        return true;
    unsigned char digest[SHA256_DIGEST_LENGTH];
    if (!SHA256((const unsigned char *)json_object_get_string(salt), string_size(salt), digest))
        return failure_memory(&self->problem);
    memcpy(&self->options.cache_scope, digest, sizeof self->options.cache_scope);
    return true;
}

static bool add_default(job *self, json_object *body, const char *name, json_object *value) {
    return json_get(body, name) || json_put(body, name, json_object_get(value)) ||
           failure_memory(&self->problem);
}

bool inputs_rename_thinking(job *self, json_object *body) {
    static const char *const budgets[] = {"reasoning_budget_tokens", "thinking_budget_tokens",
                                          "reasoning_budget"};
    static const char *const efforts[] = {"low", "medium", "high", "max", NULL};
    failure *problem = &self->problem;
    for (size_t i = 0; i < COUNT_OF(budgets); i++)
        if (json_get(body, budgets[i]) &&
            !(field_integer(body, budgets[i], -1, INT32_MAX, &(int32_t){0}, problem) &&
              add_default(self, body, "thinking_budget", json_get(body, budgets[i]))))
            return false;
    json_object *think = json_get(body, "think");
    if (!json_object_is_type(think, json_type_string))
        return !think || (field_switch(body, "think", &(bool){false}, problem) &&
                          add_default(self, body, "enable_thinking", think));
    json_object *on = json_object_new_boolean(true);
    bool ok = field_word(body, "think", efforts, &(int){0}, problem) &&
              add_default(self, body, "reasoning_effort", think) &&
              add_default(self, body, "enable_thinking", on);
    json_object_put(on);
    return ok;
}

static bool read_answer(job *self, json_object *body, const char *stop_name) {
    return sampling_fields_read(self, body, stop_name) && inputs_read_formats(self, body) &&
           inputs_read_salt(self, body) && inputs_rename_thinking(self, body) &&
           field_switch(body, "stream", &self->stream, &self->problem);
}

bool inputs_read_answer(job *self, json_object *body, const char *stop_name) {
    static const unsupported_field unsupported[] = {
        {"n_cmpl", "1"}, {"best_of", "1"}, {"n_probs", "0"}, {"logprobs", "false"}, {0}};
    return fields_refuse(body, unsupported, &self->problem) && read_answer(self, body, stop_name);
}

bool inputs_read_generation(job *self, json_object *body) {
    ingle_request_options *options = &self->options;
    failure *problem = &self->problem;
    json_object *streaming = NULL;
    int32_t best_of = 1;
    bool ok = read_answer(self, body, "stop") &&
              field_integer(body, "n", 1, JOB_MAX_N, &self->n, problem) &&
              field_integer(body, "n_cmpl", 1, JOB_MAX_N, &self->n, problem) &&
              field_integer(body, "best_of", 1, INT32_MAX, &best_of, problem) &&
              (best_of <= self->n || failure_field(problem, "unsupported_parameter", "best_of",
                                                   "is not supported above n")) &&
              field_integer(body, "n_probs", 0, INGLE_MAX_TOP_LOGPROBS, &options->top_logprobs,
                            problem) &&
              field_typed(body, "stream_options", json_type_object, &streaming, problem) &&
              field_switch(streaming, "include_usage", &self->format.include_usage, problem);
    options->logprobs = options->top_logprobs > 0;
    return ok;
}

/* ---- Raw prompts ----------------------------------------------------------------------------- */

bool inputs_read_tokens(job *self, json_object *array, const char *name, ingle_prompt *prompt) {
    size_t count = json_length(array);
    int32_t *tokens = arena_array(&self->memory, count, sizeof *tokens);
    if (!tokens)
        return failure_memory(&self->problem);
    for (size_t i = 0; i < count; i++) {
        json_object *item = json_object_array_get_idx(array, i);
        double id = field_is_whole(item) ? json_object_get_double(item) : -1;
        if (id < 0 || id >= vocabulary_size(self))
            return failure_invalid(&self->problem, name,
                                   "must hold token ids from 0 to %d, and item %zu is not one",
                                   vocabulary_size(self) - 1, i);
        tokens[i] = (int32_t)id;
    }
    *prompt = (ingle_prompt){.tokens = tokens, .count = count};
    return true;
}

static bool read_text_prompt(job *self, json_object *string, size_t index) {
    const char *text = json_object_get_string(string);
    ingle_prompt prompt = {.text = self->format.echo ? text : NULL,
                           .text_size = string_size(string)};
    int32_t *tokens = ingle_tokenize(self->served->model, text, prompt.text_size, INGLE_ADD_SPECIAL,
                                     &prompt.count, &self->problem.error);
    prompt.tokens = tokens;
    bool ok = tokens ? job_set_prompt(self, index, &prompt)
                     : failure_from_error(&self->problem, self->prompt_field);
    ingle_free(tokens);
    return ok;
}

static bool read_token_prompt(job *self, json_object *array, size_t index) {
    ingle_prompt prompt;
    if (!inputs_read_tokens(self, array, self->prompt_field, &prompt))
        return false;
    char *text = NULL;
    if (self->format.echo &&
        !(text = ingle_detokenize(self->served->model, prompt.tokens, prompt.count, 0,
                                  &prompt.text_size, &self->problem.error)))
        return failure_from_error(&self->problem, "echo");
    prompt.text = text;
    bool ok = job_set_prompt(self, index, &prompt);
    ingle_free(text);
    return ok;
}

static bool read_prompt(job *self, json_object *value, size_t index) {
    if (json_object_is_type(value, json_type_string))
        return read_text_prompt(self, value, index);
    if (json_object_is_type(value, json_type_array))
        return read_token_prompt(self, value, index);
    return failure_invalid(&self->problem, self->prompt_field,
                           "must be a string, an array of token ids, or an array of either");
}

bool inputs_read_prompts(job *self, json_object *body, const char *name) {
    json_object *field = json_get(body, name);
    bool is_list = json_length(field) && !json_is_number(json_object_array_get_idx(field, 0));
    if (!field_required(body, name, &self->problem) ||
        !job_make_prompts(self, is_list ? json_length(field) : 1, name))
        return false;
    for (size_t i = 0; i < self->prompt_count; i++)
        if (!read_prompt(self, is_list ? json_object_array_get_idx(field, i) : field, i))
            return self->prompt_count > 1 && error_prefix(&self->problem.error, "%s[%zu]", name, i);
    return true;
}
