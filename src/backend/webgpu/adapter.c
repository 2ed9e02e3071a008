/* Chooses one of wgpu-native's adapters, and opens a device on it. */
#include "backend/webgpu/native.h"

#include "base/memory.h"
#include "base/system.h"

#include <ctype.h>
#include <stdio.h>

enum { MAX_ADAPTERS = 64, LEAST_SUBGROUP = 4 };

#define UNKNOWN_CARD_BYTES ((uint64_t)4 << 30)

#define STRING(text) (int)((text).data ? (text).length : 0), (text).data ? (text).data : ""

/* The library's messages run over many indented lines, and the cause comes last. */
static void report(native *self, ingle_status status, const char *what, wgpu_string message) {
    char line[400];
    size_t length = 0;
    for (size_t i = 0; message.data && i < message.length && length + 1 < sizeof line; i++)
        if (isgraph((unsigned char)message.data[i]))
            line[length++] = message.data[i];
        else if (length && line[length - 1] != ' ')
            line[length++] = ' ';
    error_write(native_failure(self), status, "%s: %.*s", what, (int)length, line);
}

static void on_error(void *const *device, uint32_t type, wgpu_string message, void *self,
                     void *unused) {
    (void)device, (void)unused;
    if (type == WGPU_OUT_OF_MEMORY)
        report(self, INGLE_ERROR_MEMORY, "the GPU is out of memory; lower --memory-utilization",
               message);
    else
        report(self, INGLE_ERROR_DEVICE, "WebGPU failed", message);
}

static void on_loss(void *const *device, uint32_t reason, wgpu_string message, void *self,
                    void *unused) {
    (void)device, (void)reason, (void)unused;
    report(self, INGLE_ERROR_DEVICE, "the GPU was lost", message);
}

static void on_device(uint32_t status, void *device, wgpu_string message, void *driver,
                      void *unused) {
    (void)unused;
    native *self = driver;
    if (status == WGPU_SUCCESS)
        self->device = native_hold(self, device, self->api.DeviceRelease);
    else
        report(self, INGLE_ERROR_DEVICE, "the adapter gave no device", message);
}

/* Cards come first, and software last. */
static int rank_of(const wgpu *api, void *adapter) {
    wgpu_adapter_info info = {0};
    api->AdapterGetInfo(adapter, &info);
    uint32_t type = info.type;
    api->AdapterInfoFreeMembers(info);
    return type == WGPU_DISCRETE ? 0 : type == WGPU_INTEGRATED ? 1 : type == WGPU_SOFTWARE ? 3 : 2;
}

static void *choose_adapter(native *self, int32_t index) {
    const wgpu *api = &self->api;
    wgpu_instance_extras extras = {{NULL, WGPU_INSTANCE_EXTRAS}, WGPU_PRIMARY_BACKENDS};
    void *instance = native_hold(self, api->CreateInstance(&(wgpu_instance_descriptor){&extras}),
                                 api->InstanceRelease);
    size_t count = instance ? api->InstanceEnumerateAdapters(instance, NULL, NULL) : 0;
    void *adapters[MAX_ADAPTERS], *chosen = NULL;
    count = count && count <= MAX_ADAPTERS
                ? api->InstanceEnumerateAdapters(instance, NULL, adapters)
                : 0;
    for (int rank = 0, place = 0; rank < 4; rank++)
        for (size_t i = 0; i < count; i++)
            if (rank_of(api, adapters[i]) == rank && place++ == index)
                chosen = adapters[i];
    for (size_t i = 0; i < count; i++)
        if (adapters[i] != chosen)
            api->AdapterRelease(adapters[i]);
    if (chosen)
        return native_hold(self, chosen, api->AdapterRelease);
    if (count)
        error_write(gpu_failure(&self->base), INGLE_ERROR_NOT_FOUND,
                    "there is no adapter %d, as the last is %zu", index, count - 1);
    else
        error_write(gpu_failure(&self->base), INGLE_ERROR_NOT_FOUND,
                    "there is no adapter; install the GPU's Vulkan driver, and Vulkan's loader");
    return NULL;
}

