#include "backend/backend.h"

#include "backend/split.h"
#include "base/buffer.h"
#include "base/memory.h"
#include "base/system.h"
#include "base/thread_pool.h"

#include <stdatomic.h>

/* The best first. The last two run on the host. */
enum { HOST_TYPES = 2 };
static const backend_type *const types[] = {&backend_cuda, &backend_metal, &backend_webgpu,
                                            &backend_cpu, &backend_reference};

const backend_type *backend_find(const char *name, ingle_error *error) {
    size_t length = strcspn(name, ":");
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (strlen(types[i]->name) == length && string_starts_with(name, types[i]->name) &&
            (!name[length] || types[i] != &backend_reference))
            return types[i];
    buffer names = {0};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        buffer_add_format(&names, ", %s", types[i]->name);
    error_write(error, INGLE_ERROR_ARGUMENT,
                "this build has no device \"%.64s\"; choose one of auto%s", name,
                buffer_string(&names));
    buffer_free(&names);
    return NULL;
}

bool backend_check_name(const char *name, ingle_error *error) {
    if (!name || strcmp(name, "auto") == 0)
        return true;
    char own[96];
    int32_t count = 0, hosts = 0;
    for (const char *list = name; split_next_name(&list, own, sizeof own); count++) {
        if (strcmp(own, "auto") == 0)
            return error_set(error, INGLE_ERROR_ARGUMENT, "auto cannot be one of several devices");
        if (count > 0 && *own >= '0' && *own <= '9')
            return error_set(error, INGLE_ERROR_ARGUMENT,
                             "give each device its whole name, as in cuda:0,cuda:1");
        const backend_type *type = backend_find(own, error);
        if (!type)
            return false;
        hosts += backend_is_host(type);
    }
    if (count >= SPLIT_MAX_DEVICES)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "a model can be split over at most %d devices", SPLIT_MAX_DEVICES - 1);
    return hosts < 2 || hosts == count ||
           error_set(error, INGLE_ERROR_ARGUMENT, "name the CPU once at most beside a GPU");
}

const char *backend_gpu_name(size_t rank) {
    return rank < COUNT_OF(types) - HOST_TYPES ? types[rank]->name : NULL;
}

/* ---- The cap on a GPU's memory --------------------------------------------------------------- */

/* What all of this process's back ends hold of a GPU. */
static _Atomic uint64_t *held_on(const backend *device) {
    static _Atomic uint64_t held[COUNT_OF(types) - HOST_TYPES][SPLIT_MAX_DEVICES];
    for (size_t i = 0; i < COUNT_OF(held); i++)
        if (device->type == types[i])
            return &held[i][device->adapter % SPLIT_MAX_DEVICES];
    return NULL;
}

bool backend_hold(backend *device, uint64_t bytes, ingle_error *error) {
    _Atomic uint64_t *held = held_on(device);
    if (!held)
        return true;
    device->held_bytes += bytes;
    uint64_t all = device->context_bytes + atomic_fetch_add(held, bytes) + bytes;
    return !device->memory_cap || all <= device->memory_cap ||
           error_set(error, INGLE_ERROR_MEMORY,
                     "that would take %s of %s with what is already loaded, but --gpu-memory is %s",
                     string_bytes(all).text, device->description,
                     string_bytes(device->memory_cap).text);
}

static bool heed_cap(backend *device, uint64_t cap, ingle_error *error) {
    uint64_t drivers = device->context_bytes + device->instance_bytes;
    device->memory_cap = cap;
    (void)backend_hold(device, device->instance_bytes, NULL);
    if (!cap)
        return true;
    if (cap <= drivers)
        return error_set(error, INGLE_ERROR_MEMORY,
                         "--gpu-memory is %s, but the driver of %s takes %s by itself",
                         string_bytes(cap).text, device->description, string_bytes(drivers).text);
    uint64_t taken = device->context_bytes + *held_on(device);
    uint64_t left = cap > taken ? cap - taken : 1; /* 0 would mean that it is not known */
    if (left < device->memory_bytes) {
        device->memory_bytes = left;
        device->is_capped = device->memory_is_free = true;
    }
    return true;
}

/* ---- Opening --------------------------------------------------------------------------------- */

backend *backend_open(const char *name, const backend_options *options, ingle_error *error) {
    backend_options settled = *options;
    settled.threads = thread_pool_size_for(options->threads);
    const char *colon = strchr(name, ':');
    settled.variant = colon ? colon + 1 : NULL;
    const backend_type *type = backend_find(name, error);
    backend *device = type ? type->open(&settled, error) : NULL;
    if (!device)
        return NULL;
    /* This reads several files, so it is no part of `open`, which the quantizer calls for each op.
     */
    if (backend_is_host(type)) {
        device->memory_bytes = system_memory_bytes();
        return device;
    }
    device->adapter = colon ? (int32_t)strtoul(colon + 1, NULL, 10) : 0;
    if (heed_cap(device, options->memory_cap, error))
        return device;
    backend_close(device);
    return NULL;
}

void backend_close(backend *device) {
    if (device && device->held_bytes)
        *held_on(device) -= device->held_bytes;
    if (device)
        device->type->close(device);
}

backend backend_on_host(const backend_type *type, double flops) {
    return (backend){
        .type = type,
        .advice = {
            .tokens = 512, .sequences = 64, .contexts = 256, .cache_share = 0.5, .flops = flops}};
}

bool backend_wait_on_host(void *device, step *batch, ingle_error *error) {
    (void)device, (void)batch, (void)error;
    return true;
}
