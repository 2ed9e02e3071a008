/* Matmuls whose weights and inputs are both E4M3. See arguments.h.
 *
 * They go a slab of 128 columns at a time. A token has a scale for each span of four slabs. */
#pragma once

#include "backend/cuda/kernels/arguments.h"

enum {
    SLAB_COLUMNS = 128,
    SLAB_TILES = SLAB_COLUMNS / TILE_COLUMNS,
    SPAN_SLABS = 4,
    SPAN_COLUMNS = SPAN_SLABS * SLAB_COLUMNS,
    FP8_TILE_BYTES = TILE_ROWS * (TILE_COLUMNS + 4),
    FP8_MOST_SPLITS = 4,
    FP8_THREADS = 384,
    FP8_CLUSTER = 2,
    FP8_MOST_ROUNDERS = 1024, /* threads */
};

/* A stage has one slab: the tokens' codes, a block's tiles, and the tokens' ratios and scales. */
#define FP8_STAGE_BYTES(tokens) \
    ((tokens) * (SLAB_COLUMNS + 8) + BLOCK_TILES * SLAB_TILES * FP8_TILE_BYTES)
#define FP8_STAGES(tokens) ((tokens) == 256 ? 4 : 6)

/* Of each 16 columns in `codes`, and of each 16 tokens in the others, the four that a lane of a
 * tensor core meets lie together: 2q, 2q + 1, 2q + 8 and 2q + 9. */
typedef struct cuda_fp8_rows {
    uint8_t *codes; /* [slab][pitch][128], swizzled like packed rows */
    float *scales;  /* [span][pitch], divided by PACKED_HEADROOM */
    float *ratios;  /* [span][pitch]: the scale of the span before, over this one's */
    int32_t pitch;  /* a multiple of 16 */
} cuda_fp8_rows;

typedef struct cuda_fp8_rounding {
    cuda_rows input; /* floats or packed */
    cuda_norm norm;
    cuda_fp8_rows output;
} cuda_fp8_rounding;

typedef struct cuda_fp8_matmul {
    cuda_fp8_rows input;
    cuda_matmul matmul; /* but for its input. If it is split, each task needs a block of its own */
    bool is_silu;
} cuda_fp8_matmul;
