#include "server/sampling_fields.h"

#include "base/memory.h"
#include "server/foreign.h"
#include "server/inputs.h"

#include <ctype.h>
#include <math.h>
#include <string.h>

static const ingle_model_info *info_of(const job *self) {
    return ingle_model_describe(self->served->model);
}

/* ---- Biases ---------------------------------------------------------------------------------- */

typedef struct bias_reader {
    job *work;
    ingle_token_value *items;
    size_t count, capacity;
} bias_reader;

static bool refuse_biases(job *work) {
    return failure_invalid(&work->problem, "logit_bias",
                           "must map token ids below %d to numbers from -100 to 100",
                           info_of(work)->vocab_size);
}

/* To llama.cpp, a bias of false bans the token. */
static bool add_bias(bias_reader *self, double token, json_object *bias) {
    bool bans = json_object_is_type(bias, json_type_boolean) && !json_object_get_boolean(bias);
    double value = json_is_number(bias) ? json_object_get_double(bias) : NAN;
    if (token < 0 || token >= info_of(self->work)->vocab_size || !(bans || fabs(value) <= 100))
        return refuse_biases(self->work);
    if (self->count == SAMPLING_FIELDS_MAX_BIASES)
        return failure_invalid(&self->work->problem, "logit_bias", "may name %d tokens at most",
                               SAMPLING_FIELDS_MAX_BIASES);
    if (!MEM_GROW(self->items, self->capacity, self->count + 1))
        return failure_memory(&self->work->problem);
    self->items[self->count++] =
        (ingle_token_value){(int32_t)token, bans ? -INFINITY : (float)value};
    return true;
}

static bool read_bias_map(bias_reader *self, json_object *map) {
    for (struct lh_entry *entry = json_object_get_object(map)->head; entry; entry = entry->next) {
        const char *key = lh_entry_k(entry);
        char *end;
        long long token = strtoll(key, &end, 10);
        bool is_id = isdigit((unsigned char)*key) && (*key != '0' || !key[1]) && !*end;
        if (!add_bias(self, is_id ? (double)token : -1, lh_entry_v(entry)))
            return false;
    }
    return true;
}

/* llama.cpp's form: an id, or a text that stands for each of its tokens, and then the bias. */
static bool read_bias_pair(bias_reader *self, json_object *pair) {
    if (json_length(pair) != 2)
        return refuse_biases(self->work);
    json_object *what = json_object_array_get_idx(pair, 0);
    json_object *bias = json_object_array_get_idx(pair, 1);
    if (!json_object_is_type(what, json_type_string))
        return add_bias(self, field_is_whole(what) ? json_object_get_double(what) : -1, bias);
    failure *problem = &self->work->problem;
    size_t count;
    int32_t *tokens =
        ingle_tokenize(self->work->served->model, json_object_get_string(what),
                       (size_t)json_object_get_string_len(what), 0, &count, &problem->error);
    bool ok = tokens || failure_from_error(problem, "logit_bias");
    for (size_t i = 0; ok && i < count; i++)
        ok = add_bias(self, tokens[i], bias);
    ingle_free(tokens);
    return ok;
}

static bool read_biases(job *self, json_object *biases) {
    if (!biases)
        return true;
    bias_reader reader = {self};
    bool ok = json_object_is_type(biases, json_type_object)
                  ? read_bias_map(&reader, biases)
                  : json_object_is_type(biases, json_type_array) || refuse_biases(self);
    for (size_t i = 0; ok && i < json_length(biases); i++)
        ok = read_bias_pair(&reader, json_object_array_get_idx(biases, i));
    ingle_token_value *kept = arena_array(&self->memory, reader.count, sizeof *kept);
    for (size_t i = 0; kept && i < reader.count; i++)
        kept[i] = reader.items[i];
    free(reader.items);
    self->options.sampling.logit_bias = kept;
    self->options.sampling.logit_bias_count = reader.count;
    return ok && (kept || failure_memory(&self->problem));
}

/* ---- Drawing --------------------------------------------------------------------------------- */

/* -1 asks for a random one, and llama.cpp's clients send it in 32 bits too. */
static bool read_seed(json_object *fields, ingle_sampling *sampling, failure *problem) {
    json_object *seed = json_get(fields, "seed");
    if (!seed)
        return true;
    if (!field_is_whole(seed))
        return failure_invalid(problem, "seed", "must be a whole number");
    int64_t value = json_object_get_int64(seed);
    bool is_large = value == INT64_MAX && json_object_is_type(seed, json_type_int);
    sampling->has_seed = value != -1 && value != UINT32_MAX;
    sampling->seed = is_large ? json_object_get_uint64(seed) : (uint64_t)value;
    return true;
}

