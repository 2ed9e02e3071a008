/* Divides the cache's bytes between pages, window pages and snapshots of recurrent state. */
#pragma once

#include "program/step.h"

/* The bytes that one of each takes. Without window pages, a page has every layer. */
typedef struct cache_prices {
    uint64_t page, window_page, snapshot;
} cache_prices;

/* The fewest window pages that serve a sequence of any length, or 0 if these limits' context is so
 * short that they would save little. */
int32_t shares_least_window_pages(const step_limits *limits);

/* The bytes that hold one sequence of so many tokens. */
uint64_t shares_least_bytes(cache_prices prices, const step_limits *limits, int32_t tokens);
/* The bytes that so many conversations could use. */
double shares_useful_bytes(cache_prices prices, const step_limits *limits, int32_t conversations);

/* Sets the sizes of the pools, and returns the bytes that they take. `bytes` must hold one sequence
 * of `least_tokens`, and so will the pools. Snapshots are added to limits->state_slots. */
uint64_t shares_divide(cache_prices prices, uint64_t bytes, int32_t conversations,
                       int32_t least_tokens, step_limits *limits);
