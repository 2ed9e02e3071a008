#include "base/ranges.h"

#include "base/memory.h"

#if defined(__wasm__)
#include <sys/stat.h>
#include <unistd.h>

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
    int descriptor = file_open_regular(path, error);
    if (descriptor < 0)
        return false;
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

/* A browser's files cannot change. */
bool ranges_check(const ranged_file *file, ingle_error *error) {
    (void)file, (void)error;
    return true;
}

#else
#include "base/mapping.h"

bool ranges_open(const char *path, ranged_file *file, ingle_error *error) {
    file_map bytes;
    mapping *map = mapping_open(path, &bytes, error);
    if (map)
        *file = (ranged_file){(const uint8_t *)bytes.data, bytes.size, .map = map};
    return map != NULL;
}

void ranges_close(ranged_file *file) {
    mapping_close(file->map);
}

bool ranges_check(const ranged_file *file, ingle_error *error) {
    return mapping_check(file->map, error);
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
        mapping_forget(place + offset, (size_t)size);
}
#endif
