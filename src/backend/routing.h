/* Choosing a token's experts on the host, as op_router defines it. */
#pragma once

#include "program/step.h"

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

/* Gives every router the routing of ingle_model_options.routing, which may be NULL. */
bool routing_simulate(program *code, const char *name, ingle_error *error);
/* How far a step moves the time of simulated_token on. Drafting does not. */
uint32_t routing_ticks(const step *batch);
