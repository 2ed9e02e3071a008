/* The stretches of a sequence whose tokens stand for rows of images and recordings. */
#pragma once

#include "media/item.h"

typedef struct kv_span {
    int32_t first, end;
    int32_t image; /* its number in the prompt, from 1 */
    media_digest digest;
    bool is_causal; /* even if the others are two-way */
} kv_span;

/* Zeroed, there are none. */
typedef struct kv_spans {
    const kv_span *items; /* in order; borrowed */
    int32_t count;
    int32_t end;     /* of the last */
    bool is_two_way; /* a span's rows see one another, so a step that has one has all the later */
} kv_spans;

const kv_span *spans_search(const kv_spans *spans, int32_t position);

/* The first that ends after a position, or NULL. */
static inline const kv_span *spans_from(const kv_spans *spans, int32_t position) {
    return position < spans->end ? spans_search(spans, position) : NULL;
}

/* The two-way span that has this position, or NULL. */
static inline const kv_span *spans_two_way_at(const kv_spans *spans, int32_t position) {
    const kv_span *span = spans->is_two_way ? spans_from(spans, position) : NULL;
    return span && span->first <= position && !span->is_causal ? span : NULL;
}

/* Where the first image after that span's begins, or INT32_MAX. */
int32_t spans_next_item(const kv_spans *spans, const kv_span *span);

/* Stands for the spans that overlap these positions, and their images. Zeros if none does. */
media_digest spans_digest(const kv_spans *spans, int32_t first, int32_t end);
