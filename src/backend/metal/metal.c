/* The driver for Apple's GPUs. Buffers lie in the memory that the GPU shares with the host, so a
 * write or a read is a copy. Launches are only listed: `submit` encodes them into one command
 * buffer, so that no autorelease pool outlives a call or changes threads. */
#include "backend/metal/runtime.h"
#include "backend/metal/shapes.h"
#include "base/arena.h"
#include "base/buffer.h"
#include "base/memory.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
    CODE_ALIGNMENT = 4,
    SPARE_THREADGROUP_BYTES = 512, /* attend_tile declares a little more than the host allows for */
    SPARE_SHARE = 32,              /* of the working set is for rounding buffers up to pages */
};

struct gpu_buffer {
    object handle;
    char *contents;
};

struct gpu_kernel {
    object pipeline;
    metal_shape shape;
    uint32_t binding_count;
};

struct gpu_call {
    const gpu_kernel *kernel;
    gpu_range ranges[GPU_MAX_BINDINGS];
    uint8_t arguments[GPU_MAX_ARGUMENT_BYTES];
};

typedef struct launch {
    const gpu_call *call;
    metal_size groups;
} launch;

typedef struct metal {
    gpu_driver base;
    apple api;
    object device, queue;
    object library; /* compiled when the first kernel is wanted */
    uint64_t working_set, taken_bytes, page_bytes;
    arena memory;
    object *owned; /* buffers and pipelines */
    size_t owned_count, owned_capacity;
    object running; /* the command buffer that has been committed, or NULL */
    launch *launches;
    size_t launch_count, launch_capacity, call_count;
} metal;

static object open_pool(const metal *self) {
    return apple_new(&self->api, self->api.pool_class);
}

static void *take(metal *self, size_t bytes) {
    void *item = gpu_ok(&self->base) ? arena_array(&self->memory, 1, bytes) : NULL;
    if (item && MEM_GROW(self->owned, self->owned_capacity, self->owned_count + 1))
        return item;
    (void)error_memory(gpu_failure(&self->base));
    return NULL;
}

/* ---- Buffers --------------------------------------------------------------------------------- */

/* Metal would grant more than the working set, and the whole machine would then stall. */
static gpu_buffer *add_buffer(metal *self, const void *pages, uint64_t bytes) {
    const apple *api = &self->api;
    gpu_buffer *made = take(self, sizeof *made);
    if (!made || bytes > self->working_set - self->taken_bytes)
        return NULL;
    object pool = open_pool(self);
    uint64_t shared = APPLE_RESOURCE_STORAGE_MODE_SHARED;
    made->handle = pages ? SEND(api, self->device, new_wrapper, pages, bytes, shared, NULL)
                         : SEND(api, self->device, new_buffer, bytes, shared);
    made->contents = made->handle ? SEND(api, made->handle, contents) : NULL;
    SEND(api, pool, drain);
    if (!made->handle)
        return NULL;
    self->owned[self->owned_count++] = made->handle;
    self->taken_bytes += bytes;
    return made;
}

static gpu_buffer *make_buffer(gpu_driver *base, uint64_t bytes) {
    metal *self = (metal *)base;
    gpu_buffer *made = bytes <= base->binding_bytes ? add_buffer(self, NULL, bytes) : NULL;
    if (!made)
        error_write(gpu_failure(base), INGLE_ERROR_MEMORY,
                    "Metal has no room for a buffer of %s, with %s of its %s in use; lower "
                    "--kv-cache-size, or choose a smaller model",
                    string_bytes(bytes).text, string_bytes(self->taken_bytes).text,
                    string_bytes(self->working_set).text);
    return made;
}

/* Metal wraps only whole pages. Those at the ends are mapped, as part of each is. */
static bool wrap(gpu_driver *base, const void *memory, uint64_t bytes, gpu_range *range) {
    metal *self = (metal *)base;
    uint64_t offset = (uintptr_t)memory % self->page_bytes;
    uint64_t length = ROUND_UP(offset + bytes, self->page_bytes);
    if (offset % CODE_ALIGNMENT || length > base->binding_bytes)
        return false;
    *range = (gpu_range){add_buffer(self, (const char *)memory - offset, length), offset, bytes};
    return range->buffer != NULL;
}

