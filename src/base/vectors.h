/* Embeddings. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

static inline double vector_length(const float *values, int32_t count) {
    double squares = 0;
    for (int32_t i = 0; i < count; i++)
        squares += (double)values[i] * values[i];
    return sqrt(squares);
}

/* Writes the first `kept` values. A vector of length 1 still has that length when it has been cut
 * short, and with `normalizes` any has. */
static inline void vector_shorten(const float *values, int32_t count, float *shorter, int32_t kept,
                                  bool normalizes) {
    normalizes |= kept < count && fabs(vector_length(values, count) - 1) < 1e-5;
    double length = normalizes ? vector_length(values, kept) : 1;
    for (int32_t i = 0; i < kept; i++)
        shorter[i] = length > 0 ? (float)(values[i] / length) : values[i];
}
