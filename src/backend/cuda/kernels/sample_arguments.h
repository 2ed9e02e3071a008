/* What sample.cu and step.cu take. It is apart so that other kernels do not depend on the public
 * header. */
#pragma once

#include "backend/cuda/kernels/arguments.h"
#include "ingle.h"

typedef struct cuda_draw {
    ingle_sampling settings; /* logit_bias is in pinned memory, as history and mask are */
    uint64_t noise_key;
    const int32_t *history;
    const uint32_t *mask;  /* or NULL */
    int32_t history_count; /* 0 if no penalty needs it */
    int32_t answer_start;
    int32_t token; /* negative: draw one */
    int32_t top_count;
    bool wants_logprob;
    bool is_plain; /* it needs only a token, by temperature, top_p and min_p */
} cuda_draw;

/* One block would take long over a row, so if there are few, those that are plain and long are
 * first scouted by a block for each slice. */
enum { SAMPLE_THREADS = 1024, SCOUT_SLICES = 32, SCOUT_MOST_ROWS = 8, SCOUT_LEAST_WIDTH = 16384 };

typedef struct cuda_sample {
    const cuda_draw *draws; /* pinned: one for each block */
    cuda_rows logits;
    float *adjusted; /* with the same pitch */
    uint32_t *seen;  /* [row][a bit for each token] */
    gpu_result *results;
    bool is_scouted;
} cuda_sample;

/* A thread for each 16 bytes. */
typedef struct cuda_load {
    const cuda_step *pinned;
    cuda_step *step;
    int32_t bytes;
    cuda_list tokens;
    const gpu_result *earlier; /* the results of the step before, for tokens that are pending */
} cuda_load;
