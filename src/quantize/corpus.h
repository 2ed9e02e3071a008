/* Sequences of tokens, to calibrate on or to measure with. */
#pragma once

#include "quantize/progress.h"

/* A zeroed corpus is empty. */
typedef struct corpus {
    int32_t *tokens;
    size_t token_count, token_capacity;
    size_t *ends; /* of each sequence, in `tokens` */
    size_t count, capacity;
} corpus;

static inline size_t corpus_start(const corpus *self, size_t sequence) {
    return sequence ? self->ends[sequence - 1] : 0;
}

static inline size_t corpus_length(const corpus *self, size_t sequence) {
    return self->ends[sequence] - corpus_start(self, sequence);
}

/* These all add to `self`, which must be freed even if they fail. */

bool corpus_add(corpus *self, const int32_t *tokens, size_t count, ingle_error *error);

/* Cuts each document into sequences of at most `chunk` tokens, each of which starts with any BOS.
 * Refuses a text that leaves nothing to predict. */
bool corpus_read(corpus *self, const ingle_model *model, ingle_corpus text, size_t chunk,
                 ingle_error *error);

/* Takes up to `tokens` tokens, from sequences that are spread evenly over `from`. It starts at
 * sequence `first`, and cuts each to `chunk`. */
bool corpus_sample(corpus *self, const corpus *from, size_t first, size_t tokens, size_t chunk,
                   ingle_error *error);

/* Has the model write `tokens` tokens, the same ones each time on a CPU. */
bool corpus_invent(corpus *self, ingle_model *model, size_t tokens, reporter progress,
                   ingle_error *error);

void corpus_free(corpus *self);
