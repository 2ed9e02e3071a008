/* Files that the build puts into the binary: see cmake/embed.cmake. */
#pragma once

#include <stddef.h>
#include <string.h>

/* A table of these ends with one that has no name. */
typedef struct embedded_file {
    const char *name;
    const char *bytes; /* followed by a NUL */
    size_t size;
} embedded_file;

/* NULL if the table has no such file. */
static inline const embedded_file *embedded_find(const embedded_file *table, const char *name) {
    for (; table->name; table++)
        if (strcmp(table->name, name) == 0)
            return table;
    return NULL;
}
