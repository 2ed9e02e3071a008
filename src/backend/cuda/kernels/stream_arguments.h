/* What the host hands to the streaming kernels. */
#pragma once

#include "backend/cuda/kernels/arguments.h"

enum {
    STREAM_TOKENS = 2,
    STREAM_WIDE_TOKENS = 8,
    STREAM_FLOAT_TOKENS = 4, /* more must come packed */
    STREAM_KEPT_FOURS = 2,   /* of each row of floats, in a thread's registers */
    STREAM_MAX_THREADS = 512,
};

/* Of stream_integers.cuh: the tiles that it takes at a time, and its inputs for each. */
enum { INTEGER_TILES = 4, INTEGER_BATCHES = 2, INTEGER_TILE_BYTES = PACKED_ROW_BYTES + 8 };

typedef struct cuda_strides {
    int32_t token, pick; /* in bytes */
} cuda_strides;

/* How a section is shared out. Every thread would have to work out what the host leaves undone. */
typedef struct cuda_streaming {
    int32_t first_block; /* of those of a pair; past the last if there is no such section */
    int32_t rows;        /* of tiles, in a block */
    int32_t longer;      /* the first so many blocks have one more */
    int32_t each;        /* tiles for a warp */
    int32_t ring_bytes;
    int32_t member_rows; /* of tiles */
    float per_each;
} cuda_streaming;

/* A matmul of a few tokens; or a few pairs, each a matmul of one token by some of the blocks;
 * or likewise, runs of a few tokens each.
 *
 * If the tokens' inputs would crowd shared memory, several blocks split the depth: they share their
 * rows, and each takes a window of the columns. A warp then stays within one row of tiles. */
typedef struct cuda_stream {
    cuda_streaming sections[MAX_SECTIONS];
    int32_t book_at, units_at, factors_at, inputs_at,
        partials_at; /* in shared memory, after the rings */
    int32_t window;  /* in tiles */
    int32_t span;    /* of a row, when tiles are dealt out: the window, perhaps with padding */
    int32_t workers; /* the blocks of a pair, a run or a split */
    int32_t shares;  /* pairs, runs or splits */
    float per_span, per_workers, per_picks, per_width;
    int32_t tokens, picks;      /* 0 without pairs */
    const int32_t *real_tokens; /* NULL, or how many of those the step has */
    bool has_integers;
    bool knows_runs; /* before await_earlier, as the matmul before it awaited them */
    cuda_strides input, output;
    int32_t kept; /* columns just before the input, which are copied to just before the output */
    cuda_router router;
    cuda_matmul matmul; /* of the first pair and the first member */
} cuda_stream;