static bool read_drawing(job *self, json_object *fields) {
    ingle_sampling *sampling = &self->options.sampling;
    failure *problem = &self->problem;
    float *repetition = &sampling->repetition_penalty;
    bool samples = true;
    bool ok =
        field_number(fields, "temperature", 0, 100, &sampling->temperature, problem) &&
        field_switch(fields, "do_sample", &samples, problem) &&
        field_integer(fields, "top_k", -1, INT32_MAX, &sampling->top_k, problem) &&
        field_number(fields, "top_p", 0, 1, &sampling->top_p, problem) &&
        field_number(fields, "min_p", 0, 1, &sampling->min_p, problem) &&
        field_number(fields, "repeat_penalty", 0.01, 100, repetition, problem) &&
        field_number(fields, "repetition_penalty", 0.01, 100, repetition, problem) &&
        field_number(fields, "presence_penalty", -2, 2, &sampling->presence_penalty, problem) &&
        field_number(fields, "frequency_penalty", -2, 2, &sampling->frequency_penalty, problem) &&
        read_seed(fields, sampling, problem) && read_biases(self, json_get(fields, "logit_bias"));
    sampling->top_k = MAX(sampling->top_k, 0);
    if (!samples)
        sampling->temperature = 0;
    return ok;
}

/* How far back the penalties look: -1 is all the way, and 0 turns them off. */
static bool read_reach(job *self, json_object *fields) {
    ingle_sampling *sampling = &self->options.sampling;
    int32_t reach = -1;
    if (!field_integer(fields, "repeat_last_n", -1, INT32_MAX, &reach, &self->problem))
        return false;
    if (json_get(fields, "repeat_last_n"))
        self->options.repeat_last_n = MAX(reach, 0);
    if (reach == 0) {
        sampling->repetition_penalty = 1;
        sampling->presence_penalty = sampling->frequency_penalty = 0;
    }
    return true;
}

/* ---- Lists ----------------------------------------------------------------------------------- */

/* Adds a string, or those of an array, to a list that has room for `most`. Empty ones say nothing.
 */
static bool read_strings(job *self, json_object *field, const char *name, const char **strings,
                         size_t *count, size_t most) {
    failure *problem = &self->problem;
    bool is_list = json_object_is_type(field, json_type_array);
    size_t given = is_list ? json_length(field) : field != NULL;
    if (*count + given > most)
        return failure_invalid(problem, name, "may hold %zu strings at most", most);
    for (size_t i = 0; i < given; i++) {
        json_object *item = is_list ? json_object_array_get_idx(field, i) : field;
        if (!json_object_is_type(item, json_type_string))
            return failure_invalid(problem, name, "must be a string or an array of strings");
        const char *text = json_object_get_string(item);
        size_t size = (size_t)json_object_get_string_len(item);
        if (size > INGLE_MAX_STOP_BYTES || strlen(text) < size)
            return failure_invalid(problem, name, "takes strings of up to %d bytes, without NUL",
                                   INGLE_MAX_STOP_BYTES);
        if (size && !(strings[(*count)++] = arena_string(&self->memory, text, size)))
            return failure_memory(problem);
    }
    return true;
}

static bool read_ids(job *self, json_object *fields, const char *name, int32_t most,
                     const int32_t **tokens, size_t *count) {
    json_object *array = NULL;
    ingle_prompt ids;
    if (!field_typed(fields, name, json_type_array, &array, &self->problem))
        return false;
    if (!array)
        return true;
    if (json_length(array) > (size_t)most)
        return failure_invalid(&self->problem, name, "may hold %d ids at most", most);
    if (!inputs_read_tokens(self, array, name, &ids))
        return false;
    *tokens = ids.tokens;
    *count = ids.count;
    return true;
}

static bool read_bad_words(job *self, json_object *field) {
    if (!field)
        return true;
    const char **words = arena_array(&self->memory, INGLE_MAX_BAD_WORDS, sizeof *words);
    self->options.bad_words = words;
    self->options.bad_word_count = 0;
    return words ? read_strings(self, field, "bad_words", words, &self->options.bad_word_count,
                                INGLE_MAX_BAD_WORDS)
                 : failure_memory(&self->problem);
}

