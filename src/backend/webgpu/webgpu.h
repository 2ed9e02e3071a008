/* What the WebGPU back end has in common natively and in a browser. */
#pragma once

#include "backend/gpu/driver.h"

typedef struct webgpu_request {
    int32_t index; /* among the adapters, the best first */
    bool baseline; /* use no optional feature, and only the limits that every adapter has */
} webgpu_request;

/* The optional features that a device was opened with. */
typedef struct webgpu_features {
    bool f16;
    uint32_t subgroup;      /* the least size of one, or 0 for no subgroups */
    bool enables_subgroups; /* the compiler wants that directive; wgpu's rejects it */
} webgpu_features;

typedef struct webgpu_adapter {
    char name[64];
    char driver[144]; /* its name and version, and the library's */
    bool software;
    webgpu_features features;
} webgpu_adapter;

/* native.c, or in a browser browser.c. Fails with INGLE_ERROR_NOT_FOUND if there is no such
 * adapter. */
gpu_driver *webgpu_driver_open(webgpu_request request, webgpu_adapter *adapter, ingle_error *error);

/* Starts no driver. */
bool webgpu_is_installed(void);

/* A kernel's whole WGSL (free), or NULL. Its entry point is `main`. In group 0, binding 0 is a
 * uniform buffer of the arguments, and binding 1 + i is the storage buffer of range i. */
char *webgpu_source(const gpu_kernel_spec *spec, webgpu_features features, ingle_error *error);
