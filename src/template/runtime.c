#include "template/runtime.h"

#include <locale.h>
#ifdef __APPLE__
#include <xlocale.h>
#endif

static bool attempt(runtime *run, void (*work)(runtime *run, void *task), void *task) {
    if (setjmp(run->escape))
        return false;
    work(run, task);
    return true;
}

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
    longjmp(run->escape, 1);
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
