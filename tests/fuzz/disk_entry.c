/* The input is a file of the disk cache. It may be taken only if it is just what would be written,
 * and never after any one of its bytes has changed. */
#include "engine/disk/entry.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int file_with(const void *bytes, size_t size) {
    static FILE *stream;
    int file = fileno(stream = stream ? stream : tmpfile());
    assert(ftruncate(file, 0) == 0 && pwrite(file, bytes, size, 0) == (ssize_t)size);
    lseek(file, 0, SEEK_SET);
    return file;
}

static bool is_taken(int file, const disk_entry *entry, uint8_t *room, size_t size) {
    return lseek(file, 0, SEEK_SET) == 0 && entry_read(file, entry, room, size);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    disk_entry entry = {.pool = POOL_STATES};
    size_t payload = size > sizeof(entry_header) ? size - sizeof(entry_header) : 0;
    uint8_t *room = malloc(size + 1);
    if (is_taken(file_with(data, size), &entry, room, payload)) {
        entry_header header = entry_header_of(&entry, data + sizeof header, payload);
        assert(memcmp(&header, data, sizeof header) == 0);
    }

    int file = file_with("", 0);
    assert(entry_write(file, &entry, data, size) && is_taken(file, &entry, room, size));
    assert(size == 0 || memcmp(room, data, size) == 0);
    if (size >= 3 && data[2]) {
        off_t at = (off_t)((data[0] | (size_t)data[1] << 8) % (sizeof(entry_header) + size));
        uint8_t byte;
        assert(pread(file, &byte, 1, at) == 1 &&
               pwrite(file, &(uint8_t){byte ^ data[2]}, 1, at) == 1);
        assert(!is_taken(file, &entry, room, size));
    }
    free(room);
    return 0;
}
