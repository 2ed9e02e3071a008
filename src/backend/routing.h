/* Choosing a token's experts on the host, as op_router defines it. */
#pragma once

#include "program/program.h"

typedef struct expert_pick {
    int32_t expert;
    float weight;
} expert_pick;

/* Fills router_picks(router) picks: the best first, and any shared expert last. They are distinct
 * experts even if the scores are NaN. */
void routing_choose(const op_router *router, const float *scores, expert_pick *picks);

/* The one that weighs experts. An ADD takes it too, so that a shared expert gives the same bits
 * whether it is one of the stack or runs apart. */
float routing_sigmoid(float score);
