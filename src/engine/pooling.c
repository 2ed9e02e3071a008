#include "engine/pooling.h"

#include <math.h>

void pooling_add(pooling_state *state, const float *row) {
    pooling_mode mode = state->rule.mode;
    state->rows++;
    float weight = mode == POOLING_WEIGHTED_MEAN ? (float)state->rows : 1;
    for (int32_t i = 0; i < state->size; i++)
        if (mode != POOLING_MAX)
            state->values[i] += weight * row[i];
        else if (state->rows == 1 || row[i] > state->values[i] || isnan(row[i]))
            state->values[i] = row[i];
}

static double total_weight(const pooling_state *state) {
    double rows = state->rows;
    switch (state->rule.mode) {
    case POOLING_MEAN:
        return rows;
    case POOLING_WEIGHTED_MEAN:
        return rows * (rows + 1) / 2;
    case POOLING_ROOT_MEAN:
        return sqrt(rows);
    default:
        return 1;
    }
}

bool pooling_finish(pooling_state *state) {
    double squares = 0;
    for (int32_t i = 0; i < state->size; i++)
        squares += (double)state->values[i] * state->values[i];
    double divisor = state->rule.normalize ? fmax(sqrt(squares), 1e-12) : total_weight(state);
    for (int32_t i = 0; i < state->size; i++)
        state->values[i] = (float)(state->values[i] / divisor);
    return isfinite(squares);
}
