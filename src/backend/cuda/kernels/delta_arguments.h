/* Gated DeltaNet for steps with long runs: 16 rows at a time, on tensor cores.
 *
 * A chunk is 16 rows of the step. It falls into spans, each of which ends where a sequence does or
 * a state is saved. Within a span, the results and the change of the state are linear in the rows'
 * surprises, by weights that do not depend on the state. delta_solve finds those for all chunks at
 * once, and delta_scan takes the spans in turn.
 *
 * A row of `mixed` then has each query and key as bf16 [high, low][DELTA_KEY_SIZE], whose sum is
 * the float. Behind the values, each value head has the row's terms in its chunk. */
#pragma once

#include "backend/cuda/kernels/arguments.h"

enum {
    DELTA_CHUNK_ROWS = 16,
    DELTA_SCAN_WORKERS = 128, /* threads, beside a warp that copies their inputs */
    DELTA_SCAN_THREADS = DELTA_SCAN_WORKERS + 32,
    DELTA_CHUNK_STAGES = 3,
};

/* Of one row and value head. A row's surprise is its value, less what the state at the start of its
 * span recalls for its key. Both lists are bf16 [high, low][row of the chunk]. */
typedef struct cuda_delta_terms {
    uint16_t changes[2][DELTA_CHUNK_ROWS]; /* how much of it the state keeps under that row's key */
    uint16_t results[2][DELTA_CHUNK_ROWS]; /* and how much goes into that row's result */
    float decay;                           /* from the start of the span through this row */
    float span_decay;                      /* and through its last */
    int32_t last;                          /* that row, in the chunk */
    int32_t save;                          /* its entry of step.saves */
} cuda_delta_terms;

/* What one block reads of a row. Its size is an odd number of pieces of 16 bytes, so that eight
 * rows lie in different banks. */
typedef struct cuda_delta_row {
    uint16_t query[2][DELTA_KEY_SIZE], key[2][DELTA_KEY_SIZE];
    float values[DELTA_BLOCK_VALUES];
    cuda_delta_terms terms;
} cuda_delta_row;

typedef struct cuda_delta_shared {
    cuda_delta_row stages[DELTA_CHUNK_STAGES][DELTA_CHUNK_ROWS];
    float sums[3][DELTA_SCAN_WORKERS][4]; /* on their way to the warp with the other keys */
} cuda_delta_shared;
