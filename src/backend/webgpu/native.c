/* The driver's table over wgpu-native. A step is one pass and one submission. */
#include "backend/webgpu/native.h"

#include "base/memory.h"

enum { ARGUMENT_SPACING = 256, ARGUMENTS_EACH = 256, LEAST_READABLE_BYTES = 1 << 16 };

struct gpu_kernel {
    void *pipeline, *layout;
    uint32_t binding_count;
};

struct gpu_call {
    void *pipeline, *group;
};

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

/* Without the checks that wgpu adds for strangers' code, which keep loops from being unrolled. */
static void *make_module(native *self, const gpu_kernel_spec *spec) {
    char *text = webgpu_source(spec, self->features, gpu_failure(&self->base));
    if (!text)
        return NULL;
    wgpu_source source = {{NULL, WGPU_SOURCE_WGSL}, {text, strlen(text)}};
    wgpu_head wanted = {&source, {spec->name, strlen(spec->name)}};
    void *module = self->api.DeviceCreateShaderModuleTrusted(self->device, &wanted, 0);
    free(text);
    return native_hold(self, module, self->api.ShaderModuleRelease);
}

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
    gpu_kernel *kernel = make_object(self, sizeof *kernel);
    if (!kernel)
        return NULL;
    wgpu_pipeline_descriptor wanted = {.module = make_module(self, spec), .entry = {"main", 4}};
    wgpu_list_descriptor groups = {.count = 1, .items = &kernel->layout};
    kernel->binding_count = spec->binding_count;
    if (wanted.module && (kernel->layout = make_layout(self, spec)))
        wanted.layout =
            native_hold(self, self->api.DeviceCreatePipelineLayout(self->device, &groups),
                        self->api.PipelineLayoutRelease);
    if (wanted.layout)
        kernel->pipeline =
            native_hold(self, self->api.DeviceCreateComputePipeline(self->device, &wanted),
                        self->api.ComputePipelineRelease);
    if (kernel->pipeline)
        return kernel;
    error_write_prefix(&base->failure, "cannot compile the kernel \"%s\"", spec->name);
    return NULL;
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
    for (uint32_t i = 0; i < kernel->binding_count; i++)
        entries[1 + i] =
            (wgpu_group_entry){NULL, 1 + i, ranges[i].buffer, ranges[i].offset, ranges[i].bytes};
    wgpu_group_descriptor wanted = {{0}, kernel->layout, 1 + kernel->binding_count, entries};
    call->pipeline = kernel->pipeline;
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
        if (launch->call->pipeline != pipeline)
            api->ComputePassEncoderSetPipeline(pass, pipeline = launch->call->pipeline);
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
    for (size_t i = 0; mapped && i < count; mapped += reads[i++].from.bytes)
        memcpy(reads[i].target, mapped, (size_t)reads[i].from.bytes);
    self->api.BufferUnmap(self->readable);
}

/* Encoding takes about as long as a decode step runs. So once a step repeats the last one's
 * launches, they are encoded again for the next while the GPU works. */
static void native_finish(gpu_driver *base, const gpu_read *reads, size_t count) {
    native *self = (native *)base;
    const wgpu *api = &self->api;
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += (size_t)reads[i].from.bytes;
    if (gpu_ok(base))
        make_readable(self, bytes);
    bool again = repeats(self), mapped = !bytes;
    if (!gpu_ok(base)) {
        self->launches.count = 0;
        return;
    }
    if (!again)
        drop_encoded(self);
    void *commands[] = {self->encoded ? self->encoded : encode_launches(self),
                        encode_reads(self, reads, count)};
    if (gpu_ok(base)) { /* the library ends the process if they are not valid */
        api->QueueSubmit(self->queue, COUNT_OF(commands), commands);
        wgpu_callback callback = {
            NULL, WGPU_SPONTANEOUS, (void (*)(void))on_mapped, {base, &mapped}};
        if (bytes)
            api->BufferMapAsync(self->readable, WGPU_MAP_READ, 0, bytes, callback);
        self->encoded = again ? encode_launches(self) : NULL;
        do
            api->DevicePoll(self->device, true, NULL);
        while (!mapped);
    } else {
        self->encoded = NULL;
    }
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        api->CommandBufferRelease(commands[i]);
    if (bytes && gpu_ok(base))
        take_reads(self, reads, count, bytes);
    native_list emptied = {self->earlier.items, 0, self->earlier.capacity};
    self->earlier = self->launches;
    self->launches = emptied;
}

static void native_close(gpu_driver *base) {
    native *self = (native *)base;
    drop_encoded(self);
    if (self->readable)
        self->api.BufferRelease(self->readable);
    while (self->held_count--)
        self->held[self->held_count].release(self->held[self->held_count].handle);
    arena_free(&self->memory);
    free(self->held);
    free(self->launches.items);
    free(self->earlier.items);
    free(self);
}

const gpu_driver_type native_type = {native_buffer, NULL,        native_write,
                                     native_kernel, native_call, native_launch_call,
                                     native_finish, native_close};
