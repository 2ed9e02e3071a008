#include "chat/data_url.h"

#include "base/memory.h"
#include "chat/message.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

enum { NO_DIGIT = 64 };

bool data_url_is(const char *text) {
    return strncasecmp(text, "data:", strlen("data:")) == 0;
}

/* Moves past a byte, or an escape such as "%2B". */
static uint8_t take_byte(const char *text, size_t size, size_t *at) {
    const char *next = text + (*at)++;
    if (*next != '%' || size - *at < 2 || !isxdigit((uint8_t)next[1]) ||
        !isxdigit((uint8_t)next[2]))
        return (uint8_t)*next;
    *at += 2;
    return (uint8_t)strtol((char[]){next[1], next[2], '\0'}, NULL, 16);
}

static void list_digits(uint8_t digits[256]) {
    static const char alphabet[] =
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    memset(digits, NO_DIGIT, 256);
    for (int i = 0; i < NO_DIGIT; i++)
        digits[(uint8_t)alphabet[i]] = (uint8_t)i;
    digits['-'] = digits['+'];
    digits['_'] = digits['/'];
}

/* Takes groups of four plain digits, and returns how many there were. */
static size_t read_groups(const uint8_t *digits, const char *text, size_t size, uint8_t *out) {
    const uint8_t *in = (const uint8_t *)text;
    size_t groups = 0;
    for (; groups < size / 4; groups++, in += 4) {
        unsigned a = digits[in[0]], b = digits[in[1]], c = digits[in[2]], d = digits[in[3]];
        if ((a | b | c | d) & NO_DIGIT)
            break;
        *out++ = (uint8_t)(a << 2 | b >> 4);
        *out++ = (uint8_t)(b << 4 | c >> 2);
        *out++ = (uint8_t)(c << 6 | d);
    }
    return groups;
}

bool data_url_read_base64(const char *text, size_t size, buffer *bytes, ingle_error *error) {
    uint8_t digits[256], *out = (uint8_t *)buffer_extend(bytes, size - size / 4);
    if (!out)
        return error_memory(error);
    list_digits(digits);
    uint32_t bits = 0, count = 0;
    for (size_t at = 0; at < size;) {
        size_t groups = count ? 0 : read_groups(digits, text + at, size - at - 1, out);
        at += 4 * groups;
        out += 3 * groups;
        uint8_t byte = take_byte(text, size, &at);
        if (digits[byte] != NO_DIGIT) {
            bits = bits << 6 | digits[byte];
            count += 6;
        } else if (byte == '=') {
            count = 0;
        } else if (!isspace(byte)) {
            return MESSAGE_REFUSE(error, " is not valid base64, at character %zu of its data", at);
        }
        if (count >= 8) {
            count -= 8;
            *out++ = (uint8_t)(bits >> count);
        }
    }
    buffer_truncate(bytes, (size_t)(out - (uint8_t *)bytes->data));
    return true;
}

bool data_url_read(const char *text, size_t size, buffer *bytes, ingle_error *error) {
    const char *comma = memchr(text, ',', size);
    if (!comma)
        return MESSAGE_REFUSE(error, " has a data: URL with no comma; it should begin like "
                                     "\"data:image/png;base64,\"");
    size_t at = (size_t)(comma - text) + 1, word = strlen("base64");
    if (at > word && strncasecmp(comma - word, "base64", word) == 0)
        return data_url_read_base64(text + at, size - at, bytes, error);
    while (at < size)
        buffer_add_byte(bytes, (char)take_byte(text, size, &at));
    return !bytes->failed || error_memory(error);
}
