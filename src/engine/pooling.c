#include "engine/pooling.h"

#include "base/memory.h"
#include "base/vectors.h"

pooling_state pooling_start(pooling_rule rule, int32_t size) {
    size_t room = rule.head && rule.head->count ? 2 * (size_t)rule.head->widest : (size_t)size;
    return (pooling_state){rule, size, mem_array(room, sizeof(float))};
}

bool pooling_wants(const pooling_state *state, int32_t position) {
    return state->rule.mode == POOLING_FIRST ? position == state->first : position >= state->first;
}

void pooling_add(pooling_state *state, const float *row) {
    pooling_mode mode = state->rule.mode;
    state->rows++;
    float share = mode == POOLING_WEIGHTED_MEAN ? (float)(state->first + state->rows) : 1;
    float *restrict values = state->values;
    int32_t size = state->size;
    for (int32_t i = 0; mode != POOLING_MAX && i < size; i++)
        values[i] += share * row[i];
    for (int32_t i = 0; mode == POOLING_MAX && i < size; i++)
        if (state->rows == 1 || row[i] > values[i] || isnan(row[i]))
            values[i] = row[i];
}

static double total_weight(const pooling_state *state) {
    double rows = state->rows;
    switch (state->rule.mode) {
    case POOLING_MEAN:
        return rows;
    case POOLING_WEIGHTED_MEAN:
        return rows * (rows + 1) / 2 + rows * state->first;
    case POOLING_ROOT_MEAN:
        return sqrt(rows);
    default:
        return 1;
    }
}

static void divide(pooling_state *state, double divisor) {
    for (int32_t i = 0; i < state->size; i++)
        state->values[i] = (float)(state->values[i] / divisor);
}

bool pooling_finish(pooling_state *state) {
    const readout *head = state->rule.head;
    bool has_head = head && head->count;
    if (has_head || !state->rule.normalize)
        divide(state, total_weight(state));
    if (has_head) {
        readout_apply(head, state->values);
        state->size = head->size;
    }
    double length = vector_length(state->values, state->size);
    if (state->rule.normalize)
        divide(state, fmax(length, 1e-12));
    return isfinite(length);
}
