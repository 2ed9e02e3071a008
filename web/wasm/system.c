/* What the library expects of an operating system and WASI lacks. It stands in for base/system.c,
 * for the other GPUs' back ends, and for the hub, whose work the JavaScript does. */
#if defined(__wasm__)
#include "base/system.h"

#include "backend/backend.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/model_files.h"
#include "hub/hub.h"

#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { PAGE_BYTES = 1 << 16 };

#define IMPORTED(name) __attribute__((import_module("host"), import_name(name)))
IMPORTED("memoryBytes") double host_memory_bytes(void);
IMPORTED("seconds") double host_seconds(void);
IMPORTED("zoneSeconds") int host_zone_seconds(void);

int system_core_count(void) {
    return 1;
}

uint64_t system_memory_bytes(void) {
    return (uint64_t)host_memory_bytes();
}

uint64_t system_reservable_bytes(void) {
    return UINT64_MAX;
}

uint64_t system_peak_rss_bytes(void) {
    return (uint64_t)__builtin_wasm_memory_size(0) * PAGE_BYTES;
}

double system_seconds(void) {
    return host_seconds();
}

uint64_t system_random(void) {
    uint64_t value = 0;
    getentropy(&value, sizeof value);
    return value;
}

/* wasi-libc knows no time zone, and templates tell the model the date. */
struct tm *localtime_r(const time_t *now, struct tm *local) {
    return gmtime_r(&(time_t){*now + host_zone_seconds()}, local);
}

char *hub_resolve(const char *name, const hub_options *options, ingle_error *error) {
    (void)options;
    return model_files_find(name, "", error);
}

static backend *open_nothing(const backend_options *options, ingle_error *error) {
    (void)options;
    error_write(error, INGLE_ERROR_NOT_FOUND, "a browser has only the devices webgpu and cpu");
    return NULL;
}

const backend_type backend_cuda = {"cuda", open_nothing}, backend_metal = {"metal", open_nothing};

/* Debian builds clang's runtime with a stack protector, and wasi-libc without. */
__attribute__((weak)) uintptr_t __stack_chk_guard = 0x5AFE57AC;
__attribute__((weak)) void __stack_chk_fail(void) {
    abort();
}

/* Weak for the kernels' tests, whose thread pools have members that never turn up. */
__attribute__((weak)) int pthread_refuse(pthread_t *thread, const pthread_attr_t *attributes,
                                         void *(*run)(void *), void *argument) {
    (void)thread, (void)attributes, (void)run, (void)argument;
    return EAGAIN;
}

/* ---- Maps. Unlike malloc's memory, they may pass 2 GB, and cost nothing until touched -------- */

typedef struct spare_pages {
    struct spare_pages *next;
    size_t count;
} spare_pages;

static spare_pages *spares;

static size_t pages_for(size_t bytes) {
    return (size_t)DIV_UP((uint64_t)bytes, PAGE_BYTES);
}

/* Zeroed; or NULL. */
static void *take_pages(size_t count) {
    for (spare_pages **link = &spares, *spare; (spare = *link); link = &spare->next) {
        if (spare->count < count)
            continue;
        if ((spare->count -= count) == 0)
            *link = spare->next;
        return memset((char *)spare + spare->count * PAGE_BYTES, 0, count * PAGE_BYTES);
    }
    size_t first = __builtin_wasm_memory_grow(0, count);
    return first == SIZE_MAX ? NULL : (void *)(first * PAGE_BYTES);
}

void *mmap(void *address, size_t bytes, int protection, int flags, int file, off_t offset) {
    (void)address, (void)protection;
    void *memory = take_pages(pages_for(bytes));
    if (!memory) {
        errno = ENOMEM;
        return MAP_FAILED;
    }
    if (flags & MAP_ANON || pread(file, memory, bytes, offset) == (ssize_t)bytes)
        return memory;
    munmap(memory, bytes);
    return MAP_FAILED;
}

int munmap(void *address, size_t bytes) {
    spare_pages *spare = address;
    *spare = (spare_pages){spares, pages_for(bytes)};
    spares = spare;
    return 0;
}
#endif
