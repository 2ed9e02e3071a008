/* Many small allocations that are freed together. A zeroed arena is ready for use. */
#pragma once

#include <stddef.h>

typedef struct arena {
    struct arena_block *blocks;
    size_t total_bytes; /* taken from the system so far */
} arena;

/* Zeroed and aligned for any type; NULL when memory runs out. */
void *arena_array(arena *pool, size_t count, size_t item_bytes);
/* A NUL-terminated copy of exactly `size` bytes. */
char *arena_string(arena *pool, const char *text, size_t size);
void arena_free(arena *pool);
