/* Stands in for device/guard.c. A browser has one adapter, and already keeps its driver in another
 * process, so each part of the self-test runs here, once for each instance of the module. A
 * software adapter is spared it, as it would take minutes to compile the kernels. */
#if defined(__wasm__)
#include "device/guard.h"

#include "device/self_test.h"

__attribute__((import_module("host"), import_name("testing"))) void host_testing(int done,
                                                                                 int total);

bool gpu_walk_next(gpu_walk *self) {
    bool is_first = !self->name[0];
    *self = (gpu_walk){"webgpu"};
    return is_first;
}

typedef struct progress {
    int done, total;
} progress;

static void report_stage(void *user, const char *stage) {
    (void)stage;
    progress *self = user;
    host_testing(self->done++, self->total);
}

static bool passes_self_test(const char *name, test_scope untried, ingle_error *error) {
    static test_scope tried;
    static ingle_error fault;
    for (int32_t part = 0; part < SCOPE_PARTS; part++) {
        untried.has[part] &= !tried.has[part];
        tried.has[part] |= untried.has[part];
    }
    stage_listener listener = {report_stage, &(progress){0, self_test_stages(&untried)}};
    if (fault.status == INGLE_OK && !self_test_run(name, &untried, listener, &(double){0}, &fault))
        error_write_prefix(&fault, "%.64s failed its self-test", name);
    return error_pass(&fault, error);
}

backend *guard_open(const char *name, bool is_named, const test_scope *needed,
                    const backend_options *options, bool *has_opened, ingle_error *error) {
    backend *device = backend_open(name, options, error);
    *has_opened = device != NULL;
    if (!device || !device->type->needs_self_test)
        return device;
    if (device->software && !is_named)
        error_write(error, INGLE_ERROR_NOT_FOUND, "%s is a software adapter", name);
    else if (device->software || passes_self_test(name, *needed, error))
        return device;
    backend_close(device);
    return NULL;
}
#endif
