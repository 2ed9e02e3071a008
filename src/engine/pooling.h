/* A prompt's hidden states to one embedding, in the ways that sentence-transformers has. */
#pragma once

#include "models/readout.h"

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
    bool normalize;      /* last of all */
    bool skips_prompt;   /* the rows before ingle_prompt.second_text are left out */
    const readout *head; /* or NULL */
} pooling_rule;

typedef struct pooling_state {
    pooling_rule rule;
    int32_t size;
    float *values; /* free */
    int32_t rows;
    int32_t first; /* the position of the first row that is pooled */
} pooling_state;

/* Its values are NULL if memory runs out. `size` is that of a hidden state. */
pooling_state pooling_start(pooling_rule rule, int32_t size);
/* Whether the row at a position is pooled, of those from which the engine gives any. */
bool pooling_wants(const pooling_state *state, int32_t position);

/* Takes the rows in order: all of them, or for POOLING_LAST and POOLING_FIRST that one alone. */
void pooling_add(pooling_state *state, const float *row);
/* Leaves the embedding in `values`. Returns false if it is not finite. */
bool pooling_finish(pooling_state *state);
