/* Reading a GGUF header's items in order. Only gguf.c and gguf_values.c use this. */
#pragma once

#include "base/gguf.h"

#define GGUF_DAMAGED ", so the file is damaged; download it again"

/* Where ranges are copied, a call for each item would be slow, so a window is read at a time. */
typedef struct gguf_cursor {
    const ranged_file *file;
    uint64_t at;
    const uint8_t *window;
    uint64_t window_start, window_end;
    void *room;
    bool is_cut; /* more of the file might have served */
    ingle_error *error;
} gguf_cursor;

bool gguf_cursor_open(gguf_cursor *cursor, const ranged_file *file, uint64_t at,
                      ingle_error *error);
void gguf_cursor_close(gguf_cursor *cursor);
/* Whether the header can hold that many more bytes. */
bool gguf_cursor_has(gguf_cursor *cursor, uint64_t bytes);
bool gguf_cursor_take(gguf_cursor *cursor, void *bytes, size_t size);
/* Takes a string's size, and checks that its bytes follow. */
bool gguf_cursor_size(gguf_cursor *cursor, size_t *size);
bool gguf_cursor_string(gguf_cursor *cursor, size_t size, arena *pool, gguf_string *string);
/* Takes what follows a key. */
bool gguf_cursor_value(gguf_cursor *cursor, arena *pool, gguf_value *value);
