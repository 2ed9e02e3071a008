/* Spreading a model over several GPUs, or over GPUs and main memory. */
#pragma once

#include "api/dealing.h"
#include "api/placement.h"

/* `table` has its devices open, the roomiest last, and any draft model is open beside that one.
 * Chooses the limits, unless they are kept, deals the layers, sets what each device needs to know
 * before `compile`, and fills in `info`. Returns whether the encoder goes on the last device in
 * `sees_on_gpu`. */
bool spread_model(placement *where, deal *table, bool *sees_on_gpu, ingle_error *error);

/* Whether a model would gain by a further GPU. `whole` is what sizing it on one has left. */
bool spread_wants_more(const placement *where, const deal *table, const ingle_model_info *whole);

/* A shorter context window than this is worse than a split. */
enum { SPREAD_LEAST_CONTEXT = 4096 };
