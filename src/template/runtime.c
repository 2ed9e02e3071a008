#include "template/runtime.h"

#include <locale.h>
#ifdef __APPLE__
#include <xlocale.h>
#endif

#if defined(__wasm__)
/* There is no longjmp, so the JavaScript around the module throws and catches. */
__attribute__((import_module("host"), import_name("attempt"))) bool
host_attempt(void (*work)(runtime *run, void *task), runtime *run, void *task);
__attribute__((import_module("host"), import_name("escape"))) _Noreturn void host_escape(void);

/* It needs a frame of its own: leaving that is what puts the stack pointer back. */
__attribute__((noinline)) static bool attempt(runtime *run, void (*work)(runtime *run, void *task),
                                              void *task) {
    volatile bool ok = host_attempt(work, run, task);
    return ok;
}

static _Noreturn void leave(__attribute__((unused)) runtime *run) {
    host_escape();
}

#else

static bool attempt(runtime *run, void (*work)(runtime *run, void *task), void *task) {
    if (setjmp(run->escape))
        return false;
    work(run, task);
    return true;
}

static _Noreturn void leave(runtime *run) {
    longjmp(run->escape, 1);
}
#endif

bool runtime_try(runtime *run, void (*work)(runtime *run, void *task), void *task) {
    /* Numbers and dates must not follow the locale of the program that links the library. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return error_memory(run->error);
    locale_t previous = uselocale(plain);
    bool ok = attempt(run, work, task);
    uselocale(previous);
    freelocale(plain);
    return ok;
}

void runtime_escape(runtime *run) {
    if (run->line)
        error_write_prefix(run->error, "line %d", run->line);
    leave(run);
}

void runtime_exceed(runtime *run, int limit, const char *unit) {
    run->fault = INGLE_ERROR_LIMIT;
    runtime_fail(run, "the template exceeds the limit of %d %s", limit, unit);
}

void *runtime_allocate(runtime *run, size_t count, size_t item_bytes) {
    size_t bytes;
    if (!size_multiply(count, item_bytes, &bytes) || bytes > TEMPLATE_MAX_MEMORY_BYTES ||
        bytes + run->memory.total_bytes > TEMPLATE_MAX_MEMORY_BYTES)
        runtime_exceed(run, TEMPLATE_MAX_MEMORY_BYTES, "bytes of memory");
    void *memory = arena_array(&run->memory, count, item_bytes);
    if (!memory) {
        run->fault = INGLE_ERROR_MEMORY;
        runtime_fail(run, "out of memory");
    }
    return memory;
}
