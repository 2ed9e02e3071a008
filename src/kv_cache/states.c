#include "kv_cache/states.h"

#include "base/memory.h"

enum { LEAST_INTERVAL_TOKENS = 512, INTERVALS_BEFORE_DOUBLING = 8 };

sequence_states states_start(page_pool *pool) {
    return (sequence_states){pool, POOL_NO_PAGE, POOL_NO_PAGE};
}

/* Intervals grow with the text, so that a long one has few snapshots, and yet going back to the
 * last of them loses no more than a fifth. */
bool states_at_interval(int32_t pages, int32_t page_size) {
    int32_t interval = DIV_UP(LEAST_INTERVAL_TOKENS, page_size);
    while (pages / INTERVALS_BEFORE_DOUBLING >= interval)
        interval *= 2;
    return pages % interval == 0;
}

/* ---- Before a step --------------------------------------------------------------------------- */

static bool has_spare(const page_pool *pool) {
    int32_t snapshots = pool_cached(pool);
    return pool_available(pool) > snapshots ||
           snapshots > MAX(STATES_FEW_SNAPSHOTS, pool_size(pool) / 4);
}

bool states_plan_save(sequence_states *states, int32_t position, bool matters) {
    if (states->save_count >= STATES_MAX_SAVES - 1 || /* the last is for states_plan_end */
        !(matters ? pool_available(states->pool) > 0 : has_spare(states->pool)))
        return false;
    states->saves[states->save_count++] = (state_save){position, pool_take(states->pool)};
    return true;
}

void states_plan_end(sequence_states *states, int32_t position) {
    if (states->save_count == 0 || states->saves[states->save_count - 1].position != position)
        states->saves[states->save_count++] = (state_save){position, states->own};
}

int32_t states_describe(const sequence_states *states, int32_t position, int32_t rows,
                        int32_t *saves) {
    for (int32_t row = 0; row < rows; row++)
        saves[row] = -1;
    for (int32_t i = 0; i < states->save_count; i++)
        saves[states->saves[i].position - 1 - position] = states->saves[i].slot;
    return states->source == POOL_NO_PAGE ? states->own : states->source;
}

/* ---- After it -------------------------------------------------------------------------------- */

static void replace(page_pool *pool, int32_t *held, int32_t slot) {
    if (*held != POOL_NO_PAGE)
        pool_release(pool, *held);
    *held = slot;
}

static bool publish(sequence_states *states, const uint64_t *names, int32_t pages) {
    page_key key = page_named(names[pages - 1]);
    if (pool_find(states->pool, key) != POOL_NO_PAGE)
        return false;
    pool_publish_passing(states->pool, states->source, key);
    return true;
}

void states_advance(sequence_states *states, const uint64_t *names, int32_t page_size,
                    int32_t position) {
    bool is_private = false; /* the source */
    while (states->passed_count < states->save_count &&
           states->saves[states->passed_count].position <= position) {
        state_save save = states->saves[states->passed_count++];
        is_private = save.slot != states->own;
        replace(states->pool, &states->source, is_private ? save.slot : POOL_NO_PAGE);
        if (is_private && save.position % page_size == 0)
            is_private = !publish(states, names, save.position / page_size);
    }
    if (is_private) {
        replace(states->pool, &states->own, states->source);
        states->source = POOL_NO_PAGE;
    }
    if (states->passed_count == states->save_count)
        states->passed_count = states->save_count = 0;
}

void states_thin_out(const sequence_states *states, const uint64_t *names, int32_t page_size,
                     int32_t pages) {
    if (pages > 2 && !states_at_interval(pages - 2, page_size) &&
        pool_find(states->pool, page_named(names[pages - 1])) != POOL_NO_PAGE)
        pool_forget(states->pool, page_named(names[pages - 3]));
}

void states_drop_saves(sequence_states *states) {
    for (int32_t i = states->passed_count; i < states->save_count; i++)
        if (states->saves[i].slot != states->own)
            pool_release(states->pool, states->saves[i].slot);
    states->passed_count = states->save_count = 0;
}

void states_move(sequence_states *states, const uint64_t *names, int32_t pages) {
    replace(states->pool, &states->own, POOL_NO_PAGE);
    replace(states->pool, &states->source,
            pages ? pool_share(states->pool, page_named(names[pages - 1])) : POOL_NO_PAGE);
}
