/* A line of a key file is a name and a key, a key alone, a comment that starts with #, or empty. */
#pragma once

#include "base/buffer.h"
#include "server/keys.h"

enum { KEY_FILE_MAX_BYTES = 1000000, KEY_FILE_MIN_KEY_BYTES = 16 };

/* Adds the keys, and sorts the ring. It changes the text. No message holds a key. */
bool key_file_parse(key_ring *ring, buffer *text, ingle_error *error);
bool key_file_read(key_ring *ring, const char *path, ingle_error *error);
