#include "base/ranges.h"

#include "base/memory.h"

#if defined(__wasm__)
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LFS_POINTER_BYTES = 1024 }; /* at most */

typedef struct place_record {
    int descriptor;
    uint64_t offset;
} place_record;

static const uint8_t *add_place(ranged_file *file, place_record record) {
    place_record *made = arena_array(&file->places, 1, sizeof *made);
    if (made)
        *made = record;
    return (const uint8_t *)made;
}

bool ranges_open(const char *path, ranged_file *file, ingle_error *error) {
    struct stat status;
    if (stat(path, &status) != 0)
        return error_errno(error, "open", path);
    file_map small = {0};
    if (status.st_size <= LFS_POINTER_BYTES && !file_map_open(path, &small, error))
        return false;
    file_map_close(&small);
    int descriptor = open(path, O_RDONLY);
    if (descriptor < 0)
        return error_errno(error, "open", path);
    *file = (ranged_file){.size = (uint64_t)status.st_size};
    if (!(file->start = add_place(file, (place_record){descriptor})))
        close(descriptor);
    return file->start || error_memory(error);
}

void ranges_close(ranged_file *file) {
    close(((const place_record *)file->start)->descriptor);
    arena_free(&file->places);
}

const uint8_t *ranges_place(ranged_file *file, uint64_t offset) {
    return add_place(file, (place_record){((const place_record *)file->start)->descriptor, offset});
}

/* A file that can no longer be read stops the module, as it would a process that had mapped it. */
const uint8_t *ranges_read(const uint8_t *place, uint64_t offset, size_t size, void *room) {
    const place_record *at = (const place_record *)place;
    if (size && pread(at->descriptor, room, size, (off_t)(at->offset + offset)) != (ssize_t)size)
        abort();
    return room;
}

void ranges_forget(const uint8_t *place, uint64_t offset, uint64_t size) {
    (void)place, (void)offset, (void)size;
}

#else

bool ranges_open(const char *path, ranged_file *file, ingle_error *error) {
    file_map map;
    if (!file_map_open(path, &map, error))
        return false;
    *file = (ranged_file){(const uint8_t *)map.data, map.size};
    return true;
}

void ranges_close(ranged_file *file) {
    file_map_close(&(file_map){(const char *)file->start, (size_t)file->size});
}

const uint8_t *ranges_place(ranged_file *file, uint64_t offset) {
    return file->start + offset;
}

const uint8_t *ranges_read(const uint8_t *place, uint64_t offset, size_t size, void *room) {
    (void)size, (void)room;
    return place + offset;
}

void ranges_forget(const uint8_t *place, uint64_t offset, uint64_t size) {
    if (size)
        file_map_forget(place + offset, (size_t)size);
}
#endif
