/* The driver's table over wgpu-native. A step is one pass and one submission. */
#include "backend/webgpu/native.h"

#include "base/memory.h"

enum { ARGUMENT_SPACING = 256, ARGUMENTS_EACH = 256, LEAST_READABLE_BYTES = 1 << 16 };

struct gpu_kernel {
    gpu_kernel_spec spec;
    void *group_layout, *layout, *pipeline;
    ingle_error failure;
};

struct gpu_call {
    const gpu_kernel *kernel;
    void *group;
};

/* The library reports an error on the thread that caused it. */
static _Thread_local gpu_kernel *being_compiled;

ingle_error *native_failure(native *self) {
    if (being_compiled)
        return being_compiled->failure.status == INGLE_OK ? &being_compiled->failure : NULL;
    return gpu_failure(&self->base);
}

void *native_hold(native *self, void *handle, void (*release)(void *)) {
    if (handle && MEM_GROW(self->held, self->held_capacity, self->held_count + 1)) {
        self->held[self->held_count++] = (native_handle){handle, release};
    } else {
        (void)error_memory(gpu_failure(&self->base));
        if (handle)
            release(handle);
    }
    return gpu_ok(&self->base) ? handle : NULL;
}

static void *make_object(native *self, size_t bytes) {
    void *object = gpu_ok(&self->base) ? arena_array(&self->memory, 1, bytes) : NULL;
    if (!object)
        (void)error_memory(gpu_failure(&self->base));
    return object;
}

/* ---- Buffers --------------------------------------------------------------------------------- */

static void *make_buffer(native *self, uint64_t usage, uint64_t bytes) {
    wgpu_buffer_descriptor wanted = {.usage = usage | WGPU_USE_COPY_TARGET, .size = bytes};
    return self->api.DeviceCreateBuffer(self->device, &wanted);
}

static gpu_buffer *native_buffer(gpu_driver *base, uint64_t bytes) {
    native *self = (native *)base;
    if (!gpu_ok(base))
        return NULL;
    return native_hold(self, make_buffer(self, WGPU_USE_STORAGE | WGPU_USE_COPY_SOURCE, bytes),
                       self->api.BufferRelease);
}

static void native_write(gpu_driver *base, gpu_buffer *target, uint64_t offset, const void *data,
                         size_t bytes) {
    native *self = (native *)base;
    if (gpu_ok(base) && bytes)
        self->api.QueueWriteBuffer(self->queue, target, offset, data, bytes);
}

/* ---- Kernels --------------------------------------------------------------------------------- */

static void *make_layout(native *self, const gpu_kernel_spec *spec) {
    wgpu_layout_entry entries[1 + GPU_MAX_BINDINGS];
    for (uint32_t i = 0; i <= spec->binding_count; i++)
        entries[i] = (wgpu_layout_entry){NULL, i, WGPU_STAGE_COMPUTE,
                                         .type = i == 0                       ? WGPU_BIND_UNIFORM
                                                 : spec->writes << 1 >> i & 1 ? WGPU_BIND_WRITTEN
                                                                              : WGPU_BIND_READ};
    wgpu_list_descriptor wanted = {.count = 1 + spec->binding_count, .items = entries};
    return native_hold(self, self->api.DeviceCreateBindGroupLayout(self->device, &wanted),
                       self->api.BindGroupLayoutRelease);
}

static gpu_kernel *native_kernel(gpu_driver *base, const gpu_kernel_spec *spec) {
    native *self = (native *)base;
    if (!mem_grow(&self->kernels, &self->kernel_capacity, self->kernel_count + 1, sizeof(void *)))
        (void)error_memory(gpu_failure(base));
    gpu_kernel *kernel = make_object(self, sizeof *kernel);
    if (!kernel || !(kernel->group_layout = make_layout(self, spec)))
        return NULL;
    wgpu_list_descriptor groups = {.count = 1, .items = &kernel->group_layout};
    kernel->spec = *spec;
    kernel->layout = native_hold(self, self->api.DeviceCreatePipelineLayout(self->device, &groups),
                                 self->api.PipelineLayoutRelease);
    return self->kernels[self->kernel_count++] = kernel;
}

/* Without the checks that wgpu adds for strangers' code, which keep loops from being unrolled. */
static void compile_kernel(void *context, int32_t task, int32_t thread) {
    const native *self = context;
    gpu_kernel *kernel = self->kernels[task];
    char *text = webgpu_source(&kernel->spec, self->features, &kernel->failure);
    (void)thread;
    if (!text)
        return;
    being_compiled = kernel;
    wgpu_source source = {{NULL, WGPU_SOURCE_WGSL}, {text, strlen(text)}};
    void *module =
        self->api.DeviceCreateShaderModuleTrusted(self->device, &(wgpu_head){&source}, 0);
    wgpu_pipeline_descriptor wanted = {{0}, kernel->layout, NULL, module, {"main", 4}};
    if (kernel->failure.status == INGLE_OK)
        kernel->pipeline = self->api.DeviceCreateComputePipeline(self->device, &wanted);
    self->api.ShaderModuleRelease(module);
    being_compiled = NULL;
    free(text);
}

