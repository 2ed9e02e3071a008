/* A folder of files that a target writes anew for each input. */
#pragma once

#include "base/file.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static char folder[] = "/tmp/ingle-fuzz-XXXXXX";

static inline const char *path_of(const char *name) {
    static char path[sizeof folder + 32];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

static inline void remove_folder(void) {
    file_list files;
    file_list_open(folder, &files, NULL);
    for (size_t i = 0; i < files.count; i++)
        unlink(path_of(files.names[i]));
    file_list_close(&files);
    rmdir(folder);
}

static inline void make_folder(void) {
    if (!mkdtemp(folder) || atexit(remove_folder))
        abort();
}

/* With no text, there is no file. */
static inline void write_file(const char *name, const void *text, size_t size) {
    unlink(path_of(name));
    if (!size)
        return;
    FILE *file = fopen(path_of(name), "wb");
    assert(file);
    fwrite(text, 1, size, file);
    fclose(file);
}
