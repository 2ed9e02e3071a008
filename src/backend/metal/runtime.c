#include "backend/metal/runtime.h"

#include <dlfcn.h>
#include <string.h>

/* Elsewhere, the tests put a stand-in on the library path. */
#ifdef __APPLE__
#define LIBRARY(folder, name) folder name
#else
#define LIBRARY(folder, name) name
#endif
#define FRAMEWORK(name) LIBRARY("/System/Library/Frameworks/" name ".framework/", name)
#define RUNTIME LIBRARY("/usr/lib/", "libobjc.A.dylib")

typedef void any_function(void);

bool apple_is_installed(void) {
    return dlopen(RUNTIME, RTLD_LAZY | RTLD_LOCAL) != NULL;
}

static any_function *find(void *library, const char *name) {
    void *address = library ? dlsym(library, name) : NULL;
    any_function *function;
    memcpy(&function, &address, sizeof function);
    return function;
}

bool apple_load(apple *api, ingle_error *error) {
    void *runtime = dlopen(RUNTIME, RTLD_LAZY | RTLD_LOCAL);
    void *foundation = runtime ? dlopen(FRAMEWORK("Foundation"), RTLD_LAZY | RTLD_LOCAL) : NULL;
    void *metal = foundation ? dlopen(FRAMEWORK("Metal"), RTLD_LAZY | RTLD_LOCAL) : NULL;
    any_function *send = find(runtime, "objc_msgSend");
    object (*find_class)(const char *) = (object(*)(const char *))find(runtime, "objc_lookUpClass");
    const void *(*find_selector)(const char *) =
        (const void *(*)(const char *))find(runtime, "sel_registerName");
    /* Unlike MTLCreateSystemDefaultDevice, this works in a program that has no CoreGraphics. */
    api->copy_all_devices = (object(*)(void))find(metal, "MTLCopyAllDevices");
    if (!send || !find_class || !find_selector || !api->copy_all_devices)
        return error_set(error, INGLE_ERROR_NOT_FOUND, "it needs macOS");

#define APPLE_FILL(name, receiver, spelling, ...)          \
    memcpy(&api->name##_message.send, &send, sizeof send); \
    api->name##_message.selector = find_selector(spelling);
    APPLE_MESSAGES(APPLE_FILL)
#undef APPLE_FILL

    api->pool_class = find_class("NSAutoreleasePool");
    api->string_class = find_class("NSString");
    api->process_class = find_class("NSProcessInfo");
    api->options_class = find_class("MTLCompileOptions");
    api->constants_class = find_class("MTLFunctionConstantValues");
    return (api->pool_class && api->string_class && api->process_class && api->options_class &&
            api->constants_class) ||
           error_set(error, INGLE_ERROR_UNSUPPORTED, "this system lacks one of its classes");
}

object apple_new(const apple *api, object class) {
    return SEND(api, SEND(api, class, alloc), init);
}

void apple_release(const apple *api, object owned) {
    if (owned)
        SEND(api, owned, release);
}

object apple_string(const apple *api, const char *text) {
    return SEND(api, api->string_class, string, text, APPLE_UTF8_STRING_ENCODING);
}

const char *apple_text(const apple *api, object string) {
    const char *text = string ? SEND(api, string, text) : NULL;
    return text ? text : "unknown";
}

const char *apple_reason(const apple *api, object error) {
    return apple_text(api, error ? SEND(api, error, description) : NULL);
}
