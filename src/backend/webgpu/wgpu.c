/* Finds wgpu-native. */
#include "backend/webgpu/wgpu.h"

#include "backend/webgpu/webgpu.h"
#include "base/library.h"
#include "base/memory.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>

#ifdef __APPLE__
#define LIBRARY "libwgpu_native.dylib"
#else
#define LIBRARY "libwgpu_native.so"
#endif

static const library_entry entries[] = {
#define WGPU_ENTRY(result, name, ...) {"wgpu" #name, offsetof(wgpu, name)},
    WGPU_FUNCTIONS(WGPU_ENTRY)
#undef WGPU_ENTRY
};

/* Where `make webgpu` puts it, then where a package would. */
static void *open_usual(void) {
    const char *data = getenv("XDG_DATA_HOME"), *home = getenv("HOME");
    char fetched[PATH_MAX] = "";
    if (data && *data == '/')
        snprintf(fetched, sizeof fetched, "%s/ingle/" LIBRARY, data);
    else if (home && *home == '/')
        snprintf(fetched, sizeof fetched, "%s/.local/share/ingle/" LIBRARY, home);
    const char *places[] = {fetched, "/opt/homebrew/lib/" LIBRARY, LIBRARY};
    void *library = NULL;
    for (size_t i = 0; !library && i < COUNT_OF(places); i++)
        library = *places[i] ? dlopen(places[i], RTLD_NOW | RTLD_LOCAL) : NULL;
    return library;
}

static void *open_library(ingle_error *error) {
    const char *named = getenv("INGLE_WGPU_LIBRARY");
    void *library = !named ? open_usual() : *named ? dlopen(named, RTLD_NOW | RTLD_LOCAL) : NULL;
    if (library)
        return library;
    if (!named)
        error_write(error, INGLE_ERROR_NOT_FOUND,
                    "wgpu-native is not installed; run `make webgpu`, or set INGLE_WGPU_LIBRARY to "
                    "its " LIBRARY);
    else if (!*named)
        error_write(error, INGLE_ERROR_NOT_FOUND,
                    "INGLE_WGPU_LIBRARY is empty, which turns it off");
    else
        error_write(error, INGLE_ERROR_IO, "INGLE_WGPU_LIBRARY names no library: %s", dlerror());
    return NULL;
}

bool webgpu_is_installed(void) {
    ingle_error fault = {0};
    return open_library(&fault) || fault.status != INGLE_ERROR_NOT_FOUND;
}

bool wgpu_load(wgpu *functions, ingle_error *error) {
    void *library = open_library(error);
    if (!library)
        return false;
    const char *missing = library_bind(library, entries, COUNT_OF(entries), functions);
    if (missing)
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "this wgpu-native lacks %s; `make webgpu` fetches release %d", missing,
                         WGPU_RELEASE);
    uint32_t release = functions->GetVersion() >> 24; /* 0 if its builder set none */
    return !release || release == WGPU_RELEASE ||
           error_set(error, INGLE_ERROR_UNSUPPORTED,
                     "this wgpu-native is release %u, and its interface changes with each; `make "
                     "webgpu` fetches release %d",
                     release, WGPU_RELEASE);
}
