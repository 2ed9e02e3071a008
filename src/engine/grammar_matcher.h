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
/* A share of the options' grammar, or else a new one. */
ingle_grammar *compiled_grammar_for(request_rules *rules, int32_t vocab_size,
                                    const ingle_prompt *prompt,
                                    const ingle_request_options *options, ingle_error *error);
/* Those that a reply may call, or NULL. */
const json_object *compiled_grammar_tools(const ingle_grammar *compiled);
void compiled_grammar_release(ingle_grammar *compiled);
uint64_t compiled_grammar_bytes(const ingle_grammar *compiled, int32_t matchers);

/* Leaves NULL if nothing binds the answer. The grammar must outlive it. */
bool grammar_matcher_new(const ingle_grammar *compiled, const ingle_request_options *options,
                         grammar_matcher **result, ingle_error *error);
void grammar_matcher_free(grammar_matcher *self);

/* Gives a mask to each of the request's outputs that samples: the first is for the answer so far,
 * and each later one follows a draft. They last until the next call. Needs no lock. */
void grammar_matcher_mask(grammar_matcher *self, step_output *outputs, int32_t count);
/* Takes the answer's next token. Fails if that is not allowed, or if a mask could not be made. */
bool grammar_matcher_take(grammar_matcher *self, const step_output *output, ingle_error *error);
/* Whether the answer is whole, and nothing can be added to it. */
bool grammar_matcher_is_done(grammar_matcher *self);
