#include "base/memory.h"

#include "ingle.h"

#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

enum { NO_FAILURE = -1, HAS_FAILED = -2 };
static atomic_long countdown = NO_FAILURE;

bool mem_fail_after(long count) {
    return atomic_exchange(&countdown, count < 0 ? NO_FAILURE : count) == HAS_FAILED;
}

static bool must_fail(void) {
    long left = atomic_load_explicit(&countdown, memory_order_relaxed);
    while (left >= 0)
        if (atomic_compare_exchange_weak(&countdown, &left, left ? left - 1 : HAS_FAILED))
            return left == 0;
    return false;
}

void *mem_array(size_t count, size_t item_bytes) {
    size_t bytes;
    if (!size_multiply(count, item_bytes, &bytes) || must_fail())
        return NULL;
    return calloc(bytes ? bytes : 1, 1);
}

void *mem_resize(void *old, size_t count, size_t item_bytes) {
    size_t bytes;
    if (!size_multiply(count, item_bytes, &bytes) || must_fail())
        return NULL;
    return realloc(old, bytes ? bytes : 1);
}

void *mem_copy(const void *source, size_t count, size_t item_bytes) {
    void *copy = mem_resize(NULL, count, item_bytes);
    if (copy && count)
        memcpy(copy, source, count * item_bytes);
    return copy;
}

char *mem_string(const char *text) {
    return mem_string_sized(text, strlen(text));
}

char *mem_string_sized(const char *text, size_t size) {
    char *copy = size < SIZE_MAX ? mem_resize(NULL, size + 1, 1) : NULL;
    if (!copy)
        return NULL;
    if (size)
        memcpy(copy, text, size);
    copy[size] = '\0';
    return copy;
}

bool mem_grow(void *array_address, size_t *capacity, size_t needed, size_t item_bytes) {
    if (needed <= *capacity)
        return true;
    size_t larger = MAX(needed, *capacity + *capacity / 2 + 8);
    void *array;
    memcpy(&array, array_address, sizeof array);
    array = mem_resize(array, larger, item_bytes);
    if (!array)
        return false;
    memcpy(array_address, &array, sizeof array);
    *capacity = larger;
    return true;
}

void *mem_reserve(size_t bytes, bool huge) {
    if (must_fail())
        return NULL;
    void *memory = mmap(NULL, bytes ? bytes : 1, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        return NULL;
#ifdef MADV_HUGEPAGE
    madvise(memory, bytes, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#else
    (void)huge;
#endif
    return memory;
}

void mem_release(void *memory, size_t bytes) {
    if (memory)
        munmap(memory, bytes ? bytes : 1);
}

void ingle_free(void *memory) {
    free(memory);
}
