/* Holds one request's answer to its grammar. After guide_new, it belongs to the engine's thread. */
#pragma once

#include "base/json.h"
#include "engine/request.h"

typedef struct answer_guide answer_guide;

/* What ingle.h says of an ingle_grammar. The first that binds arranges the model's vocabulary. */
ingle_grammar *guide_compile(request_rules *rules, int32_t vocab_size, const ingle_prompt *prompt,
                             const ingle_request_options *options, ingle_cancel_fn *cancels,
                             void *user, ingle_error *error);
/* Parses the tools once for the replies of all who will share it. */
bool guide_keep_tools(ingle_grammar *compiled, const char *text, ingle_error *error);
/* Keeps a grammar, which may be NULL, and so the tools that it has parsed, until guide_release. */
ingle_grammar *guide_retain(const ingle_grammar *given, const json_object **tools);
void guide_release(ingle_grammar *compiled);
uint64_t guide_bytes(const ingle_grammar *compiled, int32_t guides);

/* Leaves NULL if nothing binds the answer. */
bool guide_new(request_rules *rules, int32_t vocab_size, const ingle_prompt *prompt,
               const ingle_request_options *options, answer_guide **guide, ingle_error *error);
void guide_free(answer_guide *self);

/* Gives a mask to each of the request's outputs that samples: the first is for the answer so far,
 * and each later one follows a draft. They last until the next call. Needs no lock. */
void guide_mask(answer_guide *self, step_output *outputs, int32_t count);
/* Takes the answer's next token. Fails if that is not allowed, or if a mask could not be made. */
bool guide_take(answer_guide *self, const step_output *output, ingle_error *error);
/* Whether the answer is whole, and nothing can be added to it. */
bool guide_is_done(answer_guide *self);