static void write_buffer(gpu_driver *base, gpu_buffer *target, uint64_t offset, const void *data,
                         size_t bytes) {
    if (gpu_ok(base))
        memcpy(target->contents + offset, data, bytes);
}

static void *contents_of(gpu_buffer *source) {
    return source->contents;
}

/* ---- Kernels --------------------------------------------------------------------------------- */

/* The compiler's first error says more than the warnings before it. */
static bool refuse_code(metal *self, const char *what, object fault) {
    const char *said = apple_reason(&self->api, fault), *line = strstr(said, "error:");
    while (line && line > said && line[-1] != '\n')
        line--;
    line = line ? line : said;
    return error_set(gpu_failure(&self->base), INGLE_ERROR_UNSUPPORTED,
                     "Metal cannot compile %s: %.*s", what, (int)strcspn(line, "\n"), line);
}

static bool compile_library(metal *self) {
    const apple *api = &self->api;
    char *source = metal_source();
    if (!source)
        return error_memory(gpu_failure(&self->base));
    object options = apple_new(api, api->options_class), fault = NULL;
    SEND(api, options, set_fast_math, false);
    SEND(api, options, set_language, APPLE_LANGUAGE_VERSION2_4);
    self->library =
        SEND(api, self->device, new_library, apple_string(api, source), options, &fault);
    apple_release(api, options);
    free(source);
    return self->library || refuse_code(self, "the kernels", fault);
}

static bool specialize(metal *self, gpu_kernel *kernel) {
    const apple *api = &self->api;
    const metal_shape *shape = &kernel->shape;
    object values = apple_new(api, api->constants_class), fault = NULL;
    for (uint64_t i = 0; i < METAL_CONSTANTS; i++)
        SEND(api, values, set_constant, &shape->constants[i], APPLE_DATA_TYPE_UINT, i);
    object function =
        SEND(api, self->library, new_function, apple_string(api, shape->function), values, &fault);
    kernel->pipeline = function ? SEND(api, self->device, new_pipeline, function, &fault) : NULL;
    apple_release(api, function);
    apple_release(api, values);
    if (!kernel->pipeline)
        return refuse_code(self, shape->function, fault);
    self->owned[self->owned_count++] = kernel->pipeline;
    return true;
}

/* A dispatch beyond these limits would end the process, or do nothing. */
static bool check_limits(metal *self, const gpu_kernel *kernel) {
    const apple *api = &self->api;
    const metal_shape *shape = &kernel->shape;
    const char *lacks =
        SEND(api, kernel->pipeline, lanes) != METAL_LANES            ? "simdgroups of 32 lanes"
        : SEND(api, kernel->pipeline, thread_limit) < shape->threads ? "enough threads in a group"
        : SEND(api, kernel->pipeline, static_memory) + shape->room_bytes > METAL_THREADGROUP_BYTES
            ? "enough threadgroup memory"
            : NULL;
    return !lacks || error_set(gpu_failure(&self->base), INGLE_ERROR_UNSUPPORTED,
                               "Metal does not give the kernel %s %s", shape->function, lacks);
}

static gpu_kernel *make_kernel(gpu_driver *base, const gpu_kernel_spec *spec) {
    metal *self = (metal *)base;
    gpu_kernel *kernel = take(self, sizeof *kernel);
    if (!kernel)
        return NULL;
    *kernel = (gpu_kernel){NULL, metal_shape_of(spec), spec->binding_count};
    object pool = open_pool(self);
    bool ok = (self->library || compile_library(self)) && specialize(self, kernel) &&
              check_limits(self, kernel);
    SEND(&self->api, pool, drain);
    return ok ? kernel : NULL;
}

/* ---- Steps ----------------------------------------------------------------------------------- */

static bool reserve_launches(metal *self, size_t count) {
    return gpu_ok(&self->base) && (MEM_GROW(self->launches, self->launch_capacity, count) ||
                                   error_memory(gpu_failure(&self->base)));
}

static gpu_call *make_call(gpu_driver *base, gpu_kernel *kernel, const void *arguments,
                           const gpu_range *ranges) {
    metal *self = (metal *)base;
    gpu_call *call = take(self, sizeof *call);
    if (!call || !reserve_launches(self, ++self->call_count))
        return NULL;
    call->kernel = kernel;
    memcpy(call->ranges, ranges, kernel->binding_count * sizeof *ranges);
    memcpy(call->arguments, arguments, sizeof call->arguments);
    return call;
}

