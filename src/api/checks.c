#include "api/checks.h"

#include "api/loras.h"
#include "backend/backend.h"
#include "base/error.h"
#include "base/file.h"
#include "base/thread_pool.h"
#include "chat/syntax.h"
#include "checkpoint/quantization.h"
#include "checkpoint/scheme.h"

#include <math.h>
#include <string.h>

/* NaN is in no range. */
static bool in_range(const char *name, double value, double min, double max, ingle_error *error) {
    return (value >= min && value <= max) ||
           error_set(error, INGLE_ERROR_ARGUMENT, "%s must be from %.10g to %.10g, not %.7g", name,
                     min, max, value);
}

static bool check_page_size(int32_t size, ingle_error *error) {
    return (size >= 0 && size <= MAX_PAGE_TOKENS && size % 16 == 0) ||
           error_set(error, INGLE_ERROR_ARGUMENT,
                     "page_size must be a multiple of 16 up to %d, not %d", MAX_PAGE_TOKENS, size);
}

static bool check_cache_type(const char *name, ingle_error *error) {
    return !name || strcmp(name, "auto") == 0 || strcmp(name, "int8") == 0 ||
           error_set(error, INGLE_ERROR_ARGUMENT,
                     "kv_cache_dtype must be auto or int8, not \"%.64s\"", name);
}

static bool check_speculation(const ingle_model_options *options, ingle_error *error) {
    double forced = options->forced_acceptance;
    if (options->forces_acceptance && !(forced >= 0 && forced <= 1))
        return error_set(error, INGLE_ERROR_ARGUMENT, "forced_acceptance must be from 0 to 1");
    if (options->forces_acceptance && (options->no_speculation || options->disk_cache))
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "forced acceptance needs speculation, and would spoil a disk cache; leave "
                         "out --no-speculation and --disk-cache");
    return !options->draft_model || !options->no_speculation ||
           error_set(error, INGLE_ERROR_ARGUMENT,
                     "a draft model is of no use with speculation off; leave out --draft-model or "
                     "--no-speculation");
}

static bool check_template(const char *path, ingle_error *error) {
    return !path || file_exists(path) ||
           error_set(error, INGLE_ERROR_NOT_FOUND, "cannot find the chat template %s", path);
}

static bool convert_bits(ingle_model_options *options, ingle_error *error) {
    static const char *const widths[] = {[2] = "2", "3", "4", "5", "6", [8] = "8"};
    if (!options->quantize_bits)
        return true;
    if (options->quantize)
        return error_set(error, INGLE_ERROR_ARGUMENT, "give quantize or quantize_bits, not both");
    if (!quantization_find_width(options->quantize_bits, &(format_id){0}, error))
        return false;
    options->quantize = widths[options->quantize_bits];
    options->quantize_bits = 0;
    return true;
}

static bool check_rounding(const ingle_model_options *options, ingle_error *error) {
    scheme rounding;
    bool ok = scheme_open(&rounding, options->quantize, options->quantize_rules,
                          options->quantize_rule_count, error);
    scheme_close(&rounding);
    return ok;
}

/* Comes before any download, so that a slip of the keys costs none. */
bool accept_model_options(ingle_model_options *options, ingle_error *error) {
    return in_range("threads", options->threads, 0, THREAD_POOL_MAX_THREADS, error) &&
           in_range("layers", options->layers, 0, INT32_MAX, error) &&
           in_range("max_model_len", options->max_model_len, 0, INT32_MAX, error) &&
           in_range("max_num_seqs", options->max_num_seqs, 0, MAX_STEP_SEQUENCES, error) &&
           in_range("max_num_batched_tokens", options->max_num_batched_tokens, 0, MAX_STEP_TOKENS,
                    error) &&
           in_range("memory_utilization", options->memory_utilization, 0, 1, error) &&
           check_page_size(options->page_size, error) && check_speculation(options, error) &&
           check_cache_type(options->kv_cache_dtype, error) &&
           backend_check_name(options->device, error) && convert_bits(options, error) &&
           check_rounding(options, error) && loras_check(options, error) &&
           check_template(options->chat_template, error) &&
           syntax_choose(options->reasoning_parser, options->tool_parser, "", &(chat_syntax){0},
                         error);
}

static bool is_there(const char *name, const void *array, size_t count, ingle_error *error) {
    return array || count == 0 ||
           error_set(error, INGLE_ERROR_ARGUMENT, "%s is NULL, but its count is %zu", name, count);
}

bool check_tokens(const int32_t *tokens, size_t count, int32_t vocab_size, ingle_error *error) {
    if (!is_there("tokens", tokens, count, error))
        return false;
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= vocab_size)
            return error_set(error, INGLE_ERROR_ARGUMENT,
                             "the token id %d, at index %zu, is not in the model's vocabulary, "
                             "whose ids are 0 to %d",
                             tokens[i], i, vocab_size - 1);
    return true;
}

