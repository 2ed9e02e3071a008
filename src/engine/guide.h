/* Holds one request's answer to its grammar. After guide_new, it belongs to the engine's thread. */
#pragma once

#include "engine/request.h"

typedef struct answer_guide answer_guide;

/* Leaves NULL if nothing binds the answer. The first guide of a model arranges its vocabulary. */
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
