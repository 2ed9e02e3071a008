/* The seam between the host that WebGPU and Metal share and each one's own interface.
 *
 * The host prepares every call of a kernel at load. A step writes one buffer, launches some of
 * those calls, and submits once. A driver's first failure is kept in `failure`; from then on its
 * functions do nothing and return NULL, so the host checks only at the end. Whatever a driver
 * makes lives until it is closed. One thread at a time uses it, though not always the same one. */
#pragma once

#include "backend/backend.h"
#include "base/thread_pool.h"

typedef struct gpu_buffer gpu_buffer;
typedef struct gpu_kernel gpu_kernel;
typedef struct gpu_call gpu_call;

enum {
    GPU_MAX_BINDINGS = 8,
    GPU_MAX_CONSTANTS = 12,
    GPU_MAX_ARGUMENT_BYTES = 128,
    GPU_MAX_GRID = 65535, /* in each direction */
};

/* What a kernel sees as one array. The offset is 0 unless `wrap` made it. */
typedef struct gpu_range {
    gpu_buffer *buffer;
    uint64_t offset, bytes;
} gpu_range;

typedef struct gpu_constant {
    const char *name; /* NULL after the last */
    uint32_t value;
} gpu_constant;

/* One of the kernels of kernels.h, specialized. The host asks for each only once. */
typedef struct gpu_kernel_spec {
    const char *name;
    uint32_t threads; /* in a group, which lie along x; at most 256 */
    uint32_t binding_count;
    uint32_t writes; /* bit i: binding i is written, and its buffer is in no other binding */
    gpu_constant constants[GPU_MAX_CONSTANTS];
} gpu_kernel_spec;

/* Offsets and sizes are multiples of 4. */
typedef struct gpu_read {
    gpu_range from;
    void *target;
} gpu_read;

typedef struct gpu_driver {
    const struct gpu_driver_type *type;
    ingle_error failure;
    uint64_t memory_bytes;  /* that buffers may take in all */
    uint64_t binding_bytes; /* the most in one buffer, and in one range; gpu_open may lower it */
    uint32_t shared_bytes;  /* of a group's own memory; at least 16,384 */
    bool unified;           /* the memory is also the system's */
    bool memory_is_free;    /* as in a back end */
    bool has_watchdog;      /* so a long step is finished a layer at a time */
    bool slices_tiles;      /* its matmul_tile takes SLICES: see kernels.h */
} gpu_driver;

typedef struct gpu_driver_type {
    /* Zeroed. `bytes` is a multiple of 16. */
    gpu_buffer *(*buffer)(gpu_driver *self, uint64_t bytes);
    /* Optional. Lets kernels read part of a file map where it lies, or returns false, which is no
     * failure. The map outlives the driver. */
    bool (*wrap)(gpu_driver *self, const void *memory, uint64_t bytes, gpu_range *range);
    /* Only when nothing has been launched since the last `wait`. Both sizes are multiples of 4.
     */
    void (*write)(gpu_driver *self, gpu_buffer *target, uint64_t offset, const void *data,
                  size_t bytes);
    gpu_kernel *(*kernel)(gpu_driver *self, const gpu_kernel_spec *spec);
    /* Binds a kernel to a copy of its arguments, which are padded with zeros to
     * GPU_MAX_ARGUMENT_BYTES, and to spec.binding_count ranges. */
    gpu_call *(*call)(gpu_driver *self, gpu_kernel *kernel, const void *arguments,
                      const gpu_range *ranges);
    /* Each launch sees all that earlier ones wrote. The grid counts groups, and has no zero. */
    void (*launch)(gpu_driver *self, gpu_call *call, const uint32_t grid[3]);
    /* Starts the writes, the launches and then the reads. The next call is `wait`. */
    void (*submit)(gpu_driver *self, const gpu_read *reads, size_t count);
    /* Takes the same reads, and fills their targets. It is the only function that waits. */
    void (*wait)(gpu_driver *self, const gpu_read *reads, size_t count);
    void (*close)(gpu_driver *self);
    /* Optional. Comes once, after the last call has been made, for a driver that compiles its
     * kernels together. */
    void (*compile)(gpu_driver *self, thread_pool *workers);
    /* Optional. Where any thread may fill a buffer, whenever `write` could. */
    void *(*contents)(gpu_buffer *buffer);
} gpu_driver_type;

/* What weights.c and the kernels take, for backend_features. */
#define GPU_FORMATS                                                                            \
    "f32, f16, bf16, 2-bit affine, 3-bit affine, 4-bit affine, 5-bit affine, 6-bit affine, "   \
    "8-bit affine, mxfp4, mxfp8, nvfp4, scaled-nvfp4, fp8, 4-bit symmetric, 5-bit symmetric, " \
    "8-bit symmetric, IQ4_NL, IQ4_XS, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K"

static inline bool gpu_ok(const gpu_driver *driver) {
    return driver->failure.status == INGLE_OK;
}

/* Where to write a failure: NULL if there has been one already. */
static inline ingle_error *gpu_failure(gpu_driver *driver) {
    return gpu_ok(driver) ? &driver->failure : NULL;
}

/* Loading calls this now and then with no reads, to let staged writes go. */
static inline void gpu_finish(gpu_driver *driver, const gpu_read *reads, size_t count) {
    driver->type->submit(driver, reads, count);
    driver->type->wait(driver, reads, count);
}

/* A back end's `open` ends with this, and then fills in what describes the device. It takes the
 * driver, even if it fails. The other six go into the backend_type as they are. */
backend *gpu_open(const backend_type *type, gpu_driver *driver, const backend_options *options,
                  ingle_error *error);
bool gpu_measure(backend *base, const program *code, const step_limits *limits,
                 backend_needs *needs, ingle_error *error);
bool gpu_compile(backend *base, const program *code, const step_limits *limits, ingle_error *error);
void gpu_submit(void *base, step *batch);
bool gpu_wait(void *base, step *batch, ingle_error *error);
void gpu_close(backend *base);
bool gpu_transfer(void *base, const step_transfer *copy, ingle_error *error);

/* Of a back end that gpu_open made. */
gpu_driver *gpu_driver_of(backend *base);
