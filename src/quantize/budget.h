/* Shares a budget of bits out among the matrices that no rule has claimed. */
#pragma once

#include "checkpoint/checkpoint.h"

typedef struct budget {
    checkpoint *source;
    double bits;   /* a weight, over all matrices */
    int32_t group; /* or 0 for any */
} budget;

/* Refuses a budget that is too small. Gives each of those entries a 4-bit format to be probed in.
 */
bool budget_begin(budget plan, ingle_error *error);
/* `costs` are what each entry's probed format was found to cost. Sets the final formats. */
bool budget_spend(budget plan, const double *costs, ingle_error *error);

/* The average over the entries that are matrices, in their present formats. */
double budget_bits_per_weight(const checkpoint *source);
