#include "base/arena.h"

#include "base/memory.h"

#include <stdalign.h>
#include <string.h>

enum { FIRST_BLOCK_BYTES = 4096, LARGEST_BLOCK_BYTES = 1 << 20, ALIGNMENT = 16 };

struct arena_block {
    struct arena_block *next;
    size_t used;
    size_t capacity;
    alignas(ALIGNMENT) char data[];
};

static struct arena_block *add_block(arena *pool, size_t bytes) {
    size_t usual = MIN(MAX(pool->total_bytes, FIRST_BLOCK_BYTES), LARGEST_BLOCK_BYTES);
    size_t capacity = MAX(bytes, usual);
    struct arena_block *block = mem_array(1, sizeof *block + capacity);
    if (!block)
        return NULL;
    block->capacity = capacity;
    pool->total_bytes += capacity;
    /* An outsize block goes second, so that the room left in the first is not lost. */
    struct arena_block **place =
        bytes > usual && pool->blocks ? &pool->blocks->next : &pool->blocks;
    block->next = *place;
    *place = block;
    return block;
}

void *arena_array(arena *pool, size_t count, size_t item_bytes) {
    size_t bytes;
    if (!size_multiply(count, item_bytes, &bytes) || bytes > SIZE_MAX / 2)
        return NULL;
    bytes = ROUND_UP(bytes, ALIGNMENT);
    struct arena_block *block = pool->blocks;
    if (!block || block->capacity - block->used < bytes)
        block = add_block(pool, bytes);
    if (!block)
        return NULL;
    block->used += bytes;
    return block->data + block->used - bytes;
}

char *arena_string(arena *pool, const char *text, size_t size) {
    char *copy = size < SIZE_MAX ? arena_array(pool, size + 1, 1) : NULL;
    if (copy && size)
        memcpy(copy, text, size);
    return copy;
}

void arena_free(arena *pool) {
    while (pool->blocks) {
        struct arena_block *next = pool->blocks->next;
        free(pool->blocks);
        pool->blocks = next;
    }
    pool->total_bytes = 0;
}
