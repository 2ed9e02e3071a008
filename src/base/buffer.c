#include "base/buffer.h"

#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

char *buffer_extend(buffer *text, size_t size) {
    if (text->failed || size >= SIZE_MAX - text->size ||
        !MEM_GROW(text->data, text->capacity, text->size + size + 1)) {
        text->failed = true;
        return NULL;
    }
    text->size += size;
    text->data[text->size] = '\0';
    return text->data + text->size - size;
}

void buffer_add(buffer *text, const void *bytes, size_t size) {
    /* The bytes may be the buffer's own, which move when it grows. */
    size_t offset = (uintptr_t)bytes - (uintptr_t)text->data;
    bool is_own = offset < text->size;
    char *room = buffer_extend(text, size);
    if (room && size)
        memcpy(room, is_own ? text->data + offset : bytes, size);
}

void buffer_add_string(buffer *text, const char *string) {
    buffer_add(text, string, strlen(string));
}

void buffer_add_byte(buffer *text, char byte) {
    buffer_add(text, &byte, 1);
}

__attribute__((format(printf, 2, 0))) static void add_arguments(buffer *text, const char *format,
                                                                va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    int size = vsnprintf(NULL, 0, format, again);
    va_end(again);
    text->failed |= size < 0;
    char *room = buffer_extend(text, (size_t)size);
    if (room)
        vsnprintf(room, (size_t)size + 1, format, arguments);
}

void buffer_add_format(buffer *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    add_arguments(text, format, arguments);
    va_end(arguments);
}

void buffer_truncate(buffer *text, size_t size) {
    if (size < text->size) {
        text->size = size;
        text->data[size] = '\0';
    }
}

void buffer_drop_front(buffer *text, size_t size) {
    size = MIN(size, text->size);
    if (size) {
        text->size -= size;
        memmove(text->data, text->data + size, text->size + 1);
    }
}

const char *buffer_string(const buffer *text) {
    return text->data ? text->data : "";
}

char *buffer_take(buffer *text) {
    char *data = NULL;
    if (buffer_extend(text, 0)) {
        data = text->data;
        text->data = NULL;
    }
    buffer_free(text);
    return data;
}

void buffer_free(buffer *text) {
    free(text->data);
    *text = (buffer){0};
}

char *string_format(const char *format, ...) {
    buffer text = {0};
    va_list arguments;
    va_start(arguments, format);
    add_arguments(&text, format, arguments);
    va_end(arguments);
    return buffer_take(&text);
}

bool string_starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool string_ends_with(const char *text, const char *suffix) {
    size_t size = strlen(text), suffix_size = strlen(suffix);
    return size >= suffix_size && strcmp(text + size - suffix_size, suffix) == 0;
}

short_string string_bytes(uint64_t bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB", "EB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 999.5; unit++)
        value /= 1000;
    short_string result;
    snprintf(result.text, sizeof result.text, "%.*f %s", unit && value < 99.95 ? 1 : 0, value,
             units[unit]);
    return result;
}