/* A driver takes some tenths of a second for each kernel that it has not seen before. */
static void native_compile(gpu_driver *base, thread_pool *workers) {
    native *self = (native *)base;
    if (!gpu_ok(base) || !self->kernel_count)
        return;
    thread_pool_for(workers, (int32_t)self->kernel_count, compile_kernel, self);
    for (size_t i = 0; i < self->kernel_count; i++) {
        const gpu_kernel *kernel = self->kernels[i];
        if (gpu_ok(base) && !error_pass(&kernel->failure, &base->failure))
            error_write_prefix(&base->failure, "cannot compile the kernel \"%s\"",
                               kernel->spec.name);
        native_hold(self, kernel->pipeline, self->api.ComputePipelineRelease);
    }
}

static gpu_call *native_call(gpu_driver *base, gpu_kernel *kernel, const void *arguments,
                             const gpu_range *ranges) {
    native *self = (native *)base;
    uint64_t offset = (uint64_t)(self->argument_count++ % ARGUMENTS_EACH) * ARGUMENT_SPACING;
    if (offset == 0 && gpu_ok(base))
        self->arguments = native_hold(
            self, make_buffer(self, WGPU_USE_UNIFORM, (uint64_t)ARGUMENTS_EACH * ARGUMENT_SPACING),
            self->api.BufferRelease);
    gpu_call *call = make_object(self, sizeof *call);
    if (!call)
        return NULL;
    native_write(base, self->arguments, offset, arguments, GPU_MAX_ARGUMENT_BYTES);
    wgpu_group_entry entries[1 + GPU_MAX_BINDINGS] = {
        {NULL, 0, self->arguments, offset, GPU_MAX_ARGUMENT_BYTES}};
    for (uint32_t i = 0; i < kernel->spec.binding_count; i++)
        entries[1 + i] =
            (wgpu_group_entry){NULL, 1 + i, ranges[i].buffer, ranges[i].offset, ranges[i].bytes};
    wgpu_group_descriptor wanted = {
        {0}, kernel->group_layout, 1 + kernel->spec.binding_count, entries};
    call->kernel = kernel;
    call->group = native_hold(self, self->api.DeviceCreateBindGroup(self->device, &wanted),
                              self->api.BindGroupRelease);
    return call->group ? call : NULL;
}

/* ---- Steps ----------------------------------------------------------------------------------- */

static void native_launch_call(gpu_driver *base, gpu_call *call, const uint32_t grid[3]) {
    native_list *list = &((native *)base)->launches;
    if (MEM_GROW(list->items, list->capacity, list->count + 1))
        list->items[list->count++] = (native_launch){call, {grid[0], grid[1], grid[2]}};
    else
        (void)error_memory(gpu_failure(base));
}

static void *end_commands(const wgpu *api, void *encoder) {
    void *commands = api->CommandEncoderFinish(encoder, NULL);
    api->CommandEncoderRelease(encoder);
    return commands;
}

static void *encode_launches(const native *self) {
    const wgpu *api = &self->api;
    void *encoder = api->DeviceCreateCommandEncoder(self->device, NULL), *pipeline = NULL;
    void *pass = api->CommandEncoderBeginComputePass(encoder, NULL);
    for (size_t i = 0; i < self->launches.count; i++) {
        const native_launch *launch = &self->launches.items[i];
        if (launch->call->kernel->pipeline != pipeline)
            api->ComputePassEncoderSetPipeline(pass, pipeline = launch->call->kernel->pipeline);
        api->ComputePassEncoderSetBindGroup(pass, 0, launch->call->group, 0, NULL);
        api->ComputePassEncoderDispatchWorkgroups(pass, launch->grid[0], launch->grid[1],
                                                  launch->grid[2]);
    }
    api->ComputePassEncoderEnd(pass);
    api->ComputePassEncoderRelease(pass);
    return end_commands(api, encoder);
}

static void *encode_reads(const native *self, const gpu_read *reads, size_t count) {
    void *encoder = self->api.DeviceCreateCommandEncoder(self->device, NULL);
    for (uint64_t i = 0, at = 0; i < count; at += reads[i++].from.bytes)
        self->api.CommandEncoderCopyBufferToBuffer(encoder, reads[i].from.buffer,
                                                   reads[i].from.offset, self->readable, at,
                                                   reads[i].from.bytes);
    return end_commands(&self->api, encoder);
}

static bool repeats(const native *self) {
    bool same = self->launches.count && self->launches.count == self->earlier.count;
    for (size_t i = 0; same && i < self->launches.count; i++) {
        const native_launch *now = &self->launches.items[i], *then = &self->earlier.items[i];
        same = now->call == then->call && memcmp(now->grid, then->grid, sizeof now->grid) == 0;
    }
    return same;
}

