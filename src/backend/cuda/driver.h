/* NVIDIA's driver, opened at run time. It is declared here so that the host's code builds without a
 * toolkit. Handles and device addresses are plain pointers, and each function returns 0 or an
 * error's code. */
#pragma once

#include "base/error.h"

enum {
    DRIVER_OUT_OF_MEMORY = 2,
    DRIVER_IS_A_STUB = 34,
    DRIVER_NO_DEVICE = 100,

    DRIVER_DEVICE_MULTIPROCESSORS = 16,
    DRIVER_DEVICE_INTEGRATED = 18,
    DRIVER_DEVICE_THREADS = 39, /* of a multiprocessor */
    DRIVER_DEVICE_MAJOR = 75,
    DRIVER_DEVICE_MINOR = 76,
    DRIVER_DEVICE_SHARED_BYTES = 81, /* of a multiprocessor */

    DRIVER_FUNCTION_STATIC_SHARED_BYTES = 1,
    DRIVER_FUNCTION_MAX_SHARED_BYTES = 8,
    DRIVER_FUNCTION_SHARED_PERCENT = 9,

    DRIVER_LAUNCH_OVERLAPPING = 6,
    DRIVER_STREAM_NON_BLOCKING = 1,
    DRIVER_CAPTURE_RELAXED = 2,
    DRIVER_EVENT_BLOCKING = 1,
    DRIVER_EVENT_UNTIMED = 2,
};

typedef struct driver_launch_attribute {
    int32_t id;
    int32_t padding;
    int64_t value[8];
} driver_launch_attribute;

typedef struct driver_launch {
    uint32_t grid[3];
    uint32_t block[3];
    uint32_t shared_bytes;
    void *stream;
    driver_launch_attribute *attributes;
    uint32_t attribute_count;
} driver_launch;

/* X(name, the suffix of its symbol, parameters) */
#define DRIVER_FUNCTIONS(X)                                                           \
    X(cuGetErrorString, "", int code, const char **text)                              \
    X(cuInit, "", unsigned flags)                                                     \
    X(cuDriverGetVersion, "", int *version)                                           \
    X(cuDeviceGetCount, "", int *count)                                               \
    X(cuDeviceGet, "", int *device, int ordinal)                                      \
    X(cuDeviceGetName, "", char *name, int size, int device)                          \
    X(cuDeviceGetAttribute, "", int *value, int attribute, int device)                \
    X(cuDevicePrimaryCtxRetain, "", void **context, int device)                       \
    X(cuDevicePrimaryCtxRelease, "_v2", int device)                                   \
    X(cuCtxPushCurrent, "_v2", void *context)                                         \
    X(cuCtxPopCurrent, "_v2", void **context)                                         \
    X(cuMemGetInfo, "_v2", size_t *free_bytes, size_t *total_bytes)                   \
    X(cuMemAlloc, "_v2", void **memory, size_t bytes)                                 \
    X(cuMemFree, "_v2", void *memory)                                                 \
    X(cuMemAllocHost, "_v2", void **memory, size_t bytes)                             \
    X(cuMemFreeHost, "", void *memory)                                                \
    X(cuMemHostRegister, "_v2", void *memory, size_t bytes, unsigned flags)           \
    X(cuMemHostGetDevicePointer, "_v2", void **pointer, void *memory, unsigned flags) \
    X(cuMemHostUnregister, "", void *memory)                                          \
    X(cuMemsetD8Async, "", void *memory, uint8_t value, size_t bytes, void *stream)   \
    X(cuMemcpyHtoDAsync, "_v2", void *to, const void *from, size_t, void *stream)     \
    X(cuMemcpyDtoHAsync, "_v2", void *to, const void *from, size_t, void *stream)     \
    X(cuModuleLoadData, "", void **module, const void *image)                         \
    X(cuModuleUnload, "", void *module)                                               \
    X(cuModuleGetFunctionCount, "", unsigned *count, void *module)                    \
    X(cuModuleEnumerateFunctions, "", void **all, unsigned count, void *module)       \
    X(cuFuncLoad, "", void *function)                                                 \
    X(cuFuncGetName, "", const char **name, void *function)                           \
    X(cuFuncGetAttribute, "", int *value, int attribute, void *function)              \
    X(cuFuncSetAttribute, "", void *function, int attribute, int value)               \
    X(cuLaunchKernelEx, "", const driver_launch *, void *, void **, void **)          \
    X(cuStreamCreate, "", void **stream, unsigned flags)                              \
    X(cuStreamCreateWithPriority, "", void **stream, unsigned flags, int priority)    \
    X(cuStreamDestroy, "_v2", void *stream)                                           \
    X(cuStreamSynchronize, "", void *stream)                                          \
    X(cuStreamBeginCapture, "_v2", void *stream, int mode)                            \
    X(cuStreamEndCapture, "", void *stream, void **graph)                             \
    X(cuGraphInstantiateWithFlags, "", void **ready, void *graph, uint64_t flags)     \
    X(cuGraphLaunch, "", void *ready, void *stream)                                   \
    X(cuGraphDestroy, "", void *graph)                                                \
    X(cuGraphExecDestroy, "", void *ready)                                            \
    X(cuEventCreate, "", void **event, unsigned flags)                                \
    X(cuEventDestroy, "_v2", void *event)                                             \
    X(cuEventRecord, "", void *event, void *stream)                                   \
    X(cuEventSynchronize, "", void *event)                                            \
    X(cuEventElapsedTime, "", float *milliseconds, void *start, void *end)

typedef struct driver {
#define DRIVER_FIELD(name, suffix, ...) int (*name)(__VA_ARGS__); // NOLINT(*-macro-parentheses)
    DRIVER_FUNCTIONS(DRIVER_FIELD)
#undef DRIVER_FIELD
} driver;

/* The library stays loaded for good, as it has threads of its own. */
bool driver_load(driver *functions, ingle_error *error);
