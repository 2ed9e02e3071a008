/* Where the codes of a quantized panel lie, for a GPU that reads it. */
#pragma once

#include <stdint.h>

/* After `lead`, a panel is spans of a header and a body. Sizes are in bytes for each row. */
typedef struct cpu_spans {
    int32_t lead;
    int32_t columns; /* of a span, though the last may have fewer; a power of two */
    int32_t header, last_header, body;
} cpu_spans;
