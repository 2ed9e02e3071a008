#include "base/utf8.h"

#include <string.h>
#include <utf8proc.h>

int utf8_decode(const char *text, size_t size, uint32_t *code) {
    const uint8_t *bytes = (const uint8_t *)text;
    uint8_t lead = bytes[0];
    if (lead < 0x80) {
        *code = lead;
        return 1;
    }
    if (lead < 0xC2 || lead > 0xF4)
        return -1;
    int length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    /* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
    uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    uint32_t value = lead & (0x7Fu >> length);
    for (int at = 1; at < length; at++, low = 0x80, high = 0xBF) {
        if ((size_t)at == size)
            return 0;
        if (bytes[at] < low || bytes[at] > high)
            return -at;
        value = value << 6 | (bytes[at] & 0x3Fu);
    }
    *code = value;
    return length;
}

int utf8_encode(uint32_t code, char bytes[4]) {
    return (int)utf8proc_encode_char((utf8proc_int32_t)code, (utf8proc_uint8_t *)bytes);
}

size_t utf8_valid_size(const char *text, size_t size) {
    size_t at = 0;
    while (at < size) {
        uint32_t code;
        int length = utf8_decode(text + at, size - at, &code);
        if (length <= 0)
            break;
        at += (size_t)length;
    }
    return at;
}

size_t utf8_bom_size(const char *text, size_t size) {
    return size >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
}
