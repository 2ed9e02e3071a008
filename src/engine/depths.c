#include "engine/depths.h"

#include "base/memory.h"

#include <math.h>

static const double PRIOR = 0.75;
static const float MEMORY = 0.985f, MOST_TRIES = 300; /* of odds, from one cycle to the next */
static const float IDLE_MEMORY = 0.9995f;             /* while there are no drafts to learn from */
static const double MARGIN = 1.03;                    /* by which drafting must beat none */
static const double TRIAL_SHARE = 0.002; /* of all time, that trying a depth may lose */
static const double NEAR_BEST = 0.17;    /* a loss for which a depth is tried at once */
static const double MOST_LOST = 3;       /* that a trial counts as, so that no mistake lasts */
/* One stall must count little, even against a guess. */
static const double MOST_SURPRISE = 1.4, MOST_FIRST_SURPRISE = 1.8;

enum {
    LEAST_TRIAL_GAP = 12,
    LEAST_STEADY = 2,
    TELLING_CYCLES = 3,
    SURE_TIMINGS = 3,
    FEW_TRIES = 40
};

double depths_chance(const depths *self, int32_t ahead) {
    double chance = PRIOR;
    for (int32_t i = 0; i <= ahead; i++)
        chance = forecast_chance(self->odds[i], chance);
    return chance;
}

double depths_tokens(const depths *self, int32_t depth) {
    double tokens = 1, reached = 1, chance = PRIOR;
    for (int32_t i = 0; i < depth; i++) {
        chance = forecast_chance(self->odds[i], chance);
        reached *= chance;
        tokens += reached;
    }
    return tokens;
}

void depths_score(depths *self, int32_t drafted, int32_t accepted) {
    forecast_odds *first = self->odds;
    if (self->is_idle && accepted > 0 && first->tries < FEW_TRIES) /* the text may have changed */
        *first = (forecast_odds){first->hits / 2, first->tries / 2};
    for (int32_t i = 0; i < MIN(accepted + 1, drafted); i++) {
        self->odds[i].hits += (float)(i < accepted);
        self->odds[i].tries++;
    }
}

static void forget(depths *self, int32_t depth) {
    for (forecast_odds *odds = self->odds; odds < self->odds + DEPTHS_MOST; odds++) {
        float kept = fminf(depth ? MEMORY : IDLE_MEMORY, MOST_TRIES / (odds->tries + 1));
        *odds = (forecast_odds){odds->hits * kept, odds->tries * kept};
    }
}

/* ---- Costs ----------------------------------------------------------------------------------- */

static depth_costs *costs_for(depths *self, int32_t sequences) {
    int32_t size = 0;
    while (size < DEPTHS_SIZES - 1 && 1 << size < sequences)
        size++;
    return &self->sizes[size];
}

/* The more sequences a step has, the less of its time is spent waiting for weights. */
static double guess(const depths *self, int32_t sequences, int32_t depth) {
    double row = 0.04 + 0.8 * sequences / (sequences + 40.0);
    return depth ? 1 + self->first_cost + (depth - 1) * self->further_cost + depth * row : 1;
}

/* Of one that has not been timed, by the nearest that has. */
static double cost_of(depths *self, int32_t sequences, int32_t depth) {
    const double *costs = costs_for(self, sequences)->costs;
    for (int32_t apart = 0; apart <= DEPTHS_MOST; apart++)
        for (int32_t other = depth - apart; other <= depth + apart; other += MAX(2 * apart, 1))
            if (other >= 0 && other <= DEPTHS_MOST && costs[other] > 0)
                return costs[other] * guess(self, sequences, depth) / guess(self, sequences, other);
    return guess(self, sequences, depth);
}

/* Nothing makes a cycle faster than it can be, so a short one is the more readily believed. */
static double blend(double known, double seen) {
    if (seen * MOST_SURPRISE < known)
        return seen;
    return seen < known ? (known + seen) / 2
                        : known + (MIN(seen, known * MOST_SURPRISE) - known) / 4;
}

/* The first cycles after a change of depth tell what it costs, and later ones how all costs drift.
 * A unit that one cycle gave may be a stall's. */
void depths_time(depths *self, int32_t sequences, int32_t depth, double seconds) {
    sequences = seconds > 0 ? sequences : 0;
    bool is_comparable = sequences == self->last_sequences, is_same = depth == self->last_depth;
    self->steady = is_comparable && is_same ? self->steady + 1 : 1;
    self->has_switched = is_comparable && self->has_unit && (!is_same || self->has_switched);
    self->has_unit = is_comparable;
    self->last_sequences = sequences;
    self->last_depth = depth;
    if (sequences == 0)
        return;
    depth_costs *known = costs_for(self, sequences);
    double expected = cost_of(self, sequences, depth), *cost = &known->costs[depth];
    if (self->has_switched && self->steady <= TELLING_CYCLES) {
        double seen = seconds / self->unit_seconds;
        *cost = known->timings[depth]++ ? blend(*cost, seen)
                                        : MIN(seen, expected * MOST_FIRST_SURPRISE);
        return;
    }
    *cost = expected;
    self->unit_seconds =
        is_comparable ? blend(self->unit_seconds, seconds / expected) : seconds / expected;
}

/* ---- Choosing -------------------------------------------------------------------------------- */

/* Whether the time that a depth would lose is small, beside that since it was last tried. Where no
 * drafts are best, the chance that was assumed may be far too high. */
static bool is_worth_trying(const depth_costs *known, const double *rates, int32_t depth,
                            int32_t best, double tokens) {
    double lost = rates[best] / rates[depth] * (best ? 1 : tokens) - 1;
    double share = TRIAL_SHARE * (known->timings[depth] < SURE_TIMINGS ? 4 : 1);
    int64_t idle = known->cycles - known->tried_at[depth];
    return (known->tried_at[depth] == 0 && lost < NEAR_BEST) ||
           (idle >= LEAST_TRIAL_GAP && (double)idle * share > MIN(lost, MOST_LOST));
}

int32_t depths_choose(depths *self, int32_t sequences, int32_t most) {
    depth_costs *known = costs_for(self, sequences);
    double rates[DEPTHS_MOST + 1] = {0};
    if (known->cycles < LEAST_STEADY) /* to have something to compare with */
        most = 0;
    int32_t drafting = MIN(1, most);
    for (int32_t depth = 0; depth <= most; depth++) {
        rates[depth] = depths_tokens(self, depth) / cost_of(self, sequences, depth);
        drafting = depth > 1 && rates[depth] > rates[drafting] ? depth : drafting;
    }
    rates[0] *= MARGIN;
    int32_t best = rates[drafting] > rates[0] ? drafting : 0, chosen = best;
    int32_t trials[] = {0, drafting, best ? best + 1 : 0, best - 1};
    bool is_settled = self->last_sequences == sequences && self->last_depth == best &&
                      self->steady >= LEAST_STEADY;
    for (size_t i = 0; is_settled && chosen == best && i < COUNT_OF(trials); i++)
        if (trials[i] >= 0 && trials[i] <= most &&
            is_worth_trying(known, rates, trials[i], best, depths_tokens(self, trials[i])))
            chosen = trials[i];
    self->is_idle = best == 0;
    known->tried_at[chosen] = ++known->cycles;
    forget(self, chosen);
    return chosen;
}
