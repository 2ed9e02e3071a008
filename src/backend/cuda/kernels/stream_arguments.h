/* What the host hands to the streaming kernels. */
#pragma once

#include "backend/cuda/kernels/arguments.h"

enum {
    STREAM_TOKENS = 2,
    STREAM_MAX_THREADS = 512,
    STREAM_MAX_BATCHES = 3,
};

typedef struct cuda_strides {
    int32_t token, pick; /* in bytes */
} cuda_strides;

/* How the streaming kernel reads a section. */
typedef struct cuda_streaming {
    int32_t first_block; /* of those of a pair; past the last if there is no such section */
    int32_t batch_bytes, ring_bytes;
    int32_t grain; /* a warp takes a multiple of so many tiles */
} cuda_streaming;

/* A matmul of one or two tokens; or a few pairs, each a matmul of one token by some of the blocks.
 */
typedef struct cuda_stream {
    cuda_streaming sections[MAX_SECTIONS];
    int32_t book_at, units_at, factors_at, inputs_at,
        partials_at;       /* in shared memory, after the rings */
    int32_t tokens, picks; /* 0 without pairs */
    cuda_matmul matmul;    /* of the first pair and the first member */
    cuda_router router;
    cuda_strides input, output;
    int32_t kept; /* columns just before the input, which are copied to just before the output */
} cuda_stream;
