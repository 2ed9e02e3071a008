/* The input is config.json, a safetensors header and an index, with form feeds between them. A
 * header that does not open with a brace stands for the whole file. What loads is then run. */
#include "running.h"

#include <assert.h>
#include <stdio.h>
#include <unistd.h>

enum { DATA_BYTES = 16384 };

static const char *const names[] = {"config.json", "model.safetensors",
                                    "model.safetensors.index.json"};
static char folder[] = "/tmp/ingle-fuzz-XXXXXX";

static const char *path_of(size_t part) {
    static char path[sizeof folder + 32];
    snprintf(path, sizeof path, "%s/%s", folder, names[part]);
    return path;
}

static void remove_folder(void) {
    for (size_t part = 0; part < COUNT_OF(names); part++)
        unlink(path_of(part));
    rmdir(folder);
}

static void write_part(size_t part, const uint8_t *text, uint64_t size) {
    static const char data[DATA_BYTES];
    unlink(path_of(part));
    if (!size)
        return;
    FILE *file = fopen(path_of(part), "wb");
    assert(file);
    bool is_header = part == 1 && text[0] == '{';
    fwrite(&size, sizeof size, is_header, file);
    fwrite(text, 1, (size_t)size, file);
    fwrite(data, sizeof data, is_header, file);
    fclose(file);
}

int LLVMFuzzerInitialize(int *count, char ***words) {
    (void)count, (void)words;
    if (!mkdtemp(folder))
        abort();
    return atexit(remove_folder);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    for (size_t part = 0, at = 0; part < COUNT_OF(names); part++) {
        const uint8_t *end = memchr(data + at, '\f', size - at);
        size_t length = end ? (size_t)(end - data) - at : size - at;
        write_part(part, data + at, length);
        at += length + (end != NULL);
    }
    open_and_run(folder);
    return 0;
}