static void add_launch(gpu_driver *base, gpu_call *call, const uint32_t grid[3]) {
    metal *self = (metal *)base;
    if (reserve_launches(self, self->launch_count + 1))
        self->launches[self->launch_count++] =
            (launch){call, {(uint64_t)grid[0] * call->kernel->shape.spread, grid[1], grid[2]}};
}

/* The encoder is serial, so each dispatch sees what the last wrote. It keeps what it was told. */
static void encode(const metal *self, object encoder) {
    const apple *api = &self->api;
    gpu_range bound[GPU_MAX_BINDINGS] = {0};
    uint32_t room_bytes = 0;
    for (const launch *each = self->launches; each < self->launches + self->launch_count; each++) {
        const gpu_call *call = each->call;
        const metal_shape *shape = &call->kernel->shape;
        SEND(api, encoder, set_pipeline, call->kernel->pipeline);
        for (uint32_t i = 0; i < call->kernel->binding_count; i++) {
            gpu_range range = call->ranges[i];
            if (range.buffer &&
                (range.buffer != bound[i].buffer || range.offset != bound[i].offset))
                SEND(api, encoder, set_buffer, range.buffer->handle, range.offset, i);
            bound[i] = range;
        }
        SEND(api, encoder, set_bytes, call->arguments, sizeof call->arguments,
             METAL_ARGUMENT_INDEX);
        if (shape->room_bytes != room_bytes)
            SEND(api, encoder, set_room, shape->room_bytes, 0);
        room_bytes = shape->room_bytes;
        SEND(api, encoder, dispatch, each->groups, (metal_size){shape->threads, 1, 1});
    }
    SEND(api, encoder, end_encoding);
}

static void commit(metal *self) {
    const apple *api = &self->api;
    object commands = SEND(api, self->queue, commands);
    object encoder = commands ? SEND(api, commands, encoder) : NULL;
    if (!encoder) {
        error_write(&self->base.failure, INGLE_ERROR_DEVICE, "Metal cannot start a step");
        return;
    }
    encode(self, encoder);
    SEND(api, commands, commit);
    self->running = SEND(api, commands, retain);
}

static void submit(gpu_driver *base, const gpu_read *reads, size_t count) {
    metal *self = (metal *)base;
    (void)reads, (void)count;
    if (gpu_ok(base) && self->launch_count) {
        object pool = open_pool(self);
        commit(self);
        SEND(&self->api, pool, drain);
    }
    self->launch_count = 0;
}

static void wait_for_commands(gpu_driver *base, const gpu_read *reads, size_t count) {
    metal *self = (metal *)base;
    const apple *api = &self->api;
    if (self->running) {
        object pool = open_pool(self);
        SEND(api, self->running, wait);
        if (SEND(api, self->running, status) != APPLE_COMMAND_BUFFER_STATUS_COMPLETED)
            error_write(gpu_failure(base), INGLE_ERROR_DEVICE, "Metal failed in a step: %s",
                        apple_reason(api, SEND(api, self->running, error)));
        apple_release(api, self->running);
        self->running = NULL;
        SEND(api, pool, drain);
    }
    for (size_t i = 0; gpu_ok(base) && i < count; i++)
        memcpy(reads[i].target, reads[i].from.buffer->contents + reads[i].from.offset,
               reads[i].from.bytes);
}

/* ---- The device ------------------------------------------------------------------------------ */

static void close_driver(gpu_driver *base) {
    metal *self = (metal *)base;
    const apple *api = &self->api;
    object pool = open_pool(self);
    for (size_t i = 0; i < self->owned_count; i++)
        apple_release(api, self->owned[i]);
    apple_release(api, self->library);
    apple_release(api, self->queue);
    apple_release(api, self->device);
    SEND(api, pool, drain);
    arena_free(&self->memory);
    free(self->owned);
    free(self->launches);
    free(self);
}

static const gpu_driver_type driver_type = {
    make_buffer, wrap,   write_buffer,      make_kernel,  make_call,
    add_launch,  submit, wait_for_commands, close_driver, .contents = contents_of};

