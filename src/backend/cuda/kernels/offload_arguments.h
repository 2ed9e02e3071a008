/* What the host hands to offload.cu. */
#pragma once

#include "backend/cuda/kernels/panels_arguments.h"
#include "backend/offload/mail.h"

enum {
    POST_THREADS = 256,
    REPLY_THREADS = 256,
    REPLY_MOST_BLOCKS = 32, /* that wait for the host */
    FETCH_MOST_PAIRS = REPLY_THREADS,
    FETCH_COLUMNS = REPLY_THREADS, /* of a piece of a panel */
};

/* What the card remembers of its requests. It starts as zeros. */
typedef struct cuda_outbox {
    uint32_t number;  /* of the last */
    uint32_t awaited; /* its stamp, if this op has posted one that wants a reply; or 0 */
    uint32_t arrivals, lacks, gave_up;
    int32_t share, inner;           /* as in the last reply, and in the last request */
    uint32_t posted_at, last_fetch; /* nanoseconds */
    uint32_t pieces_taken, pieces_done;
} cuda_outbox;

/* The card's own part of the experts that it lacks. */
typedef struct cuda_fetching {
    const uint8_t *records; /* in main memory; NULL: it takes none */
    size_t record_bytes;
    cuda_panels parts[UNPACK_PARTS];
    int32_t inner_step; /* the CPU's part is a multiple */
    gpu_gate gate;
    mail_pick *picks; /* a copy of the request's, like the next */
    float *inputs;
    float *ungated; /* [pair][gates, values][inner] */
} cuda_fetching;

typedef struct cuda_simulation {
    const uint32_t *clock; /* as in simulated_token; NULL: the scores are the model's */
    int32_t layer;
    bool is_sticky;
} cuda_simulation;

/* One EXPERTS op. */
typedef struct cuda_handover {
    const cuda_step *step;
    bool of_outputs; /* the rows are the step's outputs, not its tokens */
    bool is_plan;
    cuda_router router; /* without slots */
    cuda_simulation simulation;
    cuda_rows input, output;
    cuda_norm norm;
    int32_t layer;
    const int32_t *slots; /* the layer's part of the table */
    int32_t *table;
    cuda_outbox *outbox;
    bool *lacking; /* [row] */
    expert_mail mail;
    cuda_fetching fetching;
} cuda_handover;
