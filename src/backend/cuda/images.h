/* The compiled kernels, one fat binary for each file in kernels/. The build writes this table. */
#pragma once

#include <stdbool.h>

typedef struct cuda_image {
    const void *bytes; /* NULL ends the table, which is all that a build without a toolkit has */
    bool hopper;       /* runs on sm_90a alone */
} cuda_image;

extern const cuda_image cuda_images[];
