/* What drafts are likely to gain and to cost, learnt as the engine runs. It knows numbers alone. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* How often a kind of draft has lately been right. Starts zeroed. */
typedef struct forecast_odds {
    float hits, tries;
} forecast_odds;

/* `prior` is the chance for as long as there is little else to go by. */
double forecast_chance(forecast_odds odds, double prior);
void forecast_score(forecast_odds *odds, bool hit);
/* Forgets a little, so that a source that has been given up is tried again in time. */
void forecast_fade(forecast_odds *odds);

/* Costs are counted in steps of one row. They are learnt from the ratios of neighbouring steps,
 * which a deeper context or a busier machine slows alike. */
typedef struct forecast_costs {
    double row;            /* each row after the first */
    double draft_step;     /* a step of the draft model, with one row */
    double draft_estimate; /* the same, going by the sizes of the weights */
    double drain;          /* the host's work between steps, as a share of one */
    double last_seconds;
    int32_t last_rows, last_sequences; /* 0 unless the last step only decoded */
} forecast_costs;

forecast_costs forecast_start(double draft_estimate);
double forecast_step_cost(const forecast_costs *costs, int32_t rows);

/* Learns from a step that only decoded; after any other, pass 0 sequences. */
void forecast_time_step(forecast_costs *costs, int32_t sequences, int32_t rows, double seconds);
void forecast_time_draft_step(forecast_costs *costs, int32_t rows, double seconds);
/* Learns from the host's time for the step that was last timed. */
void forecast_time_host(forecast_costs *costs, double seconds);
