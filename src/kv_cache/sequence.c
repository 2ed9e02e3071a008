/* The pages that `computed` covers whole are published; any others belong to this chain alone. */
#include "kv_cache/sequence.h"

#include "base/memory.h"

#include <assert.h>
#include <string.h>

/* Whether a prefix's pages are all that it takes to go on from it. */
static bool resumes_anywhere(const page_chain *chain) {
    return !chain->window.pool && !chain->states.pool;
}

static int32_t whole_pages(const page_chain *chain, int32_t tokens) {
    return tokens / chain->pools->page_size;
}

static int32_t pages_for(const page_chain *chain, int32_t tokens) {
    return DIV_UP(tokens, chain->pools->page_size);
}

static int32_t published_count(const page_chain *chain) {
    return whole_pages(chain, chain->computed);
}

/* ---- Tokens ---------------------------------------------------------------------------------- */

page_chain chain_start(const cache_pools *pools, uint64_t scope) {
    return (page_chain){pools, scope, .window = {pools->windows, pools->window_reach},
                        .states = states_start(pools->states)};
}

static bool grow_pages(page_chain *chain, size_t count) {
    return MEM_GROW(chain->pages, chain->page_capacity, count) &&
           (!chain->window.pool || window_grow(&chain->window, count)) &&
           (resumes_anywhere(chain) || (MEM_GROW(chain->names, chain->name_capacity, count) &&
                                        MEM_GROW(chain->marks, chain->mark_capacity, count)));
}

bool chain_append(page_chain *chain, const int32_t *tokens, int32_t count) {
    size_t total = (size_t)chain->count + (size_t)count;
    size_t pages = DIV_UP(total, (size_t)chain->pools->page_size);
    if (!MEM_GROW(chain->tokens, chain->token_capacity, total) || !grow_pages(chain, pages))
        return false;
    if (chain->marks)
        for (size_t i = (size_t)whole_pages(chain, chain->count); i < pages; i++)
            chain->marks[i] = false;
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
    free(chain->window.pages);
    free(chain->names);
    free(chain->marks);
    *chain = chain_start(chain->pools, chain->scope);
}

/* ---- Places to resume at, each given as the number of pages before it ------------------------ */

static bool is_marked(const page_chain *chain, int32_t place) {
    return chain->marks[place - 1] || place == chain->junction;
}

static void keep_place(const page_chain *chain, int32_t place) {
    if (chain->window.pool)
        window_keep(&chain->window, chain->names, place);
    if (chain->states.pool && place > 0)
        pool_keep(chain->states.pool, page_named(chain->names[place - 1]));
}

void chain_mark(page_chain *chain, int32_t position) {
    int32_t place = whole_pages(chain, position);
    if (resumes_anywhere(chain) || place == 0)
        return;
    chain->marks[place - 1] = true;
    if (place <= published_count(chain))
        keep_place(chain, place);
}

bool chain_catch_up(page_chain *chain, const page_chain *text) {
    int32_t start = whole_pages(chain, chain->count);
    if (!chain_append(chain, text->tokens + chain->count, text->count - chain->count))
        return false;
    for (int32_t place = start + 1; text->marks && place <= whole_pages(text, text->count); place++)
        if (is_marked(text, place))
            chain_mark(chain, place * text->pools->page_size);
    return true;
}

/* The last place up to `place` for which all is cached, or `least` if there is none after that. */
static int32_t last_cached_place(const page_chain *chain, int32_t place, int32_t least) {
    while (place > least) {
        int32_t gap = -1;
        if (chain->states.pool &&
            pool_find(chain->states.pool, page_named(chain->names[place - 1])) == POOL_NO_PAGE)
            gap = place - 1;
        else if (chain->window.pool)
            gap = window_last_gap(&chain->window, chain->names, place);
        if (gap < 0)
            return place;
        place = gap;
    }
    return least;
}

static void resume_at(page_chain *chain, int32_t place) {
    chain->computed = place * chain->pools->page_size;
    if (chain->window.pool)
        window_move(&chain->window, chain->names, place);
    if (chain->states.pool)
        states_move(&chain->states, chain->names, place);
}

/* ---- Sharing --------------------------------------------------------------------------------- */

