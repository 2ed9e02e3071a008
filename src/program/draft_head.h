/* A draft head is a drafter that reads the model's hidden states: an MTP layer, Gemma's assistant,
 * EAGLE-3 or DFlash. It is the last two parts of the model's program, so its KV caches lie in the
 * model's pages, and are shared, evicted and stored with them.
 *
 * Most draft one token a step. The row at position p takes the token at p + 1 and recalls the
 * model's state at p, or else the head's own from the step before, and gives the token at p + 2. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Zeroed, there is none. */
typedef struct draft_head_traits {
    const char *name; /* static */
    bool fills;       /* it has a PART_FILL, which must follow every row that the model computes */
    /* It attends to the model's own caches. All its drafts' rows are at the model's last position,
     * and turn as the next one would. */
    bool stays;
    /* 0, or it drafts in one step, from so many rows that are one span: the last token, at its own
     * position, and then `mask_token`s, each of which gives the token in its place. */
    int32_t block;
    int32_t mask_token;
    double cost_estimate; /* of its step, as a share of the model's, going by the weights */
} draft_head_traits;
