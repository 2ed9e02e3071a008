/* The pages that `computed` covers whole are published; any others belong to this sequence alone.
 */
#include "kv_cache/sequence.h"

#include "base/memory.h"

#include <assert.h>
#include <string.h>

/* Whether a prefix's pages are all that it takes to go on from it. */
static bool resumes_anywhere(const kv_sequence *sequence) {
    return !sequence->swa.pool && !sequence->states.pool;
}

static int32_t whole_pages(const kv_sequence *sequence, int32_t tokens) {
    return tokens / sequence->pools->page_size;
}

static int32_t pages_for(const kv_sequence *sequence, int32_t tokens) {
    return DIV_UP(tokens, sequence->pools->page_size);
}

static int32_t published_count(const kv_sequence *sequence) {
    return whole_pages(sequence, sequence->computed);
}

/* ---- Tokens ---------------------------------------------------------------------------------- */

kv_sequence kv_sequence_start(const kv_pools *pools, kv_scope scope) {
    return (kv_sequence){pools, scope, .swa = {pools->swa_pages, pools->swa_reach},
                         .states = states_start(pools->states)};
}

static bool grow_pages(kv_sequence *sequence, size_t count) {
    return MEM_GROW(sequence->page_table, sequence->page_capacity, count) &&
           (!sequence->swa.pool || swa_grow(&sequence->swa, count)) &&
           (resumes_anywhere(sequence) ||
            (MEM_GROW(sequence->names, sequence->name_capacity, count) &&
             MEM_GROW(sequence->marks, sequence->mark_capacity, count)));
}

bool kv_sequence_append(kv_sequence *sequence, const int32_t *tokens, int32_t count) {
    size_t total = (size_t)sequence->count + (size_t)count;
    size_t pages = DIV_UP(total, (size_t)sequence->pools->page_size);
    if (!MEM_GROW(sequence->tokens, sequence->token_capacity, total) ||
        !grow_pages(sequence, pages))
        return false;
    if (sequence->marks)
        for (size_t i = (size_t)whole_pages(sequence, sequence->count); i < pages; i++)
            sequence->marks[i] = false;
    for (int32_t i = 0; i < count; i++)
        sequence->tokens[sequence->count++] = tokens[i];
    return true;
}

void kv_sequence_truncate(kv_sequence *sequence, int32_t count) {
    kv_sequence_rewind(sequence, count);
    sequence->count = count;
}

void kv_sequence_free(kv_sequence *sequence) {
    kv_sequence_rewind(sequence, 0);
    free(sequence->tokens);
    free(sequence->page_table);
    free(sequence->swa.pages);
    free(sequence->names);
    free(sequence->marks);
    *sequence = kv_sequence_start(sequence->pools, sequence->scope);
}

/* ---- Places to resume at, each given as the number of pages before it ------------------------ */

static bool is_marked(const kv_sequence *sequence, int32_t place) {
    return sequence->marks[place - 1] || place == sequence->junction;
}

static void keep_place(const kv_sequence *sequence, int32_t place) {
    if (sequence->swa.pool)
        swa_keep(&sequence->swa, sequence->names, place);
    if (sequence->states.pool && place > 0)
        pool_keep(sequence->states.pool, page_named(sequence->names[place - 1]));
}

void kv_sequence_mark(kv_sequence *sequence, int32_t position) {
    int32_t place = whole_pages(sequence, position);
    if (resumes_anywhere(sequence) || place == 0)
        return;
    sequence->marks[place - 1] = true;
    if (place <= published_count(sequence))
        keep_place(sequence, place);
}

bool kv_sequence_catch_up(kv_sequence *sequence, const kv_sequence *text) {
    int32_t start = whole_pages(sequence, sequence->count);
    if (!kv_sequence_append(sequence, text->tokens + sequence->count,
                            text->count - sequence->count))
        return false;
    for (int32_t place = start + 1; text->marks && place <= whole_pages(text, text->count); place++)
        if (is_marked(text, place))
            kv_sequence_mark(sequence, place * text->pools->page_size);
    return true;
}

