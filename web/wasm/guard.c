/* Stands in for device/guard.c. A browser has one adapter, and already keeps its driver in another
 * process, so the self-test runs here, once for each instance of the module. A software adapter is
 * spared it, as it would take minutes to compile the kernels. */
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

static void report_stage(void *user, const char *stage) {
    (void)stage;
    int *done = user;
    host_testing((*done)++, SELF_TEST_STAGES);
}

static bool passes_self_test(const char *name, ingle_error *error) {
    static bool has_run;
    static ingle_error fault;
    if (!has_run &&
        !self_test_run(name, (stage_listener){report_stage, &(int){0}}, &(double){0}, &fault))
        error_write_prefix(&fault, "%.64s failed its self-test", name);
    has_run = true;
    return error_pass(&fault, error);
}

backend *guard_open(const char *name, bool is_named, const backend_options *options,
                    bool *has_opened, ingle_error *error) {
    backend *device = backend_open(name, options, error);
    *has_opened = device != NULL;
    if (!device || !device->type->needs_self_test)
        return device;
    if (device->software && !is_named)
        error_write(error, INGLE_ERROR_NOT_FOUND, "%s is a software adapter", name);
    else if (device->software || passes_self_test(name, error))
        return device;
    backend_close(device);
    return NULL;
}
#endif
