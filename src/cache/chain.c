/* The pages that `computed` covers whole are published; any others belong to this chain alone. */
#include "cache/chain.h"

#include "base/memory.h"

#include <assert.h>
#include <string.h>

bool chain_append(page_chain *chain, const int32_t *tokens, int32_t count) {
    size_t total = (size_t)chain->count + (size_t)count;
    if (!MEM_GROW(chain->tokens, chain->token_capacity, total) ||
        !MEM_GROW(chain->pages, chain->page_capacity, DIV_UP(total, (size_t)chain->page_size)))
        return false;
    for (int32_t i = 0; i < count; i++)
        chain->tokens[chain->count++] = tokens[i];
    return true;
}

void chain_truncate(page_chain *chain, int32_t count) {
    chain_rewind(chain, count);
    chain->count = count;
}

void chain_free(page_chain *chain) {
    chain_rewind(chain, 0);
    free(chain->tokens);
    free(chain->pages);
    *chain = (page_chain){chain->pool, chain->page_size, chain->scope, chain->slots};
}

int32_t chain_missing_pages(const page_chain *chain) {
    return DIV_UP(chain->count, chain->page_size) - chain->page_count;
}

void chain_take_pages(page_chain *chain) {
    if (chain->slots && chain->page_count == 0)
        chain->state = pool_take(chain->slots);
    while (chain_missing_pages(chain) > 0)
        chain->pages[chain->page_count++] = pool_take(chain->pool);
}

static int32_t published_count(const page_chain *chain) {
    return chain->computed / chain->page_size;
}

static page_key key_of(const page_chain *chain, int32_t index) {
    return (page_key){chain->scope, index ? chain->pages[index - 1] : POOL_NO_PAGE,
                      chain->tokens + (ptrdiff_t)index * chain->page_size};
}

/* Puts the pool's copy of a page in place of the chain's own, if the pool has one. */
static bool share_page(page_chain *chain, int32_t index) {
    int32_t page = pool_share(chain->pool, key_of(chain, index));
    if (page == POOL_NO_PAGE)
        return false;
    if (index < chain->page_count)
        pool_release(chain->pool, chain->pages[index]);
    else
        chain->page_count++;
    chain->pages[index] = page;
    return true;
}

void chain_reuse(page_chain *chain, int32_t limit) {
    int32_t end = chain->slots ? 0 : limit / chain->page_size;
    for (int32_t index = published_count(chain); index < end && share_page(chain, index); index++)
        chain->computed = (index + 1) * chain->page_size;
}

bool chain_follows(const page_chain *chain, const page_chain *leader, int32_t limit) {
    int32_t index = published_count(chain);
    if (chain->slots || published_count(leader) != index ||
        index >= MIN(limit, leader->count) / chain->page_size)
        return false;
    page_key own = key_of(chain, index), other = key_of(leader, index);
    return own.scope == other.scope && own.parent == other.parent &&
           memcmp(own.tokens, other.tokens, (size_t)chain->page_size * sizeof *own.tokens) == 0;
}

void chain_advance(page_chain *chain, int32_t count) {
    int32_t index = published_count(chain);
    chain->computed += count;
    assert(chain->computed <= chain->count);
    for (; index < published_count(chain); index++)
        if (!share_page(chain, index))
            pool_publish(chain->pool, chain->pages[index], key_of(chain, index));
}

void chain_rewind(page_chain *chain, int32_t position) {
    if (chain->slots && position < chain->computed) /* a state cannot be cut back */
        position = 0;
    if (chain->slots && chain->page_count > 0 && MIN(chain->computed, position) == 0)
        pool_release(chain->slots, chain->state);
    if (position / chain->page_size < published_count(chain))
        position -= position % chain->page_size;
    chain->computed = MIN(chain->computed, position);
    while (chain->page_count > DIV_UP(chain->computed, chain->page_size))
        pool_release(chain->pool, chain->pages[--chain->page_count]);
}
