/* All that a model's sequences share: pages, window pages and slots for recurrent states. */
#pragma once

#include "kv_cache/pool.h"
#include "program/step.h"

typedef struct cache_pools {
    page_pool *pages;
    page_pool *windows; /* or NULL */
    page_pool *states;  /* or NULL */
    int32_t page_size;
    int32_t window_reach; /* how many pages before its own a row may see */
} cache_pools;

/* So many of each. */
typedef struct cache_amount {
    int32_t pages, window_pages, states;
} cache_amount;

/* The limits must leave room for one sequence: pages for its context, and any window pages for
 * pools_window_span. Fails only if memory runs out. Free it either way. */
bool pools_init(cache_pools *pools, const step_limits *limits);
void pools_free(cache_pools *pools);

bool pools_have(const cache_pools *pools, cache_amount amount);

/* The most window pages that a sequence holds between steps. */
int32_t pools_window_span(const step_limits *limits);
/* How many window pages that were left behind stay cached, in case a prompt branches off there. */
int32_t pools_window_trail(const step_limits *limits);