/* The library answers before it returns. */
static void open_device(native *self, void *adapter, bool baseline, uint32_t subgroup) {
    const wgpu *api = &self->api;
    uint32_t features[2];
    wgpu_limits limits = {0};
    wgpu_device_descriptor wanted = {
        .features = features,
        .limits =
            !baseline && api->AdapterGetLimits(adapter, &limits) == WGPU_SUCCESS ? &limits : NULL,
        .on_loss = {NULL, WGPU_SPONTANEOUS, (void (*)(void))on_loss, {self}},
        .on_error = {NULL, on_error, {self}}};
    if ((self->features.f16 = !baseline && api->AdapterHasFeature(adapter, WGPU_FEATURE_F16)))
        features[wanted.feature_count++] = WGPU_FEATURE_F16;
    if (!baseline && subgroup >= LEAST_SUBGROUP &&
        api->AdapterHasFeature(adapter, WGPU_FEATURE_SUBGROUP)) {
        features[wanted.feature_count++] = WGPU_FEATURE_SUBGROUP;
        self->features.subgroup = subgroup;
    }
    wgpu_callback callback = {NULL, WGPU_SPONTANEOUS, (void (*)(void))on_device, {self}};
    api->AdapterRequestDevice(adapter, &wanted, callback);
    if (!self->device) {
        report(self, INGLE_ERROR_DEVICE, "the adapter gave no device", (wgpu_string){0});
        return;
    }
    self->queue = native_hold(self, api->DeviceGetQueue(self->device), api->QueueRelease);
    api->DeviceGetLimits(self->device, &limits);
    self->base.binding_bytes = MIN(limits.binding_bytes, limits.buffer_bytes);
    self->base.shared_bytes = limits.shared_bytes;
}

/* A GPU that shares the system's memory may take two thirds of it, as Apple's does. */
static void find_memory(gpu_driver *driver, uint32_t type, uint64_t own) {
    driver->unified = type != WGPU_DISCRETE;
    own = type == WGPU_SOFTWARE ? 0 : own;
    driver->memory_is_free = !driver->unified && own;
    if (driver->unified)
        driver->memory_bytes = MIN(own ? own : UINT64_MAX, system_memory_bytes() / 3 * 2);
    else
        driver->memory_bytes = own ? own : UNKNOWN_CARD_BYTES;
}

static void open_adapter(native *self, void *handle, bool baseline, webgpu_adapter *adapter) {
    wgpu_adapter_info info = {0};
    self->api.AdapterGetInfo(handle, &info);
    vulkan_facts facts = {.least_subgroup = LEAST_SUBGROUP};
    if (info.backend == WGPU_ON_VULKAN)
        facts = vulkan_ask(info.vendor_id, info.device_id);
    open_device(self, handle, baseline, facts.least_subgroup);
    find_memory(&self->base, info.type, facts.free_bytes);
    *adapter = (webgpu_adapter){.software = info.type == WGPU_SOFTWARE, .features = self->features};
    snprintf(adapter->name, sizeof adapter->name, "%.*s", STRING(info.device));
    snprintf(adapter->driver, sizeof adapter->driver, "wgpu-native %08x; %.*s %.*s",
             self->api.GetVersion(), STRING(info.vendor), STRING(info.description));
    self->api.AdapterInfoFreeMembers(info);
}

gpu_driver *webgpu_driver_open(webgpu_request request, webgpu_adapter *adapter,
                               ingle_error *error) {
    native *self = mem_array(1, sizeof *self);
    if (!self) {
        (void)error_memory(error);
        return NULL;
    }
    self->base.type = &native_type;
    void *handle =
        wgpu_load(&self->api, &self->base.failure) ? choose_adapter(self, request.index) : NULL;
    if (handle)
        open_adapter(self, handle, request.baseline, adapter);
    if (error_pass(&self->base.failure, error))
        return &self->base;
    native_type.close(&self->base);
    return NULL;
}
