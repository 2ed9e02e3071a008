#include "backend/cuda/card.h"

#include "backend/cuda/images.h"
#include "base/buffer.h"
#include "base/memory.h"
#include "base/system.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum {
    LEAST_MAJOR = 8,
    RESERVED_SHARED_BYTES = 1024, /* that the driver takes for each block */
    STATIC_SHARED_BYTES = 512,    /* at most, in the kernels that also have dynamic memory */
    KERNEL_NAME_BYTES = 64,
    CONTEXT_BYTES = 64 << 20,
    THREAD_BYTES = 2048,
};

bool card_check(card *self, const char *call, int code) {
    if (!code || !card_ok(self))
        return card_ok(self);
    const char *text = NULL;
    self->driver.cuGetErrorString(code, &text);
    bool absent = code == DRIVER_NO_DEVICE || code == DRIVER_IS_A_STUB;
    ingle_status status = absent                         ? INGLE_ERROR_NOT_FOUND
                          : code == DRIVER_OUT_OF_MEMORY ? INGLE_ERROR_MEMORY
                                                         : INGLE_ERROR_DEVICE;
    return error_set(&self->failure, status, "the NVIDIA driver reported \"%s\" (%d) in %s",
                     text ? text : "unknown error", code, call);
}

void card_enter(card *self) {
    card_check(self, "cuCtxPushCurrent", self->driver.cuCtxPushCurrent(self->context));
}

bool card_leave(card *self, ingle_error *error) {
    void *context;
    self->driver.cuCtxPopCurrent(&context);
    if (!card_ok(self) && error)
        *error = self->failure;
    return card_ok(self);
}

/* ---- Holdings -------------------------------------------------------------------------------- */

void *card_hold(card *self, void *handle, int (*release)(void *handle)) {
    if (!handle)
        return NULL;
    if (!MEM_GROW(self->holdings, self->holding_capacity, self->holding_count + 1)) {
        release(handle);
        (void)error_memory(&self->failure);
        return NULL;
    }
    self->holdings[self->holding_count++] = (card_holding){handle, release};
    return handle;
}

void card_release(card *self, void *handle) {
    for (size_t i = 0; handle && i < self->holding_count; i++)
        if (self->holdings[i].handle == handle) {
            self->holdings[i].release(handle);
            self->holdings[i].handle = NULL;
        }
}

void *card_memory(card *self, size_t bytes, const char *purpose) {
    void *memory = NULL;
    size_t free_bytes = 0, total_bytes = 0;
    if (!card_ok(self))
        return NULL;
    int code = self->driver.cuMemAlloc(&memory, MAX(bytes, 1));
    if (code == DRIVER_OUT_OF_MEMORY && !self->driver.cuMemGetInfo(&free_bytes, &total_bytes))
        error_write(&self->failure, INGLE_ERROR_MEMORY,
                    "the %s has no room for %s of %s, as only %s of its %s are free; stop other "
                    "programs on it, lower --memory-utilization, or use --device cpu",
                    self->name, string_bytes(bytes).text, purpose, string_bytes(free_bytes).text,
                    string_bytes(total_bytes).text);
    return card_check(self, "cuMemAlloc", code) ? card_hold(self, memory, self->driver.cuMemFree)
                                                : NULL;
}

void *card_zeros(card *self, size_t bytes, const char *purpose) {
    void *memory = card_memory(self, bytes, purpose);
    CARD_CALL(self, cuMemsetD8Async, memory, 0, bytes, self->stream);
    return memory;
}

void *card_pinned(card *self, size_t bytes) {
    void *memory = NULL;
    CARD_CALL(self, cuMemAllocHost, &memory, MAX(bytes, 1));
    return card_hold(self, memory, self->driver.cuMemFreeHost);
}

void *card_event(card *self) {
    void *event = NULL;
    CARD_CALL(self, cuEventCreate, &event, 0);
    return card_hold(self, event, self->driver.cuEventDestroy);
}

/* ---- Kernels --------------------------------------------------------------------------------- */