/* The last place up to `place` for which all is cached, or `least` if there is none after that. */
static int32_t last_cached_place(const kv_sequence *sequence, int32_t place, int32_t least) {
    while (place > least) {
        int32_t gap = -1;
        if (sequence->states.pool &&
            pool_find(sequence->states.pool, page_named(sequence->names[place - 1])) ==
                POOL_NO_PAGE)
            gap = place - 1;
        else if (sequence->swa.pool)
            gap = swa_last_gap(&sequence->swa, sequence->names, place);
        if (gap < 0)
            return place;
        place = gap;
    }
    return least;
}

static void resume_at(kv_sequence *sequence, int32_t place) {
    sequence->computed = place * sequence->pools->page_size;
    if (sequence->swa.pool)
        swa_move(&sequence->swa, sequence->names, place);
    if (sequence->states.pool)
        states_move(&sequence->states, sequence->names, place);
}

/* ---- Sharing --------------------------------------------------------------------------------- */

static const int32_t *tokens_of(const kv_sequence *sequence, int32_t index) {
    return sequence->tokens + (ptrdiff_t)index * sequence->pools->page_size;
}

static int32_t parent_of(const kv_sequence *sequence, int32_t index) {
    return index ? sequence->page_table[index - 1] : POOL_NO_PAGE;
}

page_key kv_sequence_key(const kv_sequence *sequence, int32_t index, int32_t parent) {
    int32_t size = sequence->pools->page_size, first = index * size;
    page_key key = {sequence->scope, parent, tokens_of(sequence, index)};
    if (first < sequence->spans.end)
        key.images = spans_digest(&sequence->spans, first, first + size);
    return key;
}

static page_key key_of(const kv_sequence *sequence, int32_t index) {
    return kv_sequence_key(sequence, index, parent_of(sequence, index));
}

/* Puts the pool's copy of a page in place of the sequence's own, if the pool has one. */
static bool share_page(kv_sequence *sequence, int32_t index) {
    int32_t page = pool_share(sequence->pools->pages, key_of(sequence, index));
    if (page == POOL_NO_PAGE)
        return false;
    if (index < sequence->page_count)
        pool_release(sequence->pools->pages, sequence->page_table[index]);
    else
        sequence->page_count++;
    sequence->page_table[index] = page;
    return true;
}

/* Notes the names of the cached pages that follow the sequence's own, and returns where they end.
 */
static int32_t look_ahead(kv_sequence *sequence, int32_t end) {
    int32_t index = published_count(sequence);
    for (int32_t page = parent_of(sequence, index); index < end; index++) {
        page_key key = kv_sequence_key(sequence, index, page);
        if ((page = pool_find(sequence->pools->pages, key)) == POOL_NO_PAGE)
            break;
        sequence->names[index] = pool_name(sequence->pools->pages, page);
    }
    return index;
}

void kv_sequence_reuse(kv_sequence *sequence, int32_t limit) {
    int32_t start = published_count(sequence), end = whole_pages(sequence, limit), place = start;
    if (!resumes_anywhere(sequence)) {
        int32_t found = look_ahead(sequence, end);
        end = last_cached_place(sequence, found, start);
        sequence->junction = found > end ? found : 0;
    }
    while (place < end && share_page(sequence, place))
        place++;
    if (place == start)
        return;
    resume_at(sequence, place);
    if (sequence->marks && is_marked(sequence, place))
        keep_place(sequence, place);
}

static bool pages_agree(const kv_sequence *sequence, const kv_sequence *other, int32_t index) {
    page_key own = kv_sequence_key(sequence, index, POOL_NO_PAGE);
    page_key theirs = kv_sequence_key(other, index, POOL_NO_PAGE);
    return memcmp(own.tokens, theirs.tokens,
                  (size_t)sequence->pools->page_size * sizeof *own.tokens) == 0 &&
           memcmp(&own.images, &theirs.images, sizeof own.images) == 0;
}

