#include "server/inputs.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static int32_t vocabulary_size(const job *self) {
    return ingle_model_describe(self->served->model)->vocab_size;
}

static size_t string_size(json_object *string) {
    return (size_t)json_object_get_string_len(string);
}

/* ---- Generation ------------------------------------------------------------------------------ */

/* Other servers' extensions. To ignore one of these would change the answer in silence. */
static const unsupported_field unsupported[] = {
    {"structured_outputs"},
    {"guided_json"},
    {"guided_regex"},
    {"guided_choice"},
    {"guided_grammar"},
    {"grammar"},
    {"json_schema"},
    {"allowed_token_ids"},
    {"bad_words"},
    {"stop_token_ids"},
    {"cache_salt"},
    {"prompt_logprobs"},
    {"truncate_prompt_tokens"},
    {"use_beam_search", "false"},
    {"include_stop_str_in_output", "false"},
    {"skip_special_tokens", "true"},
    {0},
};

static bool read_seed(json_object *body, ingle_sampling *sampling, failure *problem) {
    json_object *seed = json_get(body, "seed");
    if (!seed)
        return true;
    if (!field_is_whole(seed))
        return failure_invalid(problem, "seed", "must be a whole number");
    int64_t value = json_object_get_int64(seed);
    bool is_large = value == INT64_MAX && json_object_is_type(seed, json_type_int);
    sampling->has_seed = true;
    sampling->seed = is_large ? json_object_get_uint64(seed) : (uint64_t)value;
    return true;
}

static bool read_biases(job *self, json_object *body) {
    failure *problem = &self->problem;
    json_object *biases = NULL;
    if (!field_typed(body, "logit_bias", json_type_object, &biases, problem))
        return false;
    if (!biases)
        return true;
    size_t count = (size_t)json_object_object_length(biases);
    if (count > INPUTS_MAX_BIASES)
        return failure_invalid(problem, "logit_bias", "may name %d tokens at most",
                               INPUTS_MAX_BIASES);
    ingle_token_value *item = arena_array(&self->memory, count, sizeof *item);
    if (!item)
        return failure_memory(problem);
    self->options.sampling.logit_bias = item;
    self->options.sampling.logit_bias_count = count;
    for (struct lh_entry *entry = json_object_get_object(biases)->head; entry;
         entry = entry->next, item++) {
        const char *key = lh_entry_k(entry);
        char *end;
        long long token = strtoll(key, &end, 10);
        bool is_id = isdigit((unsigned char)*key) && (*key != '0' || !key[1]) && !*end;
        if (!is_id || token >= vocabulary_size(self) ||
            !field_number(biases, key, -100, 100, &item->value, problem))
            return failure_invalid(problem, "logit_bias",
                                   "must map token ids below %d to numbers from -100 to 100",
                                   vocabulary_size(self));
        item->token = (int32_t)token;
    }
    return true;
}

static bool read_sampling(job *self, json_object *body) {
    ingle_sampling *sampling = &self->options.sampling;
    failure *problem = &self->problem;
    bool ok =
        field_number(body, "temperature", 0, 100, &sampling->temperature, problem) &&
        field_integer(body, "top_k", -1, INT32_MAX, &sampling->top_k, problem) &&
        field_number(body, "top_p", 0, 1, &sampling->top_p, problem) &&
        field_number(body, "min_p", 0, 1, &sampling->min_p, problem) &&
        field_number(body, "repetition_penalty", 0.01, 100, &sampling->repetition_penalty,
                     problem) &&
        field_number(body, "presence_penalty", -2, 2, &sampling->presence_penalty, problem) &&
        field_number(body, "frequency_penalty", -2, 2, &sampling->frequency_penalty, problem) &&
        read_seed(body, sampling, problem) && read_biases(self, body);
    if (sampling->top_k < 0)
        sampling->top_k = 0;
    return ok;
}

static bool read_stops(job *self, json_object *body, const char *name) {
    failure *problem = &self->problem;
    json_object *field = json_get(body, name);
    bool is_list = json_object_is_type(field, json_type_array);
    size_t count = is_list ? json_length(field) : field != NULL;
    if (count > INGLE_MAX_STOPS)
        return failure_invalid(problem, name, "may hold %d strings at most", INGLE_MAX_STOPS);
    const char **stops = arena_array(&self->memory, count, sizeof *stops);
    if (!stops)
        return failure_memory(problem);
    self->options.stop = stops;
    for (size_t i = 0; i < count; i++) {
        json_object *stop = is_list ? json_object_array_get_idx(field, i) : field;
        if (!json_object_is_type(stop, json_type_string))
            return failure_invalid(problem, name, "must be a string or an array of strings");
        const char *text = json_object_get_string(stop);
        size_t size = string_size(stop);
        if (size > INGLE_MAX_STOP_BYTES || strlen(text) < size)
            return failure_invalid(problem, name, "takes strings of up to %d bytes, without NUL",
                                   INGLE_MAX_STOP_BYTES);
        if (size && !(stops[self->options.stop_count++] = arena_string(&self->memory, text, size)))
            return failure_memory(problem);
    }
    return true;
}

bool inputs_read_answer(job *self, json_object *body, const char *stop_name) {
    static const unsupported_field min_tokens[] = {{"min_tokens", "0"}, {0}};
    failure *problem = &self->problem;
    return fields_refuse(body, unsupported, problem) && read_sampling(self, body) &&
           read_stops(self, body, stop_name) &&
           field_switch(body, "ignore_eos", &self->options.ignore_eos, problem) &&
           ((self->options.ignore_eos && !self->options.stop_count) || /* nothing ends it early */
            fields_refuse(body, min_tokens, problem)) &&
           field_switch(body, "stream", &self->stream, problem);
}

bool inputs_read_format(job *self, json_object *format, const char *name) {
    enum { TEXT, OBJECT, SCHEMA };
    static const char *const types[] = {"text", "json_object", "json_schema", NULL};
    failure *problem = &self->problem;
    json_object *inner = json_get(format, "json_schema"), *holder = inner ? inner : format;
    int type = TEXT;
    if (!format)
        return true;
    if (!field_required(format, "type", problem) ||
        !field_word(format, "type", types, &type, problem))
        return failure_within(problem, "%s", name);
    if (type == TEXT)
        return true;
    if (type == SCHEMA && !field_required(holder, "schema", problem))
        return failure_within(problem, "%s%s", name, inner ? ".json_schema" : "");
    json_object *schema = json_get(holder, "schema");
    self->schema_field = name;
    return job_keep(self, schema ? field_json(schema) : "{\"type\":\"object\"}",
                    &self->options.json_schema);
}

bool inputs_read_generation(job *self, json_object *body) {
    failure *problem = &self->problem;
    json_object *streaming = NULL;
    return inputs_read_answer(self, body, "stop") &&
           field_integer(body, "n", 1, JOB_MAX_N, &self->n, problem) &&
           inputs_read_format(self, json_get(body, "response_format"), "response_format") &&
           field_typed(body, "stream_options", json_type_object, &streaming, problem) &&
           field_switch(streaming, "include_usage", &self->format.include_usage, problem);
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