/* Apple7 is the M1's family, and the first to have simdgroup matrices. */
static bool find_device(metal *self, ingle_error *error) {
    const apple *api = &self->api;
    object devices = api->copy_all_devices();
    for (uint64_t i = 0; devices && !self->device && i < SEND(api, devices, count); i++) {
        object device = SEND(api, devices, item, i);
        if (SEND(api, device, supports, APPLE_GPU_FAMILY_APPLE7))
            self->device = SEND(api, device, retain);
    }
    apple_release(api, devices);
    if (!self->device)
        return error_set(error, INGLE_ERROR_NOT_FOUND, "it needs the GPU of an M1 or a later chip");
    if (!(self->queue = SEND(api, self->device, new_queue)))
        return error_set(error, INGLE_ERROR_DEVICE, "it gives no command queue");
    self->page_bytes = (uint64_t)sysconf(_SC_PAGESIZE);
    self->working_set = SEND(api, self->device, working_set);
    self->base.memory_bytes = self->working_set - self->working_set / SPARE_SHARE;
    self->base.binding_bytes = SEND(api, self->device, buffer_limit);
    self->base.shared_bytes = METAL_THREADGROUP_BYTES - SPARE_THREADGROUP_BYTES;
    self->base.unified = self->base.has_watchdog = true;
    return true;
}

static void describe(const metal *self, backend *device) {
    const apple *api = &self->api;
    object pool = open_pool(self);
    const char *name = apple_text(api, SEND(api, self->device, name));
    object version = SEND(api, SEND(api, api->process_class, process), system_version);
    snprintf(device->description, sizeof device->description, "metal (%.48s)", name);
    snprintf(device->identity, sizeof device->identity, "%.64s, macOS %.128s", name,
             apple_text(api, version));
    SEND(api, pool, drain);
}

static metal *open_driver(const char *variant, ingle_error *error) {
    apple api;
    if (variant) {
        error_write(error, INGLE_ERROR_NOT_FOUND, "it has one device, named \"metal\"");
        return NULL;
    }
    if (!apple_load(&api, error))
        return NULL;
    metal *self = mem_array(1, sizeof *self);
    if (!self) {
        (void)error_memory(error);
        return NULL;
    }
    *self = (metal){{&driver_type}, api};
    object pool = open_pool(self);
    bool found = find_device(self, error);
    SEND(&api, pool, drain);
    if (found)
        return self;
    close_driver(&self->base);
    return NULL;
}

static backend *open_metal(const backend_options *options, ingle_error *error) {
    metal *self = open_driver(options->variant, error);
    if (!self) {
        error_write_prefix(error, "cannot use Metal");
        return NULL;
    }
    backend *device = gpu_open(&backend_metal, &self->base, options, error);
    if (device)
        describe(self, device);
    return device;
}

#define GATES "GATE_SILU GATE_GELU GATE_SIGMOID GATE_CLAMPED"
static const backend_features features = {
    .ops = {[OP_EMBED] = "scale stays_mapped",
            [OP_NORM] = "adds scale",
            [OP_MATMUL] = ("bias MATMUL_STORE MATMUL_ADD MATMUL_SWIGLU " GATES),
            [OP_ROPE] = "axes",
            [OP_KV_WRITE] = "sliding_window values_in_keys",
            [OP_ATTEND] = ("sliding_window values_in_keys chunked sinks growth " EVERY_MASK),
            [OP_GATHER] = "recalls",
            [OP_PERMUTE] = "",
            [OP_ADD] = "",
            [OP_LORA] = "",
            [OP_EXPORT] = "",
            [OP_SAMPLE] = "soft_cap",
            [OP_GATE] = GATES,
            [OP_HEADS] = "kept",
            [OP_EXPERTS] = ("sigmoid normalizes router.bias scales groups SHARED_NONE SHARED_PLAIN "
                            "SHARED_GATED bias weighs_input adds " GATES),
            [OP_DELTA_NET] = "",
            [OP_SUPPLY] = "adds",
            [OP_LAYER_NORM] = "",
            [OP_ACTIVATE] = EVERY_ACTIVATION,
            [OP_MERGE] = "averages",
            [OP_INPUT] = "",
            [OP_OUTPUT] = ""},
    .formats = GPU_FORMATS,
};

const backend_type backend_metal = {"metal",
                                    open_metal,
                                    gpu_measure,
                                    gpu_compile,
                                    gpu_submit,
                                    gpu_wait,
                                    gpu_close,
                                    .features = &features,
                                    .needs_self_test = true,
                                    .is_installed = apple_is_installed,
                                    .transfer = gpu_transfer};
