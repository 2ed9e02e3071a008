/* A transcript as it grows, a window at a time. */
#pragma once

#include "base/arena.h"
#include "speech/decoding.h"

typedef struct transcript {
    ingle_transcript shown; /* always up to date */
    buffer text;
    ingle_segment *segments;
    size_t capacity;
    arena memory;
} transcript;

/* In frames of features. */
typedef struct heard_window {
    int32_t first;
    int32_t frames; /* the rest of it is padding */
} heard_window;

/* Cuts a window's tokens into segments. `advance` receives the frames that they cover: speech that
 * the window's end has cut short is left for the next. */
bool transcript_add_window(transcript *self, const decoding *text, const tokenizer *vocabulary,
                           heard_window window, int32_t *advance, ingle_error *error);
