/* A file that stays mapped while another program may overwrite or truncate it. Reading the map
 * never crashes, but what was read counts only if mapping_check succeeds afterwards. Any thread may
 * call these. WebAssembly has only the last. */
#pragma once

#include "base/file.h"

typedef struct mapping mapping;

/* Refuses what file_open_regular does. `bytes` is valid until the mapping is closed. */
mapping *mapping_open(const char *path, file_map *bytes, ingle_error *error);
void mapping_close(mapping *self);
/* The descriptor, which stays its own. */
int mapping_file(const mapping *self);

/* Fails, with INGLE_ERROR_IO and for good, if any byte may have changed since the file was opened.
 * To rename, replace, link, remove, touch or chmod it changes none. Takes two system calls. */
bool mapping_check(mapping *self, ingle_error *error);

/* Gives back the memory behind part of a map. It can still be read, from the file. */
void mapping_forget(const void *data, size_t size);

/* For a thread that will read maps, and may have been started with its signals blocked. */
#if defined(__wasm__)
static inline void mapping_prepare_thread(void) {
}
#else
void mapping_prepare_thread(void);
#endif