bool kv_sequence_follow(const kv_sequence *sequence, kv_sequence *leader, int32_t limit) {
    int32_t index = published_count(sequence), next = published_count(leader);
    int32_t end = whole_pages(sequence, MIN(limit, leader->count));
    if (next < index || next >= end || !kv_scopes_equal(sequence->scope, leader->scope) ||
        parent_of(sequence, index) != parent_of(leader, index) ||
        !pages_agree(sequence, leader, next))
        return false;
    if (resumes_anywhere(sequence))
        return next == index;
    while (index < end && pages_agree(sequence, leader, index))
        index++;
    if (index > next)
        leader->marks[index - 1] = true;
    return index > next;
}

/* ---- Before a step --------------------------------------------------------------------------- */

static int32_t swa_end_needed(const kv_sequence *sequence) {
    const kv_span *span = spans_two_way_at(&sequence->spans, sequence->computed);
    int32_t due = swa_due_end(&sequence->swa, published_count(sequence));
    return MIN(pages_for(sequence, sequence->count),
               MAX(due, span ? pages_for(sequence, span->end) : 0));
}

kv_amount kv_sequence_missing(const kv_sequence *sequence) {
    return (kv_amount){pages_for(sequence, sequence->count) - sequence->page_count,
                       sequence->swa.pool ? MAX(0, swa_end_needed(sequence) - sequence->swa.end)
                                          : 0,
                       sequence->states.pool && sequence->states.own == POOL_NO_PAGE};
}

static void take_pages(kv_sequence *sequence) {
    while ((int64_t)sequence->page_count * sequence->pools->page_size < sequence->count)
        sequence->page_table[sequence->page_count++] = pool_take(sequence->pools->pages);
}

void kv_sequence_take_missing(kv_sequence *sequence) {
    take_pages(sequence);
    if (sequence->swa.pool)
        swa_extend(&sequence->swa, swa_end_needed(sequence));
    if (sequence->states.pool && sequence->states.own == POOL_NO_PAGE)
        sequence->states.own = pool_take(sequence->states.pool);
}

kv_amount kv_sequence_unshared(const kv_sequence *sequence) {
    const swa_table *swa = &sequence->swa;
    kv_amount own = {.states = sequence->states.own != POOL_NO_PAGE};
    for (int32_t index = sequence->page_count - 1;
         index >= 0 && !pool_is_shared(sequence->pools->pages, sequence->page_table[index]);
         index--)
        own.pages++;
    for (int32_t index = swa->first; index < swa->end; index++)
        own.swa_pages += !pool_is_shared(swa->pool, swa->pages[index]);
    return own;
}

int32_t kv_sequence_chunk_pages(const kv_sequence *sequence, int32_t rows) {
    int32_t end = swa_end_needed(sequence), beyond = pages_for(sequence, sequence->count) - end;
    int32_t for_span = MAX(0, end - swa_due_end(&sequence->swa, published_count(sequence)));
    int32_t spare = pool_size(sequence->swa.pool) - swa_span(sequence->swa.reach) - for_span;
    return MIN(MIN(beyond, spare), pages_for(sequence, rows));
}

int32_t kv_sequence_most_rows(const kv_sequence *sequence) {
    if (!sequence->swa.pool)
        return INT32_MAX;
    int64_t pages = (int64_t)sequence->swa.end + pool_available(sequence->swa.pool);
    return (int32_t)MIN(pages * sequence->pools->page_size - sequence->computed, INT32_MAX);
}

void kv_sequence_cover_rows(kv_sequence *sequence, int32_t rows) {
    if (sequence->swa.pool)
        swa_extend(&sequence->swa, pages_for(sequence, sequence->computed + rows));
}

void kv_sequence_plan_saves(kv_sequence *sequence, int32_t rows) {
    if (!sequence->states.pool)
        return;
    int32_t end = sequence->computed + rows, page_size = sequence->pools->page_size;
    for (int32_t place = published_count(sequence) + 1; place <= whole_pages(sequence, end);
         place++)
        if (is_marked(sequence, place) || place == whole_pages(sequence, sequence->count) ||
            states_at_interval(place, page_size))
            states_plan_save(&sequence->states, place * page_size, is_marked(sequence, place));
    states_plan_end(&sequence->states, end);
}