static const int32_t *tokens_of(const page_chain *chain, int32_t index) {
    return chain->tokens + (ptrdiff_t)index * chain->pools->page_size;
}

static int32_t parent_of(const page_chain *chain, int32_t index) {
    return index ? chain->pages[index - 1] : POOL_NO_PAGE;
}

static page_key key_of(const page_chain *chain, int32_t index) {
    return (page_key){chain->scope, parent_of(chain, index), tokens_of(chain, index)};
}

/* Puts the pool's copy of a page in place of the chain's own, if the pool has one. */
static bool share_page(page_chain *chain, int32_t index) {
    int32_t page = pool_share(chain->pools->pages, key_of(chain, index));
    if (page == POOL_NO_PAGE)
        return false;
    if (index < chain->page_count)
        pool_release(chain->pools->pages, chain->pages[index]);
    else
        chain->page_count++;
    chain->pages[index] = page;
    return true;
}

/* Notes the names of the cached pages that follow the chain's own, and returns where they end. */
static int32_t look_ahead(page_chain *chain, int32_t end) {
    int32_t index = published_count(chain);
    for (int32_t page = parent_of(chain, index); index < end; index++) {
        page_key key = {chain->scope, page, tokens_of(chain, index)};
        if ((page = pool_find(chain->pools->pages, key)) == POOL_NO_PAGE)
            break;
        chain->names[index] = pool_name(chain->pools->pages, page);
    }
    return index;
}

void chain_reuse(page_chain *chain, int32_t limit) {
    int32_t start = published_count(chain), end = whole_pages(chain, limit), place = start;
    if (!resumes_anywhere(chain)) {
        int32_t found = look_ahead(chain, end);
        end = last_cached_place(chain, found, start);
        chain->junction = found > end ? found : 0;
    }
    while (place < end && share_page(chain, place))
        place++;
    if (place == start)
        return;
    resume_at(chain, place);
    if (chain->marks && is_marked(chain, place))
        keep_place(chain, place);
}

static bool pages_agree(const page_chain *chain, const page_chain *other, int32_t index) {
    return memcmp(tokens_of(chain, index), tokens_of(other, index),
                  (size_t)chain->pools->page_size * sizeof *chain->tokens) == 0;
}

bool chain_follow(const page_chain *chain, page_chain *leader, int32_t limit) {
    int32_t index = published_count(chain), next = published_count(leader);
    int32_t end = whole_pages(chain, MIN(limit, leader->count));
    if (next < index || next >= end || chain->scope != leader->scope ||
        parent_of(chain, index) != parent_of(leader, index) || !pages_agree(chain, leader, next))
        return false;
    if (resumes_anywhere(chain))
        return next == index;
    while (index < end && pages_agree(chain, leader, index))
        index++;
    if (index > next)
        leader->marks[index - 1] = true;
    return index > next;
}

/* ---- Before a step --------------------------------------------------------------------------- */

static int32_t window_end_needed(const page_chain *chain) {
    return MIN(pages_for(chain, chain->count),
               window_due_end(&chain->window, published_count(chain)));
}

cache_amount chain_missing(const page_chain *chain) {
    return (cache_amount){pages_for(chain, chain->count) - chain->page_count,
                          chain->window.pool ? MAX(0, window_end_needed(chain) - chain->window.end)
                                             : 0,
                          chain->states.pool && chain->states.own == POOL_NO_PAGE};
}

static void take_pages(page_chain *chain) {
    while ((int64_t)chain->page_count * chain->pools->page_size < chain->count)
        chain->pages[chain->page_count++] = pool_take(chain->pools->pages);
}

void chain_take_missing(page_chain *chain) {
    take_pages(chain);
    if (chain->window.pool)
        window_extend(&chain->window, window_end_needed(chain));
    if (chain->states.pool && chain->states.own == POOL_NO_PAGE)
        chain->states.own = pool_take(chain->states.pool);
}

int32_t chain_chunk_pages(const page_chain *chain, int32_t rows) {
    int32_t beyond = pages_for(chain, chain->count) - window_end_needed(chain);
    int32_t spare = pool_size(chain->window.pool) - window_span(chain->window.reach);
    return MIN(MIN(beyond, spare), pages_for(chain, rows));
}

