/* Tables of functions from a library that was opened at run time. */
#pragma once

#include <dlfcn.h>
#include <stddef.h>
#include <string.h>

typedef struct library_entry {
    const char *symbol;
    size_t offset; /* of its pointer in the table */
} library_entry;

/* Returns the first symbol that the library lacks, or NULL. */
static inline const char *library_bind(void *library, const library_entry *entries, size_t count,
                                       void *table) {
    for (const library_entry *entry = entries; entry < entries + count; entry++) {
        void *function = dlsym(library, entry->symbol);
        if (!function)
            return entry->symbol;
        memcpy((char *)table + entry->offset, &function, sizeof function);
    }
    return NULL;
}
