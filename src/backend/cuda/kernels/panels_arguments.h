/* What the host hands to panels.cu. */
#pragma once

#include "backend/cpu/spans.h"
#include "backend/cuda/kernels/repack_arguments.h"

enum { UNPACK_THREADS = 256, UNPACK_PARTS = 3, UNPACK_MOST_RECORDS = 8 };

/* An expert's gates, values or last matrix. */
typedef struct cuda_panels {
    cuda_repack job; /* but for its rows, and which of them */
    cpu_spans spans;
    int32_t panel_rows;
    size_t panel_bytes, panels_at, biases_at; /* as in store_layer */
    int32_t first_strip; /* of its section, in which a strip is a row of tiles */
} cuda_panels;

/* Some experts' records, for slots of one pool. */
typedef struct cuda_unpacking {
    cuda_panels parts[UNPACK_PARTS];
    const uint8_t *records;
    size_t record_bytes;
    int32_t slots[UNPACK_MOST_RECORDS];
} cuda_unpacking;
