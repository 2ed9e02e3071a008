/* A prompt's hidden states to one embedding, in the ways that sentence-transformers has. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum pooling_mode {
    POOLING_LAST,
    POOLING_FIRST,
    POOLING_MAX,
    POOLING_MEAN,
    POOLING_WEIGHTED_MEAN, /* row n, counting from 1, has weight n */
    POOLING_ROOT_MEAN,     /* the sum, over the square root of the count */
} pooling_mode;

typedef struct pooling_rule {
    pooling_mode mode;
    bool normalize;
} pooling_rule;

typedef struct pooling_state {
    pooling_rule rule;
    int32_t size;
    float *values; /* [size], zeroed at first */
    int32_t rows;
} pooling_state;

/* Takes the rows in order: all of them, or for POOLING_LAST and POOLING_FIRST that one alone. */
void pooling_add(pooling_state *state, const float *row);
/* Leaves the embedding in `values`. Returns false if it is not finite. */
bool pooling_finish(pooling_state *state);
