/* Runs a program one op at a time over a whole corpus, on the CPU. Only that op's weights are in
 * memory, with the activations that later ops still need. */
#pragma once

#include "program/program.h"
#include "quantize/corpus.h"

enum { STREAM_CHUNK = 512 }; /* the longest sequence */

typedef struct stream_buffer {
    float *rows; /* [token][width], or NULL */
    size_t bytes;
    bool is_spare; /* no later op names it */
} stream_buffer;

/* A zeroed stream may be closed. */
typedef struct stream {
    const program *code;
    const corpus *text;
    int32_t threads;
    reporter progress; /* a relay's, or zeroed */
    stream_buffer *buffers;
} stream;

bool stream_open(stream *self, const program *code, const corpus *text, int32_t threads,
                 reporter progress, ingle_error *error);
bool stream_copy(stream *self, const stream *from, ingle_error *error);
void stream_close(stream *self);

/* Runs `action`, which is op `index` or a copy of it with other weights, and then drops the buffers
 * that no later op names. */
bool stream_run(stream *self, size_t index, const op *action, ingle_error *error);
/* Runs the program's own ops from `first` up to the head. */
bool stream_run_body(stream *self, size_t first, ingle_error *error);

/* The most that one token's live activations take. */
size_t stream_token_bytes(const program *code);

/* The index of the matmul that gives the logits. */
size_t stream_head(const program *code);

static inline size_t stream_stride(const stream *self, view part) {
    return (size_t)self->code->buffers[part.buffer].width;
}

static inline float *stream_row(const stream *self, view part, size_t token) {
    return self->buffers[part.buffer].rows + token * stream_stride(self, part) + part.column;
}
