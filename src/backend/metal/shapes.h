/* The kernels' text, and how each of the host's kernels is run on Metal. */
#pragma once

#include "backend/gpu/driver.h"

enum {
    METAL_LANES = 32,
    METAL_THREADGROUP_BYTES = 32768,
    METAL_ARGUMENT_INDEX = GPU_MAX_BINDINGS,
    METAL_CONSTANTS = 18,
};

typedef struct metal_shape {
    const char *function;
    uint32_t threads;
    uint32_t spread;     /* threadgroups along x for each of the host's */
    uint32_t room_bytes; /* of threadgroup memory, beside what the function declares */
    uint32_t constants[METAL_CONSTANTS]; /* by index */
} metal_shape;

metal_shape metal_shape_of(const gpu_kernel_spec *spec);

/* Every kernel, as one text (free), or NULL. */
char *metal_source(void);
