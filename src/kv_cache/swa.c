#include "kv_cache/swa.h"

#include "base/memory.h"

static int32_t first_seen(const page_window *window, int32_t current) {
    return MAX(0, current - window->reach);
}

static int32_t first_held(const page_window *window, int32_t current) {
    return first_seen(window, current - 1);
}

bool window_grow(page_window *window, size_t count) {
    size_t before = window->capacity;
    if (!MEM_GROW(window->pages, window->capacity, count))
        return false;
    for (size_t i = before; i < window->capacity; i++)
        window->pages[i] = 0;
    return true;
}

int32_t window_due_end(const page_window *window, int32_t current) {
    return first_held(window, current) + window_span(window->reach);
}

void window_extend(page_window *window, int32_t end) {
    while (window->end < end)
        window->pages[window->end++] = pool_take(window->pool);
}

void window_trim(page_window *window, int32_t end) {
    while (window->end > MAX(end, window->first))
        pool_release(window->pool, window->pages[--window->end]);
}

void window_publish(page_window *window, int32_t index, uint64_t name) {
    int32_t copy = pool_share(window->pool, page_named(name));
    if (copy == POOL_NO_PAGE) {
        pool_publish_passing(window->pool, window->pages[index], page_named(name));
        return;
    }
    pool_release(window->pool, window->pages[index]);
    window->pages[index] = copy;
}

void window_slide(page_window *window, int32_t current) {
    while (window->first < first_held(window, current))
        pool_release(window->pool, window->pages[window->first++]);
}

bool window_serves(const page_window *window, int32_t current) {
    return window->first <= first_seen(window, current);
}

int32_t window_last_gap(const page_window *window, const uint64_t *names, int32_t current) {
    for (int32_t index = current - 1; index >= first_seen(window, current); index--)
        if (pool_find(window->pool, page_named(names[index])) == POOL_NO_PAGE)
            return index;
    return -1;
}

void window_move(page_window *window, const uint64_t *names, int32_t current) {
    window_trim(window, 0);
    window->first = first_seen(window, current);
    for (window->end = window->first; window->end < current; window->end++)
        window->pages[window->end] = pool_share(window->pool, page_named(names[window->end]));
}

void window_keep(const page_window *window, const uint64_t *names, int32_t current) {
    for (int32_t index = first_seen(window, current); index < current; index++)
        pool_keep(window->pool, page_named(names[index]));
}
