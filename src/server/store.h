/* Responses that later requests can name, in memory and apart for each key. When it is full, the
 * key that holds the most loses the one that it used longest ago. Any thread may use it. */
#pragma once

#include "base/buffer.h"

enum {
    STORE_MIN_ENTRY_BYTES = 16000, /* an entry counts as this at least, which bounds their number */
    STORE_MAX_ENTRY_BYTES = 128000000,
};

typedef struct response_store response_store;

/* NULL if memory runs out. */
response_store *store_new(size_t max_bytes);
/* Waits for the last files to be written. */
void store_free(response_store *self);

/* Reads what the folder holds, and from then on has a thread keep a copy of the store there, within
 * `max_bytes`. Call it before any other thread uses the store. */
bool store_persist(response_store *self, const char *folder, uint64_t max_bytes,
                   ingle_error *error);

/* Takes the bytes of both buffers. What is too large, or finds no memory, is not kept, and
 * gives false. */
bool store_put(response_store *self, uint64_t scope, uint64_t id, buffer *input, buffer *reply);
/* Appends copies. `input` may be NULL. */
bool store_get(response_store *self, uint64_t scope, uint64_t id, buffer *input, buffer *reply);
/* Waits until its file is gone too, if it can be. */
bool store_delete(response_store *self, uint64_t scope, uint64_t id);
/* Deletes all that the scope holds. */
void store_forget(response_store *self, uint64_t scope);
