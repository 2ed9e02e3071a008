#include "api/shares.h"

#include "base/memory.h"
#include "kv_cache/pools.h"

enum {
    MAX_PAGES = 1 << 24,
    LEAST_CHUNK_TOKENS = 256, /* for which there are always SWA pages */
    USUAL_TOKENS = 8192,      /* in a conversation, for dividing a KV cache that is too small */
    PLACES_EACH = 3,          /* for a conversation to resume at: its prompt's two, and its end */
    FURTHER_SNAPSHOTS = 24,   /* for drafts and intervals */
};

/* So many of each. */
typedef struct shares {
    double pages, swa_pages, snapshots;
} shares;

static int32_t pages_for(const step_limits *limits, int32_t tokens) {
    return (int32_t)DIV_UP((int64_t)tokens, limits->page_size);
}

static double bytes_of(kv_prices prices, shares counts) {
    return counts.pages * (double)prices.page + counts.swa_pages * (double)prices.swa_page +
           counts.snapshots * (double)prices.snapshot;
}

int32_t shares_least_swa_pages(const step_limits *limits) {
    if (limits->sliding_window == 0 || limits->sliding_window >= limits->context / 2)
        return 0;
    int32_t pages =
        pools_swa_span(limits) + pages_for(limits, MIN(limits->tokens, LEAST_CHUNK_TOKENS));
    return pages < pages_for(limits, limits->context) ? pages : 0;
}

uint64_t shares_least_bytes(kv_prices prices, const step_limits *limits, int32_t tokens) {
    int32_t pages = pages_for(limits, tokens);
    return (uint64_t)pages * prices.page +
           (uint64_t)MIN(pages, shares_least_swa_pages(limits)) * prices.swa_page;
}

static shares useful(const step_limits *limits, int32_t conversations) {
    double pages = (double)conversations * pages_for(limits, limits->context);
    double swa_pages = (double)conversations * PLACES_EACH * pools_swa_span(limits) +
                       pages_for(limits, limits->tokens) + pools_swa_trail(limits);
    return (shares){pages, MIN(swa_pages, pages),
                    (double)conversations * PLACES_EACH + FURTHER_SNAPSHOTS};
}

double shares_useful_bytes(kv_prices prices, const step_limits *limits, int32_t conversations) {
    return bytes_of(prices, useful(limits, conversations));
}

/* One conversation, whose snapshots are to take no more than half as much as its pages. */
static shares usual(kv_prices prices, const step_limits *limits) {
    int32_t pages = pages_for(limits, MIN(limits->context, USUAL_TOKENS));
    shares one = {pages, MIN(pages, 2.0 * pools_swa_span(limits))};
    if (prices.snapshot)
        one.snapshots = MIN(2, bytes_of(prices, one) / 2 / (double)prices.snapshot);
    return one;
}

/* How many to buy of one kind: a fair number, or more if the others could not use the bytes. Bytes
 * beyond all that is useful go to every kind alike. */
static int32_t buy(uint64_t price, double fair, double wanted, double bytes, double useful_bytes,
                   uint64_t spare_bytes) {
    if (price == 0)
        return 0;
    double count = bytes >= useful_bytes
                       ? wanted * (bytes / useful_bytes)
                       : MAX(MIN(fair, wanted), wanted - (useful_bytes - bytes) / (double)price);
    uint64_t most = MIN(spare_bytes / price, MAX_PAGES);
    return (int32_t)MIN(count, (double)most);
}

uint64_t shares_divide(kv_prices prices, uint64_t bytes, int32_t conversations,
                       int32_t least_tokens, step_limits *limits) {
    shares wanted = useful(limits, conversations), one = usual(prices, limits);
    double usual_count = (double)bytes / bytes_of(prices, one);
    double useful_bytes = bytes_of(prices, wanted);
    int32_t least_pages = pages_for(limits, least_tokens);
    int32_t least_swa = prices.swa_page ? shares_least_swa_pages(limits) : 0;
    uint64_t spare = bytes - (uint64_t)MAX(least_pages, least_swa) * prices.page;

    int32_t swa_pages = buy(prices.swa_page, usual_count * one.swa_pages, wanted.swa_pages,
                            (double)bytes, useful_bytes, spare);
    limits->swa_pages = MAX(swa_pages, least_swa);
    uint64_t taken = (uint64_t)limits->swa_pages * prices.swa_page;
    int32_t snapshots = buy(prices.snapshot, usual_count * one.snapshots, wanted.snapshots,
                            (double)bytes, useful_bytes, spare - taken);
    limits->state_slots += snapshots;
    taken += (uint64_t)snapshots * prices.snapshot;
    /* If every layer has a sliding window, pages hold only the tokens by which prefixes are found.
     */
    uint64_t pages = prices.page ? (bytes - taken) / prices.page : 2 * (uint64_t)wanted.pages;
    limits->pages = (int32_t)MIN(pages, MAX_PAGES);
    return taken + (uint64_t)limits->pages * prices.page;
}
