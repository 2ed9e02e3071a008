#include "kv_cache/pools.h"

#include "base/memory.h"
#include "kv_cache/states.h"
#include "kv_cache/swa.h"

#include <assert.h>

enum { TRAIL_TOKENS = 2048 };

static int32_t swa_reach(const step_limits *limits) {
    return DIV_UP(limits->sliding_window - 1, limits->page_size);
}

int32_t pools_swa_span(const step_limits *limits) {
    return swa_span(swa_reach(limits)) + DIV_UP(limits->span_tokens, limits->page_size);
}

int32_t pools_swa_trail(const step_limits *limits) {
    return DIV_UP(TRAIL_TOKENS, limits->page_size);
}

bool pools_init(kv_pools *pools, const step_limits *limits) {
    assert(limits->pages >= DIV_UP(limits->context, limits->page_size));
    *pools = (kv_pools){pool_new(limits->pages, limits->page_size), .page_size = limits->page_size};
    if (limits->swa_pages) {
        assert(limits->sliding_window > 0 && limits->swa_pages >= pools_swa_span(limits));
        pools->swa_reach = swa_reach(limits);
        if (!(pools->swa_pages = pool_new(limits->swa_pages, 0)))
            return false;
        pool_limit(pools->swa_pages, limits->swa_pages, pools_swa_trail(limits));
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

void pools_free(kv_pools *pools) {
    pool_free(pools->pages);
    pool_free(pools->swa_pages);
    pool_free(pools->states);
}

static bool has(const page_pool *pool, int32_t count) {
    return count <= 0 || pool_available(pool) >= count;
}

bool pools_have(const kv_pools *pools, kv_amount amount) {
    return has(pools->pages, amount.pages) && has(pools->swa_pages, amount.swa_pages) &&
           has(pools->states, amount.states);
}
