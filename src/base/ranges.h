/* A file that is read a range at a time, in any order and by any thread.
 *
 * As a rule it is mapped, and a place is an address in the map. WebAssembly has no maps and only
 * 4 GB of addresses, so there a place is a handle, and each range is copied when it is asked for.
 */
#pragma once

#include "base/arena.h"
#include "base/file.h"

#if defined(__wasm__)
enum { RANGES_ARE_COPIED = 1 };
#else
enum { RANGES_ARE_COPIED = 0 };
#endif

typedef struct ranged_file {
    const uint8_t *start; /* a place */
    uint64_t size;
    arena places;
    struct mapping *map;
} ranged_file;

/* Refuses a Git LFS pointer. */
bool ranges_open(const char *path, ranged_file *file, ingle_error *error);
void ranges_close(ranged_file *file);

/* Fails if the file has been overwritten or truncated. Call it after reading, and before anything
 * that was made of the bytes is used. */
bool ranges_check(const ranged_file *file, ingle_error *error);

/* Valid until the file is closed. NULL if memory runs out. */
const uint8_t *ranges_place(ranged_file *file, uint64_t offset);

/* The bytes that begin `offset` past a place. `room` holds `size` bytes if ranges are copied, and
 * is otherwise not used. */
const uint8_t *ranges_read(const uint8_t *place, uint64_t offset, size_t size, void *room);

/* Gives back any memory behind a range. It can still be read. */
void ranges_forget(const uint8_t *place, uint64_t offset, uint64_t size);
