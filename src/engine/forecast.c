#include "engine/forecast.h"

#include "base/memory.h"

#include <math.h>

static const float PRIOR_TRIES = 3, MEMORY = 0.97f, FADE = 0.995f;

/* A row's cost stays below 1, so that the surest drafts are still made, and still timed. */
static const double FIRST_ROW = 0.2, LEAST_ROW = 0.004, MOST_ROW = 0.85;
static const double FIRST_DRAFT_STEP = 0.1; /* hopeful, so that any draft model is timed */
static const double LEARNING_RATE = 0.15;
static const double MOST_SURPRISE = 0.3; /* in a logarithm of time; one stall must count little */

double forecast_chance(forecast_odds odds, double prior) {
    return (odds.hits + PRIOR_TRIES * prior) / (odds.tries + PRIOR_TRIES);
}

void forecast_score(forecast_odds *odds, bool hit) {
    *odds = (forecast_odds){odds->hits * MEMORY + (float)hit, odds->tries * MEMORY + 1};
}

void forecast_fade(forecast_odds *odds) {
    *odds = (forecast_odds){odds->hits * FADE, odds->tries * FADE};
}

forecast_costs forecast_start(double draft_estimate) {
    return (forecast_costs){FIRST_ROW, FIRST_DRAFT_STEP, draft_estimate};
}

double forecast_step_cost(const forecast_costs *costs, int32_t rows) {
    return 1 + costs->row * (rows - 1);
}

static double clamp(double value, double least, double most) {
    return MIN(MAX(value, least), most);
}

void forecast_time_step(forecast_costs *costs, int32_t sequences, int32_t rows, double seconds) {
    if (seconds <= 0)
        sequences = 0;
    if (sequences > 0 && sequences == costs->last_sequences && rows != costs->last_rows) {
        double expected =
            log(forecast_step_cost(costs, rows) / forecast_step_cost(costs, costs->last_rows));
        double surprise = log(seconds / costs->last_seconds) - expected;
        /* The surprise as a share of the change, of which a small one says little. */
        double move = clamp(surprise, -MOST_SURPRISE, MOST_SURPRISE) * expected /
                      (expected * expected + 0.01);
        costs->row = clamp(costs->row * exp(LEARNING_RATE * move), LEAST_ROW, MOST_ROW);
    }
    costs->last_seconds = seconds;
    costs->last_rows = rows;
    costs->last_sequences = sequences;
    /* A draft model that a slow spell has priced out is not timed again unless its price sinks. */
    if (costs->draft_step > costs->draft_estimate)
        costs->draft_step *= 0.9995;
}

void forecast_time_draft_step(forecast_costs *costs, int32_t rows, double seconds) {
    if (costs->last_sequences == 0 || seconds <= 0)
        return;
    double unit_seconds = costs->last_seconds / forecast_step_cost(costs, costs->last_rows);
    double expected = unit_seconds * costs->draft_step * forecast_step_cost(costs, rows);
    costs->draft_step *= exp(LEARNING_RATE * clamp(log(seconds / expected), -1, 1));
}

void forecast_time_host(forecast_costs *costs, double seconds) {
    if (costs->last_sequences > 0)
        costs->drain += LEARNING_RATE * (MIN(seconds / costs->last_seconds, 1) - costs->drain);
}
