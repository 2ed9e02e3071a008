#include "backend/cuda/driver.h"

#include "base/library.h"
#include "base/memory.h"

static const library_entry entries[] = {
#define DRIVER_ENTRY(name, suffix, ...) {#name suffix, offsetof(driver, name)},
    DRIVER_FUNCTIONS(DRIVER_ENTRY)
#undef DRIVER_ENTRY
};

bool driver_load(driver *functions, ingle_error *error) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return error_set(error, INGLE_ERROR_NOT_FOUND, "no NVIDIA driver is installed (%s)",
                         dlerror());
    const char *missing = library_bind(library, entries, COUNT_OF(entries), functions);
    return !missing ||
           error_set(error, INGLE_ERROR_UNSUPPORTED,
                     "the NVIDIA driver lacks %s; install release 550 or later", missing);
}