static bool check_biases(const ingle_sampling *sampling, int32_t vocab_size, ingle_error *error) {
    const ingle_token_value *biases = sampling->logit_bias;
    size_t count = sampling->logit_bias_count;
    if (!is_there("logit_bias", biases, count, error) ||
        !in_range("the length of logit_bias", (double)count, 0, vocab_size, error))
        return false;
    for (size_t i = 0; i < count; i++)
        if (!in_range("a token id in logit_bias", biases[i].token, 0, vocab_size - 1, error) ||
            !in_range("a value in logit_bias", biases[i].value, -INFINITY, MAX_BIAS, error))
            return false;
    return true;
}

bool check_sampling(const ingle_sampling *sampling, int32_t vocab_size, ingle_error *error) {
    return in_range("temperature", sampling->temperature, 0, MAX_TEMPERATURE, error) &&
           in_range("top_k", sampling->top_k, 0, INT32_MAX, error) &&
           in_range("top_p", sampling->top_p, 0, 1, error) &&
           in_range("min_p", sampling->min_p, 0, 1, error) &&
           (sampling->repetition_penalty == 1.0f / MAX_PENALTY ||
            in_range("repetition_penalty", sampling->repetition_penalty, 1.0 / MAX_PENALTY,
                     MAX_PENALTY, error)) &&
           in_range("presence_penalty", sampling->presence_penalty, -MAX_PENALTY, MAX_PENALTY,
                    error) &&
           in_range("frequency_penalty", sampling->frequency_penalty, -MAX_PENALTY, MAX_PENALTY,
                    error) &&
           check_biases(sampling, vocab_size, error);
}

static bool check_strings(const char *name, const char *const *strings, size_t count, size_t most,
                          ingle_error *error) {
    if (!is_there(name, strings, count, error))
        return false;
    if (count > most)
        return error_set(error, INGLE_ERROR_LIMIT, "%s is limited to %zu strings, not %zu", name,
                         most, count);
    for (size_t i = 0; i < count; i++) {
        if (!strings[i] || !*strings[i])
            return error_set(error, INGLE_ERROR_ARGUMENT, "a %s string must not be empty", name);
        if (strnlen(strings[i], INGLE_MAX_STOP_BYTES + 1) > INGLE_MAX_STOP_BYTES)
            return error_set(error, INGLE_ERROR_LIMIT, "a %s string is limited to %d bytes", name,
                             INGLE_MAX_STOP_BYTES);
    }
    return true;
}

static bool check_token_set(const char *name, const int32_t *tokens, size_t count,
                            int32_t vocab_size, ingle_error *error) {
    return (count <= (size_t)vocab_size ||
            error_set(error, INGLE_ERROR_ARGUMENT, "the length of %s must be from 0 to %d, not %zu",
                      name, vocab_size, count)) &&
           (check_tokens(tokens, count, vocab_size, error) || error_prefix(error, "%s", name));
}

bool check_is_bound(const ingle_request_options *options) {
    return options->json_schema || options->regex || options->must_call || options->called_tool;
}

bool check_request_options(const ingle_request_options *options, int32_t vocab_size,
                           ingle_error *error) {
    if (options->embed && options->prompt_logprobs)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "embed and prompt_logprobs do not go together; submit two requests");
    if (options->embed && check_is_bound(options))
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "embed gives no answer to hold to a schema or to a call");
    if (options->json_schema && options->regex)
        return error_set(error, INGLE_ERROR_ARGUMENT, "give json_schema or regex, not both");
    return check_sampling(&options->sampling, vocab_size, error) &&
           in_range("min_tokens", options->min_tokens, 0, INT32_MAX, error) &&
           check_token_set("stop_tokens", options->stop_tokens, options->stop_token_count,
                           vocab_size, error) &&
           check_token_set("allowed_tokens", options->allowed_tokens, options->allowed_token_count,
                           vocab_size, error) &&
           in_range("repeat_last_n", options->repeat_last_n, 0, INT32_MAX, error) &&
           in_range("no_repeat_ngram_size", options->no_repeat_ngram_size, 0, INGLE_MAX_NGRAM_SIZE,
                    error) &&
           check_strings("bad_words", options->bad_words, options->bad_word_count,
                         INGLE_MAX_BAD_WORDS, error) &&
           in_range("top_logprobs", options->top_logprobs, 0, INGLE_MAX_TOP_LOGPROBS, error) &&
           in_range("thinking_budget", options->thinking_budget, 0, INT32_MAX, error) &&
           check_strings("stop", options->stop, options->stop_count, INGLE_MAX_STOPS, error);
}
