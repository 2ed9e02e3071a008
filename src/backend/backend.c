#include "backend/backend.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "base/system.h"
#include "base/thread_pool.h"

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
    return !name || strcmp(name, "auto") == 0 || backend_find(name, error);
}

const char *backend_gpu_name(size_t rank) {
    return rank < COUNT_OF(types) - HOST_TYPES ? types[rank]->name : NULL;
}

backend *backend_open(const char *name, const backend_options *options, ingle_error *error) {
    backend_options settled = *options;
    settled.threads = thread_pool_size_for(options->threads);
    const char *colon = strchr(name, ':');
    settled.variant = colon ? colon + 1 : NULL;
    const backend_type *type = backend_find(name, error);
    backend *device = type ? type->open(&settled, error) : NULL;
    /* This reads several files, so it is no part of `open`, which the quantizer calls for each op.
     */
    if (device && (type == &backend_cpu || type == &backend_reference))
        device->memory_bytes = system_memory_bytes();
    return device;
}

void backend_close(backend *device) {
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