int32_t card_shared_bytes(const card *self, int32_t blocks) {
    return self->shared_bytes / blocks - RESERVED_SHARED_BYTES - STATIC_SHARED_BYTES;
}

static int compare_kernels(const void *left, const void *right) {
    return strcmp(((const card_kernel *)left)->name, ((const card_kernel *)right)->name);
}

void *card_find(const card *self, const char *format, ...) {
    char name[KERNEL_NAME_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    const card_kernel *found = bsearch(&(card_kernel){name}, self->kernels, self->kernel_count,
                                       sizeof *found, compare_kernels);
    return found ? found->function : NULL;
}

void card_launch(card *self, void *kernel, card_grid grid, const void *argument) {
    driver_launch_attribute overlap = {DRIVER_LAUNCH_OVERLAPPING, .value = {1}};
    driver_launch launch = {
        .grid = {(uint32_t)grid.blocks, (uint32_t)MAX(grid.rows, 1), 1},
        .block = {(uint32_t)grid.threads, 1, 1},
        .shared_bytes = (uint32_t)grid.shared_bytes,
        .stream = self->stream,
        .attributes = &overlap,
        .attribute_count = self->overlapping && !self->ordered,
    };
    if (!grid.blocks)
        return;
    CARD_CALL(self, cuLaunchKernelEx, &launch, kernel, (void *[]){(void *)argument}, NULL);
    self->ordered = self->even = false;
}

/* Kernels can share a multiprocessor only if they divide its memory alike. */
static void add_kernel(card *self, void *function) {
    card_kernel kernel = {.function = function};
    int static_bytes = 0;
    CARD_CALL(self, cuFuncLoad, function);
    CARD_CALL(self, cuFuncGetName, &kernel.name, function);
    CARD_CALL(self, cuFuncGetAttribute, &static_bytes, DRIVER_FUNCTION_STATIC_SHARED_BYTES,
              function);
    CARD_CALL(self, cuFuncSetAttribute, function, DRIVER_FUNCTION_MAX_SHARED_BYTES,
              self->shared_bytes - RESERVED_SHARED_BYTES - static_bytes);
    CARD_CALL(self, cuFuncSetAttribute, function, DRIVER_FUNCTION_SHARED_PERCENT, 100);
    if (!MEM_GROW(self->kernels, self->kernel_capacity, self->kernel_count + 1))
        (void)error_memory(&self->failure);
    if (card_ok(self))
        self->kernels[self->kernel_count++] = kernel;
}

static void load_image(card *self, const void *image) {
    void *module = NULL;
    unsigned count = 0;
    CARD_CALL(self, cuModuleLoadData, &module, image);
    card_hold(self, module, self->driver.cuModuleUnload);
    CARD_CALL(self, cuModuleGetFunctionCount, &count, module);
    void **functions = mem_array(count, sizeof *functions);
    if (!functions)
        (void)error_memory(&self->failure);
    CARD_CALL(self, cuModuleEnumerateFunctions, functions, count, module);
    for (unsigned i = 0; functions && i < count; i++)
        add_kernel(self, functions[i]);
    free(functions);
}

/* ---- Opening --------------------------------------------------------------------------------- */

static int32_t attribute(card *self, int which) {
    int value = 0;
    CARD_CALL(self, cuDeviceGetAttribute, &value, which, self->device);
    return value;
}

static int32_t at_most(int32_t own, int32_t other) {
    return other ? MIN(own, other) : own;
}

/* No call tells a process what it holds. Most of it is a stack for every thread that can run at
 * once. The rest allows for one further back end, which is opened only to be measured. */
static uint64_t context_bytes(card *self) {
    uint64_t threads = (uint64_t)attribute(self, DRIVER_DEVICE_MULTIPROCESSORS) *
                       (uint64_t)attribute(self, DRIVER_DEVICE_THREADS);
    return CONTEXT_BYTES + threads * THREAD_BYTES;
}

static void identify(card *self, card_disguise disguise) {
    int count = 0;
    CARD_CALL(self, cuInit, 0);
    CARD_CALL(self, cuDriverGetVersion, &self->driver_version);
    CARD_CALL(self, cuDeviceGetCount, &count);
    if (card_ok(self) && disguise.ordinal >= count)
        error_write(&self->failure, INGLE_ERROR_NOT_FOUND,
                    "there is no device \"cuda:%d\", as the driver shows %d card%s",
                    disguise.ordinal, count, count == 1 ? "" : "s");
    CARD_CALL(self, cuDeviceGet, &self->device, disguise.ordinal);
    CARD_CALL(self, cuDeviceGetName, self->name, sizeof self->name - 1, self->device);
    self->major = attribute(self, DRIVER_DEVICE_MAJOR);
    self->minor = attribute(self, DRIVER_DEVICE_MINOR);
    self->integrated = attribute(self, DRIVER_DEVICE_INTEGRATED);
    self->multiprocessors = disguise.multiprocessors
                                ? disguise.multiprocessors
                                : attribute(self, DRIVER_DEVICE_MULTIPROCESSORS);
    self->shared_bytes =
        at_most(attribute(self, DRIVER_DEVICE_SHARED_BYTES), disguise.shared_kib << 10);
    self->hopper = card_is_hopper(self) && !disguise.major;
    self->overlapping = at_most(self->major, disguise.major) >= 9;
    if (card_ok(self) && self->major < LEAST_MAJOR)
        error_write(&self->failure, INGLE_ERROR_UNSUPPORTED,
                    "the %s has compute capability %d.%d, and ingle needs %d.0 or later",
                    self->name, self->major, self->minor, LEAST_MAJOR);
    self->context_bytes = context_bytes(self);
    uint64_t least = self->context_bytes + CARD_INSTANCE_BYTES;
    if (card_ok(self) && disguise.memory_cap && disguise.memory_cap <= least)
        error_write(&self->failure, INGLE_ERROR_MEMORY,
                    "--gpu-memory is %s, but the driver of the %s takes %s by itself",
                    string_bytes(disguise.memory_cap).text, self->name, string_bytes(least).text);
}

bool card_open(card *self, card_disguise disguise, ingle_error *error) {
    if (!driver_load(&self->driver, error))
        return false;
    identify(self, disguise);
    if (card_ok(self) && !cuda_images[0].bytes)
        error_write(&self->failure, INGLE_ERROR_UNSUPPORTED,
                    "this build has no kernels for the %s; build it with nvcc 12.4 or later",
                    self->name);
    CARD_CALL(self, cuDevicePrimaryCtxRetain, &self->context, self->device);
    if (!card_ok(self))
        return error_set(error, self->failure.status, "%s", self->failure.message);
    card_enter(self);
    CARD_CALL(self, cuStreamCreate, &self->stream, DRIVER_STREAM_NON_BLOCKING);
    card_hold(self, self->stream, self->driver.cuStreamDestroy);
    for (const cuda_image *image = cuda_images; image->bytes; image++)
        if (self->hopper || !image->hopper)
            load_image(self, image->bytes);
    if (self->kernels)
        qsort(self->kernels, self->kernel_count, sizeof *self->kernels, compare_kernels);
    size_t free_bytes = 0, total_bytes = 0;
    CARD_CALL(self, cuMemGetInfo, &free_bytes, &total_bytes);
    /* The driver counts the host's file cache as used, though the system would give it up. */
    self->free_bytes = self->integrated ? MIN(system_available_bytes(), total_bytes) : free_bytes;
    if (disguise.memory_cap)
        self->free_bytes = MIN(self->free_bytes, disguise.memory_cap);
    return card_leave(self, error);
}

void card_close(card *self) {
    if (self->context) {
        card_enter(self);
        for (size_t i = self->holding_count; i-- > 0;)
            if (self->holdings[i].handle)
                self->holdings[i].release(self->holdings[i].handle);
        card_leave(self, NULL);
        self->driver.cuDevicePrimaryCtxRelease(self->device);
    }
    free(self->holdings);
    free(self->kernels);
}
