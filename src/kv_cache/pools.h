/* All that a model's sequences share: pages, SWA pages and slots for recurrent states. */
#pragma once

#include "kv_cache/pool.h"
#include "program/step.h"

typedef struct kv_pools {
    page_pool *pages;
    page_pool *swa_pages; /* or NULL */
    page_pool *states;    /* or NULL */
    int32_t page_size;
    int32_t swa_reach; /* how many pages before its own a row may see */
} kv_pools;

/* So many of each. */
typedef struct kv_amount {
    int32_t pages, swa_pages, states;
} kv_amount;

/* The limits must leave room for one sequence: pages for its context, and any SWA pages for
 * pools_swa_span. Fails only if memory runs out. Free it either way. */
bool pools_init(kv_pools *pools, const step_limits *limits);
void pools_free(kv_pools *pools);

bool pools_have(const kv_pools *pools, kv_amount amount);

/* The most SWA pages that a sequence holds between steps. */
int32_t pools_swa_span(const step_limits *limits);
/* How many SWA pages that were left behind stay cached, in case a prompt branches off there. */
int32_t pools_swa_trail(const step_limits *limits);
