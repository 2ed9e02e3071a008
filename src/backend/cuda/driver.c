#include "backend/cuda/driver.h"

#include "base/memory.h"

#include <dlfcn.h>
#include <string.h>

static const struct {
    const char *symbol;
    size_t offset;
} entries[] = {
#define DRIVER_ENTRY(name, suffix, ...) {#name suffix, offsetof(driver, name)},
    DRIVER_FUNCTIONS(DRIVER_ENTRY)
#undef DRIVER_ENTRY
};

bool driver_load(driver *functions, ingle_error *error) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return error_set(error, INGLE_ERROR_NOT_FOUND, "no NVIDIA driver is installed (%s)",
                         dlerror());
    for (size_t i = 0; i < COUNT_OF(entries); i++) {
        void *function = dlsym(library, entries[i].symbol);
        if (!function)
            return error_set(error, INGLE_ERROR_UNSUPPORTED,
                             "the NVIDIA driver lacks %s; install release 550 or later",
                             entries[i].symbol);
        memcpy((char *)functions + entries[i].offset, &function, sizeof function);
    }
    return true;
}
