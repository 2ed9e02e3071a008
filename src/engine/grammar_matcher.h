/* Holds one request's answer to its grammar. After grammar_matcher_new, it belongs to the engine's
 * thread. */
#pragma once

#include "base/json.h"
#include "engine/request.h"

typedef struct grammar_matcher grammar_matcher;

/* What ingle.h says of an ingle_grammar. The first that binds arranges the model's vocabulary. */
ingle_grammar *compiled_grammar_new(request_rules *rules, int32_t vocab_size,
                                    const ingle_prompt *prompt,
                                    const ingle_request_options *options, ingle_cancel_fn *cancels,
                                    void *user, ingle_error *error);
/* Parses the tools once for the replies of all who will share it. */
bool compiled_grammar_keep_tools(ingle_grammar *compiled, const char *text, ingle_error *error);
/* Keeps a grammar, which may be NULL, and so the tools that it has parsed, until
 * compiled_grammar_release. */
ingle_grammar *compiled_grammar_retain(const ingle_grammar *given, const json_object **tools);
void compiled_grammar_release(ingle_grammar *compiled);
uint64_t compiled_grammar_bytes(const ingle_grammar *compiled, int32_t matchers);

/* Leaves NULL if nothing binds the answer. */
bool grammar_matcher_new(request_rules *rules, int32_t vocab_size, const ingle_prompt *prompt,
                         const ingle_request_options *options, grammar_matcher **result,
                         ingle_error *error);
void grammar_matcher_free(grammar_matcher *self);

/* Gives a mask to each of the request's outputs that samples: the first is for the answer so far,
 * and each later one follows a draft. They last until the next call. Needs no lock. */
void grammar_matcher_mask(grammar_matcher *self, step_output *outputs, int32_t count);
/* Takes the answer's next token. Fails if that is not allowed, or if a mask could not be made. */
bool grammar_matcher_take(grammar_matcher *self, const step_output *output, ingle_error *error);
/* Whether the answer is whole, and nothing can be added to it. */
bool grammar_matcher_is_done(grammar_matcher *self);
