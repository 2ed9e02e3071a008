/* An orthogonal transform that spreads each value evenly over all the others: fixed random signs,
 * then Hadamard's transform over the size's factors of two, and Hartley's over the odd rest. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct hadamard {
    size_t size, odd;
    float *waves; /* [odd] */
} hadamard;

/* Fails only for lack of memory. Free `waves`. */
bool hadamard_open(hadamard *self, size_t size);

/* Turns `lanes` vectors that lie side by side, as values[size][lanes]. `room` is as large. */
void hadamard_turn(const hadamard *self, float *values, size_t lanes, float *room);
