/* Allocation and checked sizes. Everything here returns NULL or false when memory runs out or a
 * size overflows. Release with free(), but for mem_reserve. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#undef MIN
#undef MAX
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIV_UP(value, unit) (((value) + (unit)-1) / (unit))
#define ROUND_UP(value, unit) (DIV_UP(value, unit) * (unit))

static inline bool size_add(size_t a, size_t b, size_t *sum) {
    return !__builtin_add_overflow(a, b, sum);
}

static inline bool size_multiply(size_t a, size_t b, size_t *product) {
    return !__builtin_mul_overflow(a, b, product);
}

/* Zeroed. A count of 0 still gives a pointer. */
void *mem_array(size_t count, size_t item_bytes);
/* As realloc: new items are not zeroed, and `old` survives a failure. */
void *mem_resize(void *old, size_t count, size_t item_bytes);
void *mem_copy(const void *source, size_t count, size_t item_bytes);
char *mem_string(const char *text);
/* A NUL-terminated copy of exactly `size` bytes. */
char *mem_string_sized(const char *text, size_t size);

/* Makes room for `needed` items in a growing array, given the address of its pointer. */
bool mem_grow(void *array_address, size_t *capacity, size_t needed, size_t item_bytes);
#define MEM_GROW(array, capacity, needed) mem_grow(&(array), &(capacity), needed, sizeof *(array))

/* Zeroed, page-aligned address space that takes memory only as it is touched. `huge` asks for
 * large pages. Release with mem_release and the same size. */
void *mem_reserve(size_t bytes, bool huge);
void mem_release(void *memory, size_t bytes);

/* For tests: lets `count` allocations succeed and fails the next one. Negative turns that off.
 * Returns whether the failure that was last set up has happened. */
bool mem_fail_after(long count);
