#include "kv_cache/swa.h"

#include "base/memory.h"

static int32_t first_seen(const swa_table *swa, int32_t current) {
    return MAX(0, current - swa->reach);
}

static int32_t first_held(const swa_table *swa, int32_t current) {
    return first_seen(swa, current - 1);
}

bool swa_grow(swa_table *swa, size_t count) {
    size_t before = swa->capacity;
    if (!MEM_GROW(swa->pages, swa->capacity, count))
        return false;
    for (size_t i = before; i < swa->capacity; i++)
        swa->pages[i] = 0;
    return true;
}

int32_t swa_due_end(const swa_table *swa, int32_t current) {
    return first_held(swa, current) + swa_span(swa->reach);
}

void swa_extend(swa_table *swa, int32_t end) {
    while (swa->end < end)
        swa->pages[swa->end++] = pool_take(swa->pool);
}

void swa_trim(swa_table *swa, int32_t end) {
    while (swa->end > MAX(end, swa->first))
        pool_release(swa->pool, swa->pages[--swa->end]);
}

void swa_publish(swa_table *swa, int32_t index, uint64_t name) {
    int32_t copy = pool_share(swa->pool, page_named(name));
    if (copy == POOL_NO_PAGE) {
        pool_publish_passing(swa->pool, swa->pages[index], page_named(name));
        return;
    }
    pool_release(swa->pool, swa->pages[index]);
    swa->pages[index] = copy;
}

void swa_slide(swa_table *swa, int32_t current) {
    while (swa->first < first_held(swa, current))
        pool_release(swa->pool, swa->pages[swa->first++]);
}

bool swa_serves(const swa_table *swa, int32_t current) {
    return swa->first <= first_seen(swa, current);
}

int32_t swa_last_gap(const swa_table *swa, const uint64_t *names, int32_t current) {
    for (int32_t index = current - 1; index >= first_seen(swa, current); index--)
        if (pool_find(swa->pool, page_named(names[index])) == POOL_NO_PAGE)
            return index;
    return -1;
}

void swa_move(swa_table *swa, const uint64_t *names, int32_t current) {
    swa_trim(swa, 0);
    swa->first = first_seen(swa, current);
    for (swa->end = swa->first; swa->end < current; swa->end++)
        swa->pages[swa->end] = pool_share(swa->pool, page_named(names[swa->end]));
}

void swa_keep(const swa_table *swa, const uint64_t *names, int32_t current) {
    for (int32_t index = first_seen(swa, current); index < current; index++)
        pool_keep(swa->pool, page_named(names[index]));
}
