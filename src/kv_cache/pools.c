#include "kv_cache/pools.h"

#include "base/memory.h"
#include "kv_cache/states.h"
#include "kv_cache/swa.h"

#include <assert.h>

enum { TRAIL_TOKENS = 2048 };

static int32_t window_reach(const step_limits *limits) {
    return DIV_UP(limits->window - 1, limits->page_size);
}

int32_t pools_window_span(const step_limits *limits) {
    return window_span(window_reach(limits));
}

int32_t pools_window_trail(const step_limits *limits) {
    return DIV_UP(TRAIL_TOKENS, limits->page_size);
}

bool pools_init(cache_pools *pools, const step_limits *limits) {
    assert(limits->pages >= DIV_UP(limits->context, limits->page_size));
    *pools =
        (cache_pools){pool_new(limits->pages, limits->page_size), .page_size = limits->page_size};
    if (limits->window_pages) {
        assert(limits->window > 0 && limits->window_pages >= pools_window_span(limits));
        pools->window_reach = window_reach(limits);
        if (!(pools->windows = pool_new(limits->window_pages, 0)))
            return false;
        pool_limit(pools->windows, limits->window_pages, pools_window_trail(limits));
    }
    if (limits->state_slots) {
        if (!(pools->states = pool_new(limits->state_slots, 0)))
            return false;
        /* Snapshots do not spread into the memory that is set aside for running sequences. */
        int32_t snapshots = MAX(limits->state_slots - limits->sequences, STATES_FEW_SNAPSHOTS + 1);
        pool_limit(pools->states, snapshots, snapshots);
    }
    return pools->pages != NULL;
}

void pools_free(cache_pools *pools) {
    pool_free(pools->pages);
    pool_free(pools->windows);
    pool_free(pools->states);
}

static bool has(const page_pool *pool, int32_t count) {
    return count == 0 || pool_available(pool) >= count;
}

bool pools_have(const cache_pools *pools, cache_amount amount) {
    return has(pools->pages, amount.pages) && has(pools->windows, amount.window_pages) &&
           has(pools->states, amount.states);
}