static bool read_bans(job *self, json_object *fields) {
    ingle_request_options *options = &self->options;
    return read_bad_words(self, json_get(fields, "bad_words")) &&
           read_ids(self, fields, "allowed_token_ids", info_of(self)->vocab_size,
                    &options->allowed_tokens, &options->allowed_token_count) &&
           field_integer(fields, "no_repeat_ngram_size", 0, INGLE_MAX_NGRAM_SIZE,
                         &options->no_repeat_ngram_size, &self->problem);
}

/* ---- Ending ---------------------------------------------------------------------------------- */

/* Lowers `limit`, which is -1 until a field gives one. From `least` to `endless` there is none. */
static bool read_limit(json_object *fields, const char *name, int32_t least, int32_t endless,
                       int32_t *limit, failure *problem) {
    int32_t value = 0;
    if (!json_get(fields, name))
        return true;
    if (!field_integer(fields, name, least, INT32_MAX, &value, problem))
        return false;
    value = value <= endless ? INT32_MAX : value;
    *limit = *limit < 0 ? value : MIN(*limit, value);
    return true;
}

/* max_completion_tokens replaces max_tokens. Of the others, the least holds. */
static bool read_lengths(job *self, json_object *fields, int32_t *limit) {
    failure *problem = &self->problem;
    int32_t *min_tokens = &self->options.min_tokens, replaced = -1;
    bool is_replaced = json_get(fields, "max_completion_tokens") != NULL;
    return read_limit(fields, "max_tokens", -1, -1, is_replaced ? &replaced : limit, problem) &&
           read_limit(fields, "max_completion_tokens", -1, -1, limit, problem) &&
           read_limit(fields, "max_output_tokens", -1, -1, limit, problem) &&
           read_limit(fields, "max_new_tokens", -1, -1, limit, problem) &&
           read_limit(fields, "n_predict", -2, -1, limit, problem) &&
           read_limit(fields, "num_predict", -2, 0, limit, problem) &&
           field_integer(fields, "min_new_tokens", 0, INT32_MAX, min_tokens, problem) &&
           field_integer(fields, "min_tokens", 0, INT32_MAX, min_tokens, problem) &&
           field_switch(fields, "ignore_eos", &self->options.ignore_eos, problem);
}

/* The request's own stop strings replace the default ones. `stops` has room for all. */
static bool read_stops(job *self, json_object *fields, const char *name, const char **stops) {
    ingle_request_options *options = &self->options;
    json_object *field = json_get(fields, name);
    if (field && options->stop != stops) {
        options->stop = stops;
        options->stop_count = 0;
    }
    return read_strings(self, field, name, stops, &options->stop_count, INGLE_MAX_STOPS);
}

/* ---- All of them ----------------------------------------------------------------------------- */

static bool read_fields(job *self, json_object *fields, const char **stops, int32_t *limit) {
    return foreign_refuse(self, fields) && read_drawing(self, fields) &&
           read_lengths(self, fields, limit) && read_stops(self, fields, "stop", stops) &&
           read_ids(self, fields, "stop_token_ids", SAMPLING_FIELDS_MAX_STOP_TOKENS,
                    &self->options.stop_tokens, &self->options.stop_token_count) &&
           read_bans(self, fields);
}

bool sampling_fields_read(job *self, json_object *body, const char *stop_name) {
    failure *problem = &self->problem;
    const char **stops = arena_array(&self->memory, INGLE_MAX_STOPS, sizeof *stops);
    json_object *ollama = NULL;
    int32_t limit = -1;
    bool ok = (stops || failure_memory(problem)) &&
              field_typed(body, "options", json_type_object, &ollama, problem) &&
              (read_fields(self, ollama, stops, &limit) || failure_within(problem, "options")) &&
              read_fields(self, body, stops, &limit) &&
              (strcmp(stop_name, "stop") == 0 || read_stops(self, body, stop_name, stops)) &&
              read_reach(self, body) &&
              (read_reach(self, ollama) || failure_within(problem, "options"));
    if (limit >= 0)
        self->options.max_tokens = limit;
    return ok && (limit < 0 || self->options.min_tokens <= limit || self->options.ignore_eos ||
                  !json_get(body, "min_tokens") ||
                  failure_invalid(problem, "min_tokens", "must not be above the limit of %d tokens",
                                  limit));
}