int32_t chain_most_rows(const page_chain *chain) {
    if (!chain->window.pool)
        return INT32_MAX;
    int64_t pages = (int64_t)chain->window.end + pool_available(chain->window.pool);
    return (int32_t)MIN(pages * chain->pools->page_size - chain->computed, INT32_MAX);
}

void chain_cover_rows(page_chain *chain, int32_t rows) {
    if (chain->window.pool)
        window_extend(&chain->window, pages_for(chain, chain->computed + rows));
}

void chain_plan_saves(page_chain *chain, int32_t rows) {
    if (!chain->states.pool)
        return;
    int32_t end = chain->computed + rows, page_size = chain->pools->page_size;
    for (int32_t place = published_count(chain) + 1; place <= whole_pages(chain, end); place++)
        if (is_marked(chain, place) || place == whole_pages(chain, chain->count) ||
            states_at_interval(place, page_size))
            states_plan_save(&chain->states, place * page_size, is_marked(chain, place));
    states_plan_end(&chain->states, end);
}

bool chain_add_draft(page_chain *chain, int32_t token) {
    int32_t rows = chain->count + 1 - chain->computed;
    cache_amount needed = {pages_for(chain, chain->count + 1) - chain->page_count};
    if (!pools_have(chain->pools, needed) || rows > chain_most_rows(chain) ||
        !chain_append(chain, &token, 1))
        return false;
    if (chain->states.pool && !states_plan_save(&chain->states, chain->count, false)) {
        chain->count--;
        return false;
    }
    take_pages(chain);
    chain_cover_rows(chain, rows);
    return true;
}

step_sequence chain_describe(const page_chain *chain, int32_t first_row, int32_t rows,
                             int32_t *saves) {
    step_sequence sequence = {first_row, rows, chain->computed, chain->pages, chain->window.pages};
    if (chain->states.pool)
        sequence.state = states_describe(&chain->states, chain->computed, rows, saves + first_row);
    return sequence;
}

/* ---- After it -------------------------------------------------------------------------------- */

static void publish_page(page_chain *chain, int32_t index) {
    if (!share_page(chain, index))
        pool_publish(chain->pools->pages, chain->pages[index], key_of(chain, index));
    if (resumes_anywhere(chain))
        return;
    chain->names[index] = pool_name(chain->pools->pages, chain->pages[index]);
    if (chain->window.pool)
        window_publish(&chain->window, index, chain->names[index]);
}

void chain_advance(page_chain *chain, int32_t count) {
    int32_t start = published_count(chain);
    chain->computed += count;
    assert(chain->computed <= chain->count);
    int32_t end = published_count(chain);
    for (int32_t index = start; index < end; index++)
        publish_page(chain, index);
    if (chain->states.pool)
        states_advance(&chain->states, chain->names, chain->pools->page_size, chain->computed);
    for (int32_t place = start + 1; chain->marks && place <= end; place++) {
        if (is_marked(chain, place))
            keep_place(chain, place);
        if (chain->states.pool)
            states_thin_out(&chain->states, chain->names, chain->pools->page_size, place);
    }
    if (chain->window.pool)
        window_slide(&chain->window, end);
}

/* Whether it can go on from an earlier position with the window and the state that it holds. */
static bool can_go_on_from(const page_chain *chain, int32_t position) {
    return position > 0 && (!chain->states.pool || position == chain->computed) &&
           (!chain->window.pool || window_serves(&chain->window, whole_pages(chain, position)));
}

void chain_rewind(page_chain *chain, int32_t position) {
    if (whole_pages(chain, position) < published_count(chain))
        position -= position % chain->pools->page_size;
    position = MIN(position, chain->computed);
    if (position == 0) /* it has ended, or will be back */
        keep_place(chain, published_count(chain));
    states_drop_saves(&chain->states);
    if (can_go_on_from(chain, position))
        chain->computed = position;
    else
        resume_at(chain, last_cached_place(chain, whole_pages(chain, position), 0));
    window_trim(&chain->window, pages_for(chain, chain->computed));
    while (chain->page_count > pages_for(chain, chain->computed))
        pool_release(chain->pools->pages, chain->pages[--chain->page_count]);
}
