/* The driver over wgpu-native: adapter.c opens it, and native.c is its table. */
#pragma once

#include "backend/webgpu/webgpu.h"
#include "backend/webgpu/wgpu.h"
#include "base/arena.h"

typedef struct native_handle {
    void *handle;
    void (*release)(void *);
} native_handle;

typedef struct native_launch {
    gpu_call *call;
    uint32_t grid[3];
} native_launch;

typedef struct native_list {
    native_launch *items;
    size_t count, capacity;
} native_list;

typedef struct native {
    gpu_driver base;
    wgpu api;
    webgpu_features features;
    void *device, *queue;
    arena memory;
    native_handle *held;
    size_t held_count, held_capacity;
    gpu_kernel **kernels;
    size_t kernel_count, kernel_capacity;

    void *arguments; /* a buffer with room for more */
    uint32_t argument_count;
    void *readable;
    uint64_t readable_bytes;

    native_list launches, earlier; /* of this step, and of the last */
    void *encoded;                 /* NULL, or the commands of `earlier`, ready to run again */
    bool is_running;               /* a submission has yet to be waited for */
    bool is_mapped;                /* its reads can be taken, or it has none */
    bool has_aborted;              /* the library, whose handles are then left alone */
} native;

extern const gpu_driver_type native_type;

/* Where to write what the library reports, or NULL. */
ingle_error *native_failure(native *self);

/* Releases the handle when the driver closes, the last first. Returns it, or NULL after a failure.
 */
void *native_hold(native *self, void *handle, void (*release)(void *));

/* aborts.c. False if the work called abort(), in which case it was cut short. */
bool native_survives(void (*work)(void *context), void *context);

/* vulkan.c. What it cannot learn is 0. */
typedef struct vulkan_facts {
    uint64_t free_bytes;
    uint32_t least_subgroup;
} vulkan_facts;

vulkan_facts vulkan_ask(uint32_t vendor_id, uint32_t device_id);
