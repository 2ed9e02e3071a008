/* Checks of the caller's arguments. Each error names the field at fault and its range. */
#pragma once

#include "ingle.h"

/* Checks the library's own copy of the options, and turns quantize_bits into quantize. */
bool accept_model_options(ingle_model_options *options, ingle_error *error);
bool check_tokens(const int32_t *tokens, size_t count, int32_t vocab_size, ingle_error *error);
bool check_sampling(const ingle_sampling *sampling, int32_t vocab_size, ingle_error *error);
/* Whether the answer must be JSON, a match or calls. */
bool check_is_bound(const ingle_request_options *options);
bool check_request_options(const ingle_request_options *options, int32_t vocab_size,
                           ingle_error *error);

enum {
    MAX_STEP_TOKENS = 65536,
    MAX_STEP_SEQUENCES = 4096,
    MAX_PAGE_TOKENS = 1024,
    MAX_TEMPERATURE = 1000,
    MAX_PENALTY = 100, /* and its inverse is the least repetition penalty */
    MAX_BIAS = 1000000,
};
