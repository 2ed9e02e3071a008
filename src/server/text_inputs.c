#include "server/text_inputs.h"

#include "base/memory.h"

#include <strings.h>

/* A switch, or one of Cohere's words. */
static bool read_truncation(job *self, json_object *body, const char *name,
                            ingle_truncation *side) {
    static const char *const words[] = {[INGLE_TRUNCATE_NONE] = "none",
                                        [INGLE_TRUNCATE_END] = "end",
                                        [INGLE_TRUNCATE_START] = "start"};
    json_object *value = json_get(body, name);
    const char *word = json_get_string(body, name);
    if (json_object_is_type(value, json_type_boolean))
        word = words[json_object_get_boolean(value) ? INGLE_TRUNCATE_END : INGLE_TRUNCATE_NONE];
    for (size_t i = 0; word && i < COUNT_OF(words); i++)
        if (strcasecmp(word, words[i]) == 0) {
            *side = (ingle_truncation)i;
            return true;
        }
    return !value ||
           failure_invalid(&self->problem, name, "must be true, false, NONE, START or END");
}

static bool read_side(job *self, json_object *body, const char *name, ingle_truncation *side) {
    const char *word = json_get_string(body, name);
    bool is_left = word && strcasecmp(word, "left") == 0;
    if (is_left && *side)
        *side = INGLE_TRUNCATE_START;
    return is_left || !json_get(body, name) || (word && strcasecmp(word, "right") == 0) ||
           failure_invalid(&self->problem, name, "must be left or right");
}

static bool read_prompt(job *self, json_object *body, ingle_input_options *options) {
    static const char *const kinds[] = {"query",           "search_query", "document",
                                        "search_document", "passage",      NULL};
    json_object *name = NULL, *instruction = NULL;
    int kind = -1;
    if (!field_typed(body, "prompt_name", json_type_string, &name, &self->problem) ||
        !field_typed(body, "instruction", json_type_string, &instruction, &self->problem) ||
        !field_word(body, "input_type", kinds, &kind, &self->problem))
        return false;
    options->prompt = json_object_get_string(instruction);
    options->prompt_name = name                      ? json_object_get_string(name)
                           : kind < 0 || instruction ? NULL
                           : kind < 2                ? "query"
                                                     : "document";
    return true;
}

bool text_inputs_read(job *self, json_object *body, ingle_input_options *options) {
    int32_t most = 0; /* -1 is vLLM's word for the context window */
    if (!read_truncation(self, body, "truncate", &options->truncation) ||
        !read_truncation(self, body, "truncation", &options->truncation) ||
        !field_integer(body, "truncate_prompt_tokens", -1, INT32_MAX, &most, &self->problem))
        return false;
    if (most && !options->truncation)
        options->truncation = INGLE_TRUNCATE_END;
    if (most > 0)
        options->max_tokens = most;
    return read_side(self, body, "truncation_side", &options->truncation) &&
           read_side(self, body, "truncation_direction", &options->truncation) &&
           read_prompt(self, body, options);
}

bool text_inputs_add(job *self, size_t index, ingle_prompt *prompt, bool alone) {
    size_t context = (size_t)ingle_model_describe(self->served->model)->context;
    bool may_be_longer =
        prompt ? prompt->count == context : self->problem.error.status == INGLE_ERROR_CONTEXT;
    if (may_be_longer && job_outgrows(self, context + 1)) {
        ingle_prompt_free(prompt);
        return false;
    }
    bool ok = prompt ? job_set_prompt(self, index, prompt)
                     : failure_from_error(&self->problem, self->prompt_field);
    if (!prompt && string_ends_with(self->problem.error.message, "ask for truncation"))
        error_write(&self->problem.error, INGLE_ERROR_CONTEXT, "%s with \"truncate\": true",
                    self->problem.error.message);
    ingle_prompt_free(prompt);
    if (ok || (alone && prompt))
        return ok;
    return error_prefix(&self->problem.error, "%s[%zu]", self->prompt_field, index);
}
