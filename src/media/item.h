/* An image or a recording in a conversation. It never changes, and any threads may share it. */
#pragma once

#include "base/error.h"

#include <stdatomic.h>
#include <stdlib.h>

typedef enum medium { MEDIUM_IMAGE, MEDIUM_AUDIO, MEDIUM_COUNT } medium;

enum { MEDIA_AUDIO_RATE = 16000 }; /* samples a second */

/* Of an item's size and its pixels or samples, by a cryptographic hash. Zeros stand for none. */
typedef struct media_digest {
    uint64_t words[2];
} media_digest;

/* It begins a block of memory, which holds all that it points to. */
typedef struct media_item {
    int32_t width, height; /* of an image, once it is upright */
    media_digest digest;
    medium kind;
    const float *samples; /* of a recording: one channel, at MEDIA_AUDIO_RATE */
    size_t sample_count;
    atomic_int references;
} media_item;

/* Decodes all of it. Fails with INGLE_ERROR_LIMIT if it is longer than `most_seconds`. */
media_item *media_open_audio(const ingle_audio *given, int32_t most_seconds, ingle_error *error);

/* Each of these calls, like each opening, is matched by a media_release, which takes NULL too. */
static inline media_item *media_keep(media_item *item) {
    atomic_fetch_add(&item->references, 1);
    return item;
}

static inline void media_release(media_item *item) {
    if (item && atomic_fetch_sub(&item->references, 1) == 1)
        free(item);
}

typedef struct sha256 {
    uint64_t words[4];
} sha256;

bool media_hash(const void *head, size_t head_size, const void *body, size_t body_size,
                sha256 *result, ingle_error *error);

/* Consecutive tokens of a prompt, which stand for rows of an item's features. */
typedef struct media_span {
    int32_t first, count;
    media_item *item;
    int32_t feature_row; /* of the first. An item's spans follow one another, and cover its rows */
} media_span;

struct ingle_prompt_images {
    media_span *spans; /* in order; each has kept its item */
    size_t count;
};
