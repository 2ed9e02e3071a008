/* Runs windows from any number of threads in one batch. It has no thread of its own: of those that
 * are waiting for a window, one at a time runs steps for all. */
#pragma once

#include "backend/backend.h"
#include "models/whisper.h"
#include "speech/decoding.h"

typedef struct batcher batcher;

/* With which to compile the two programs. */
step_limits batcher_encoder_limits(const whisper *network);
step_limits batcher_decoder_limits(const whisper *network, int32_t sequences);

typedef struct batcher_options {
    const whisper *network;
    backend *encoder, *decoder; /* of one kind, so that their pages are alike */
    int32_t sequences;
    uint64_t token_bytes; /* in their caches */
    /* Called after each step, if a device still reads the weights' files. */
    bool (*check_weights)(const void *weights, ingle_error *error);
    const void *weights;
} batcher_options;

batcher *batcher_new(batcher_options options, ingle_error *error);
/* When no thread is in it. */
void batcher_free(batcher *self);

typedef struct batcher_window {
    const float *features;
    decoding *text;           /* which has been begun */
    uint64_t share;           /* the one that has the fewest running goes first */
    ingle_cancel_fn *cancels; /* or NULL */
    void *user;
} batcher_window;

/* Returns when the text is done. */
bool batcher_run(batcher *self, batcher_window window, ingle_error *error);

void batcher_stats(batcher *self, ingle_stats *stats);
