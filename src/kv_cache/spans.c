#include "kv_cache/spans.h"

#include "base/hash.h"

const kv_span *spans_search(const kv_spans *spans, int32_t position) {
    int32_t low = 0, high = spans->count - 1;
    while (low < high) {
        int32_t middle = low + (high - low) / 2;
        if (spans->items[middle].end > position)
            high = middle;
        else
            low = middle + 1;
    }
    return &spans->items[low];
}

int32_t spans_next_item(const kv_spans *spans, const kv_span *span) {
    for (const kv_span *later = span; later < spans->items + spans->count; later++)
        if (later->image != span->image)
            return later->first;
    return INT32_MAX;
}

/* Each step is a bijection of the image's digest, so none of its bits is lost. */
media_digest spans_digest(const kv_spans *spans, int32_t first, int32_t end) {
    media_digest sum = {{0}};
    for (const kv_span *span = spans_from(spans, first); span && span->first < end;
         span = spans_from(spans, span->end)) {
        uint64_t place = (uint64_t)span->first << 32 | (uint64_t)span->end;
        uint64_t other = sum.words[1];
        sum.words[1] = hash_add(hash_add(sum.words[0], place), span->digest.words[1]);
        sum.words[0] = hash_add(hash_add(other, sum.words[1]), span->digest.words[0]);
    }
    return sum;
}
