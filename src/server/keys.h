/* API keys. Only their digests are kept. A zeroed ring is empty. */
#pragma once

#include "base/error.h"

enum { KEYS_MAX_FILE_BYTES = 1000000, KEYS_MAX_NAME_BYTES = 64 };

typedef struct api_key {
    char name[KEYS_MAX_NAME_BYTES + 1];
    unsigned char digest[32];
} api_key;

typedef struct key_ring {
    api_key *keys;
    size_t count, capacity;
} key_ring;

/* Whitespace around the secret is not part of it. */
bool keys_add(key_ring *ring, const char *name, const char *secret, ingle_error *error);
/* A line is a name and a key, a key alone, a comment that starts with #, or empty. */
bool keys_read_file(key_ring *ring, const char *path, ingle_error *error);
void keys_free(key_ring *ring);

/* NULL unless the secret is a key. The time that this takes tells nothing about the keys. */
const api_key *keys_find(const key_ring *ring, const char *secret);
