/* What the host hands to panels.cu. */
#pragma once

#include "backend/cpu/spans.h"
#include "backend/cuda/kernels/repack_arguments.h"

enum { UNPACK_THREADS = 256, UNPACK_PARTS = 3, UNPACK_MOST_RECORDS = 8 };

/* An expert's gates, values or last matrix. */
typedef struct cuda_panels {
    cuda_format format;
    int32_t member_rows, columns;
    cpu_spans spans;
    int32_t panel_rows;
    size_t panel_bytes, panels_at, biases_at; /* as in store_layer */
} cuda_panels;

/* Some experts' records, for slots of one pool. */
typedef struct cuda_unpacking {
    cuda_panels parts[UNPACK_PARTS];
    cuda_repack repackings[UNPACK_PARTS]; /* but for their rows, and which of them */
    int32_t first_strips[UNPACK_PARTS];   /* of their sections; a strip is a row of tiles */
    const uint8_t *records;
    size_t record_bytes;
    int32_t slots[UNPACK_MOST_RECORDS];
} cuda_unpacking;
