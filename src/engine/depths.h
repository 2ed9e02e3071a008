/* How many drafts a draft head should make for each answer in a step: the depth that gives the most
 * tokens for the time that it was measured to take. It knows numbers alone.
 *
 * What is timed is a whole cycle, from one step's results to the next's, so that drafting, checking
 * and the host's work all count, on any device. Cycles are compared with their neighbours, which a
 * deeper context or a busier machine slows alike. */
#pragma once

#include "engine/forecast.h"

enum { DEPTHS_MOST = 15, DEPTHS_SIZES = 11 };

/* For batches of about one size: [depth]. */
typedef struct depth_costs {
    double costs[DEPTHS_MOST + 1]; /* in any one unit; 0 until it has been timed */
    int64_t tried_at[DEPTHS_MOST + 1], timings[DEPTHS_MOST + 1];
    int64_t cycles;
} depth_costs;

/* Zeroed but for the first two. */
typedef struct depths {
    double first_cost, further_cost; /* guesses at a draft, as shares of a cycle with none */
    forecast_odds odds[DEPTHS_MOST]; /* that each is right, if those before it are */
    depth_costs sizes[DEPTHS_SIZES];
    double unit_seconds;
    int32_t last_depth, last_sequences; /* the second is 0 unless the last cycle was timed */
    int32_t steady;                     /* timed cycles since either changed */
    bool has_switched;                  /* it was the depth that did */
    bool has_unit;                      /* from more than one cycle */
    bool is_idle;                       /* no drafts are best, and any are a trial */
} depths;

/* That draft number `ahead`, from 0, is right if those before it are. */
double depths_chance(const depths *self, int32_t ahead);
/* The tokens that one answer should get from a cycle. */
double depths_tokens(const depths *self, int32_t depth);

/* For the next cycle; at most `most`. Now and then it is another than the best, to be timed. */
int32_t depths_choose(depths *self, int32_t sequences, int32_t most);
/* Learns from one answer's drafts. */
void depths_score(depths *self, int32_t drafted, int32_t accepted);
/* Learns from a cycle that only decoded; after any other, pass 0 sequences. */
void depths_time(depths *self, int32_t sequences, int32_t depth, double seconds);