bool kv_sequence_add_draft(kv_sequence *sequence, int32_t token) {
    int32_t rows = sequence->count + 1 - sequence->computed;
    kv_amount needed = {pages_for(sequence, sequence->count + 1) - sequence->page_count};
    if (!pools_have(sequence->pools, needed) || rows > kv_sequence_most_rows(sequence) ||
        !kv_sequence_append(sequence, &token, 1))
        return false;
    if (sequence->states.pool && !states_plan_save(&sequence->states, sequence->count, false)) {
        sequence->count--;
        return false;
    }
    take_pages(sequence);
    kv_sequence_cover_rows(sequence, rows);
    return true;
}

bool kv_sequence_borrow_pages(kv_sequence *sequence, int32_t positions) {
    int32_t count = pages_for(sequence, sequence->count + positions);
    if (!pools_have(sequence->pools, (kv_amount){count - sequence->page_count}) ||
        !MEM_GROW(sequence->page_table, sequence->page_capacity, (size_t)count))
        return false;
    while (sequence->page_count < count)
        sequence->page_table[sequence->page_count++] = pool_take(sequence->pools->pages);
    return true;
}

void kv_sequence_return_pages(kv_sequence *sequence) {
    while (sequence->page_count > pages_for(sequence, sequence->count))
        pool_release(sequence->pools->pages, sequence->page_table[--sequence->page_count]);
}

step_sequence kv_sequence_describe(const kv_sequence *sequence, int32_t first_row, int32_t rows,
                                   int32_t *saves) {
    step_sequence described = {first_row,           rows,
                               sequence->computed,  sequence->page_table,
                               sequence->swa.pages, .lora = sequence->scope.lora};
    if (sequence->states.pool)
        described.state =
            states_describe(&sequence->states, sequence->computed, rows, saves + first_row);
    return described;
}

/* ---- After it -------------------------------------------------------------------------------- */

static void publish_page(kv_sequence *sequence, int32_t index) {
    if (!share_page(sequence, index))
        pool_publish(sequence->pools->pages, sequence->page_table[index], key_of(sequence, index));
    if (resumes_anywhere(sequence))
        return;
    sequence->names[index] = pool_name(sequence->pools->pages, sequence->page_table[index]);
    if (sequence->swa.pool)
        swa_publish(&sequence->swa, index, sequence->names[index]);
}

void kv_sequence_advance(kv_sequence *sequence, int32_t count) {
    int32_t start = published_count(sequence);
    sequence->computed += count;
    assert(sequence->computed <= sequence->count);
    int32_t end = published_count(sequence);
    for (int32_t index = start; index < end; index++)
        publish_page(sequence, index);
    if (sequence->states.pool)
        states_advance(&sequence->states, sequence->names, sequence->pools->page_size,
                       sequence->computed);
    for (int32_t place = start + 1; sequence->marks && place <= end; place++) {
        if (is_marked(sequence, place))
            keep_place(sequence, place);
        if (sequence->states.pool)
            states_thin_out(&sequence->states, sequence->names, sequence->pools->page_size, place);
    }
    if (sequence->swa.pool)
        swa_slide(&sequence->swa, end);
}

/* Whether it can go on from an earlier position with the sliding window and the state that it
 * holds. */
static bool can_go_on_from(const kv_sequence *sequence, int32_t position) {
    return position > 0 && (!sequence->states.pool || position == sequence->computed) &&
           (!sequence->swa.pool || swa_serves(&sequence->swa, whole_pages(sequence, position)));
}

void kv_sequence_rewind(kv_sequence *sequence, int32_t position) {
    if (whole_pages(sequence, position) < published_count(sequence))
        position -= position % sequence->pools->page_size;
    position = MIN(position, sequence->computed);
    if (position == 0) /* it has ended, or will be back */
        keep_place(sequence, published_count(sequence));
    states_drop_saves(&sequence->states);
    if (can_go_on_from(sequence, position))
        sequence->computed = position;
    else
        resume_at(sequence, last_cached_place(sequence, whole_pages(sequence, position), 0));
    swa_trim(&sequence->swa, pages_for(sequence, sequence->computed));
    while (sequence->page_count > pages_for(sequence, sequence->computed))
        pool_release(sequence->pools->pages, sequence->page_table[--sequence->page_count]);
}
