#include "server/writer.h"

#include "base/utf8.h"

#include <string.h>

/* Python's splitlines, and so some readers of event streams, end a line at the last three. */
static bool needs_escape(uint32_t code) {
    return code < ' ' || code == '"' || code == '\\' || code == 0x85 || code == 0x2028 ||
           code == 0x2029;
}

void write_escaped(buffer *out, const char *text, size_t size) {
    size_t copied = 0;
    for (size_t at = 0; at < size;) {
        uint32_t code = 0;
        int length = utf8_decode(text + at, size - at, &code);
        if (length > 0 && !needs_escape(code)) {
            at += (size_t)length;
            continue;
        }
        buffer_add(out, text + copied, at - copied);
        if (length <= 0)
            buffer_add_string(out, UTF8_REPLACEMENT);
        else if (code == '"' || code == '\\' || code == '\n')
            buffer_add(out, (char[]){'\\', code == '\n' ? 'n' : (char)code}, 2);
        else
            buffer_add_format(out, "\\u%04x", (unsigned)code);
        copied = at += length > 0 ? (size_t)length : 1;
    }
    if (copied < size)
        buffer_add(out, text + copied, size - copied);
}

void write_text(buffer *out, const char *text, size_t size) {
    buffer_add_byte(out, '"');
    write_escaped(out, text, size);
    buffer_add_byte(out, '"');
}

void write_string(buffer *out, const char *text) {
    if (text)
        write_text(out, text, strlen(text));
    else
        buffer_add_string(out, "null");
}

void write_json(buffer *out, const char *json) {
    out->failed |= !json;
    while (json && *json) {
        size_t size = strcspn(json, "\xC2\xE2"); /* with which those three line ends begin */
        buffer_add(out, json, size);
        json += size;
        size = strnlen(json, *json == '\xC2' ? 2 : 3);
        write_escaped(out, json, size);
        json += size;
    }
}

void write_float(buffer *out, float value) {
    size_t start = out->size;
    buffer_add_format(out, "%.9g", (double)value);
    if (!out->failed && !strpbrk(out->data + start, ".e")) /* or it would be read as an integer */
        buffer_add_string(out, ".0");
}

void write_comma(buffer *items) {
    if (items->size)
        buffer_add_byte(items, ',');
}

void write_moved(buffer *out, buffer *from) {
    buffer_add(out, from->data, from->size);
    out->failed |= from->failed;
    buffer_free(from);
}
