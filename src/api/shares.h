/* Divides the KV cache's bytes between pages, SWA pages and snapshots of recurrent state. */
#pragma once

#include "program/step.h"

/* The bytes that one of each takes. Without SWA pages, a page has every layer. */
typedef struct kv_prices {
    uint64_t page, swa_page, snapshot;
} kv_prices;

/* The fewest SWA pages that serve a sequence of any length, or 0 if these limits' context is so
 * short that they would save little. */
int32_t shares_least_swa_pages(const step_limits *limits);

/* The bytes that hold one sequence of so many tokens. */
uint64_t shares_least_bytes(kv_prices prices, const step_limits *limits, int32_t tokens);
/* The bytes that so many conversations could use. */
double shares_useful_bytes(kv_prices prices, const step_limits *limits, int32_t conversations);

/* Sets the sizes of the pools, and returns the bytes that they take. `bytes` must hold one sequence
 * of `least_tokens`, and so will the pools. Snapshots are added to limits->state_slots. */
uint64_t shares_divide(kv_prices prices, uint64_t bytes, int32_t conversations,
                       int32_t least_tokens, step_limits *limits);
