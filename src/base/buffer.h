/* A growing string of bytes. A zeroed buffer is empty. Running out of memory sets `failed` and
 * makes later additions do nothing, so callers check once, at the end. */
#pragma once

#include "base/error.h"

typedef struct buffer {
    char *data; /* NUL-terminated; NULL until something is added */
    size_t size;
    size_t capacity;
    bool failed;
} buffer;

/* Lengthens the buffer and returns the new, unset bytes; NULL on failure. */
char *buffer_extend(buffer *text, size_t size);
void buffer_add(buffer *text, const void *bytes, size_t size);
void buffer_add_string(buffer *text, const char *string);
void buffer_add_byte(buffer *text, char byte);
void buffer_add_format(buffer *text, const char *format, ...) PRINTF_LIKE(2);
void buffer_truncate(buffer *text, size_t size);
void buffer_drop_front(buffer *text, size_t size);
/* Never NULL. */
const char *buffer_string(const buffer *text);
/* Hands over the bytes (free) and empties the buffer; NULL if it had failed. */
char *buffer_take(buffer *text);
void buffer_free(buffer *text);

/* A new formatted string (free), or NULL. */
char *string_format(const char *format, ...) PRINTF_LIKE(1);
bool string_starts_with(const char *text, const char *prefix);
bool string_ends_with(const char *text, const char *suffix);

/* A size as people read it, such as "1.4 GB": `printf("%s", string_bytes(n).text)`. */
typedef struct short_string {
    char text[24];
} short_string;
short_string string_bytes(uint64_t bytes);
