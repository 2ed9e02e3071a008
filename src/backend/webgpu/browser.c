/* The driver for a browser's WebGPU. web/engine/webgpu.js does the work, and knows buffers, kernels
 * and calls by numbers, which stand here in place of pointers. */
#include "backend/webgpu/webgpu.h"

#if defined(__wasm__)
#include "base/memory.h"

typedef struct device_facts {
    uint64_t memory_bytes, binding_bytes, shared_bytes, subgroup, f16, software;
} device_facts;

_Static_assert(sizeof(gpu_range) == 24 && sizeof(gpu_read) == 32 && GPU_MAX_ARGUMENT_BYTES == 128,
               "webgpu.js reads these");

#define IMPORTED(name) __attribute__((import_module("gpu"), import_name(#name)))
/* `open` and `submit` only begin their work. `wait` returns to the browser until that is done. */
IMPORTED(open) int js_open(bool baseline);
IMPORTED(submit) void js_submit(int device, const gpu_read *reads, size_t count);
IMPORTED(wait) void js_wait(void);
/* False if there is no adapter. */
IMPORTED(describe) bool js_describe(int device, char *name, size_t size, device_facts *facts);
/* 0 if there has been none, and 2 for lack of memory. */
IMPORTED(failure) int js_failure(int device, char *message, size_t size);
IMPORTED(buffer) gpu_buffer *js_buffer(int device, double bytes);
IMPORTED(write)
void js_write(int device, gpu_buffer *target, double offset, const void *data, size_t bytes);
IMPORTED(kernel)
gpu_kernel *js_kernel(int device, const char *name, const char *source, uint32_t binding_count,
                      uint32_t writes);
IMPORTED(call)
gpu_call *js_call(int device, gpu_kernel *kernel, const void *arguments, const gpu_range *ranges);
IMPORTED(launch) void js_launch(int device, gpu_call *call, uint32_t x, uint32_t y, uint32_t z);
IMPORTED(close) void js_close(int device);

typedef struct browser_driver {
    gpu_driver base;
    int device;
    webgpu_features features;
} browser_driver;

static int device_of(gpu_driver *self) {
    return ((browser_driver *)self)->device;
}

static void collect_failure(gpu_driver *self) {
    char message[800];
    int kind = js_failure(device_of(self), message, sizeof message);
    if (kind == 2)
        error_write(gpu_failure(self), INGLE_ERROR_MEMORY,
                    "the GPU has run out of memory; choose a smaller or more quantized model, or "
                    "lower the context (%s)",
                    message);
    else if (kind)
        error_write(gpu_failure(self), INGLE_ERROR_DEVICE, "WebGPU failed: %s", message);
}

static void *checked(gpu_driver *self, void *made) {
    if (!made)
        collect_failure(self);
    return made;
}

static gpu_buffer *make_buffer(gpu_driver *self, uint64_t bytes) {
    return gpu_ok(self) ? checked(self, js_buffer(device_of(self), (double)bytes)) : NULL;
}

static void write_buffer(gpu_driver *self, gpu_buffer *target, uint64_t offset, const void *data,
                         size_t bytes) {
    if (gpu_ok(self))
        js_write(device_of(self), target, (double)offset, data, bytes);
}

static gpu_kernel *make_kernel(gpu_driver *self, const gpu_kernel_spec *spec) {
    char *source = gpu_ok(self)
                       ? webgpu_source(spec, ((browser_driver *)self)->features, &self->failure)
                       : NULL;
    if (!source)
        return NULL;
    gpu_kernel *made =
        js_kernel(device_of(self), spec->name, source, spec->binding_count, spec->writes);
    free(source);
    return checked(self, made);
}

static gpu_call *make_call(gpu_driver *self, gpu_kernel *kernel, const void *arguments,
                           const gpu_range *ranges) {
    return gpu_ok(self) ? checked(self, js_call(device_of(self), kernel, arguments, ranges)) : NULL;
}

static void launch(gpu_driver *self, gpu_call *call, const uint32_t grid[3]) {
    if (gpu_ok(self))
        js_launch(device_of(self), call, grid[0], grid[1], grid[2]);
}

static void submit(gpu_driver *self, const gpu_read *reads, size_t count) {
    if (gpu_ok(self))
        js_submit(device_of(self), reads, count);
}

static void wait_for_reads(gpu_driver *self, const gpu_read *reads, size_t count) {
    (void)reads, (void)count;
    if (!gpu_ok(self))
        return;
    js_wait();
    collect_failure(self);
}

static void close_driver(gpu_driver *self) {
    js_close(device_of(self));
    free(self);
}

static const gpu_driver_type browser_type = {.buffer = make_buffer,
                                             .write = write_buffer,
                                             .kernel = make_kernel,
                                             .call = make_call,
                                             .launch = launch,
                                             .submit = submit,
                                             .wait = wait_for_reads,
                                             .close = close_driver};

static bool open_device(browser_driver *self, webgpu_request request, webgpu_adapter *adapter,
                        ingle_error *error) {
    *adapter = (webgpu_adapter){.driver = "the browser's"};
    self->device = js_open(request.baseline);
    js_wait();
    collect_failure(&self->base);
    device_facts facts;
    if (!error_pass(&self->base.failure, error))
        return false;
    if (request.index || !js_describe(self->device, adapter->name, sizeof adapter->name, &facts))
        return error_set(error, INGLE_ERROR_NOT_FOUND, "%s",
                         request.index ? "a browser offers only one WebGPU adapter"
                                       : "this browser offers no WebGPU adapter to this page, "
                                         "which must come over HTTPS or from localhost");
    self->base.memory_bytes = facts.memory_bytes;
    self->base.binding_bytes = facts.binding_bytes;
    self->base.shared_bytes = (uint32_t)facts.shared_bytes;
    self->features = (webgpu_features){facts.f16, (uint32_t)facts.subgroup, true};
    adapter->features = self->features;
    adapter->software = facts.software;
    return true;
}

bool webgpu_is_installed(void) {
    return true;
}

gpu_driver *webgpu_driver_open(webgpu_request request, webgpu_adapter *adapter,
                               ingle_error *error) {
    browser_driver *self = mem_array(1, sizeof *self);
    if (!self) {
        (void)error_memory(error);
        return NULL;
    }
    self->base.type = &browser_type;
    if (open_device(self, request, adapter, error))
        return &self->base;
    close_driver(&self->base);
    return NULL;
}
#endif