static void make_readable(native *self, uint64_t bytes) {
    if (bytes <= self->readable_bytes)
        return;
    if (self->readable)
        self->api.BufferRelease(self->readable);
    self->readable_bytes = MAX(bytes, LEAST_READABLE_BYTES);
    self->readable = make_buffer(self, WGPU_USE_MAP_READ, self->readable_bytes);
}

static void drop_encoded(native *self) {
    if (self->encoded)
        self->api.CommandBufferRelease(self->encoded);
    self->encoded = NULL;
}

static void on_mapped(uint32_t status, wgpu_string message, void *driver, void *done) {
    *(bool *)done = true;
    if (status != WGPU_SUCCESS)
        error_write(gpu_failure(driver), INGLE_ERROR_DEVICE, "cannot read the GPU's results: %.*s",
                    (int)MIN(message.length, 300), message.data ? message.data : "");
}

static void take_reads(native *self, const gpu_read *reads, size_t count, size_t bytes) {
    const char *mapped = self->api.BufferGetConstMappedRange(self->readable, 0, bytes);
    if (!mapped)
        error_write(gpu_failure(&self->base), INGLE_ERROR_DEVICE, "cannot read the GPU's results");
    for (size_t i = 0; mapped && i < count; mapped += reads[i++].from.bytes)
        memcpy(reads[i].target, mapped, (size_t)reads[i].from.bytes);
    self->api.BufferUnmap(self->readable);
}

typedef struct submission {
    native *driver;
    const gpu_read *reads;
    size_t count;
} submission;

static size_t read_bytes(const submission *work) {
    size_t bytes = 0;
    for (size_t i = 0; i < work->count; i++)
        bytes += (size_t)work->reads[i].from.bytes;
    return bytes;
}

/* Encoding takes about as long as a decode step runs. So once a step repeats the last one's
 * launches, they are encoded again for the next while the GPU works. */
static void submit(void *context) {
    const submission *work = context;
    native *self = work->driver;
    gpu_driver *base = &self->base;
    const wgpu *api = &self->api;
    size_t bytes = read_bytes(work);
    if (gpu_ok(base))
        make_readable(self, bytes);
    bool again = repeats(self);
    if (!gpu_ok(base)) {
        self->launches.count = 0;
        return;
    }
    if (!again)
        drop_encoded(self);
    void *commands[] = {self->encoded ? self->encoded : encode_launches(self),
                        encode_reads(self, work->reads, work->count)};
    self->encoded = NULL;
    if (gpu_ok(base)) { /* the library aborts if they are not valid */
        api->QueueSubmit(self->queue, COUNT_OF(commands), commands);
        self->is_running = true;
        self->is_mapped = !bytes;
        wgpu_callback callback = {
            NULL, WGPU_SPONTANEOUS, (void (*)(void))on_mapped, {base, &self->is_mapped}};
        if (bytes)
            api->BufferMapAsync(self->readable, WGPU_MAP_READ, 0, bytes, callback);
        self->encoded = again ? encode_launches(self) : NULL;
    }
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        api->CommandBufferRelease(commands[i]);
    native_list emptied = {self->earlier.items, 0, self->earlier.capacity};
    self->earlier = self->launches;
    self->launches = emptied;
}

static void wait_for_reads(void *context) {
    const submission *work = context;
    native *self = work->driver;
    if (!self->is_running)
        return;
    do
        self->api.DevicePoll(self->device, true, NULL);
    while (!self->is_mapped);
    self->is_running = false;
    size_t bytes = read_bytes(work);
    if (bytes && gpu_ok(&self->base))
        take_reads(self, work->reads, work->count, bytes);
}

static void attempt(void (*part)(void *), submission work) {
    native *self = work.driver;
    if (native_survives(part, &work))
        return;
    self->has_aborted = true;
    self->is_running = false;
    error_write(gpu_failure(&self->base), INGLE_ERROR_DEVICE,
                "the GPU was lost in the middle of a step, as when its driver resets it");
}

static void native_submit(gpu_driver *base, const gpu_read *reads, size_t count) {
    attempt(submit, (submission){(native *)base, reads, count});
}

static void native_wait(gpu_driver *base, const gpu_read *reads, size_t count) {
    attempt(wait_for_reads, (submission){(native *)base, reads, count});
}

static void release_handles(void *driver) {
    native *self = driver;
    drop_encoded(self);
    if (self->readable)
        self->api.BufferRelease(self->readable);
    while (self->held_count--)
        self->held[self->held_count].release(self->held[self->held_count].handle);
}

static void native_close(gpu_driver *base) {
    native *self = (native *)base;
    if (!self->has_aborted)
        (void)native_survives(release_handles, self);
    arena_free(&self->memory);
    free(self->held);
    free(self->kernels);
    free(self->launches.items);
    free(self->earlier.items);
    free(self);
}

const gpu_driver_type native_type = {
    native_buffer,      NULL,          native_write, native_kernel, native_call,
    native_launch_call, native_submit, native_wait,  native_close,  native_compile};
