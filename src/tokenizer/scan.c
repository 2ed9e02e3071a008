#include "tokenizer/scan.h"

#include "base/memory.h"
#include "base/utf8.h"

#include <math.h>

enum { MAX_VALUE_BYTES = 1000000 }; /* json-c takes up to 300 times as much memory */

static size_t line_of(const scanner *scan, const char *place) {
    size_t line = 1;
    for (const char *at = scan->start; at < place; at++)
        line += *at == '\n';
    return line;
}

static bool fail(scanner *scan, const char *expected) {
    if (!scan->failed && scan->at == scan->end)
        error_write(scan->error, INGLE_ERROR_FORMAT, "the file is cut short; download it again");
    else if (!scan->failed)
        error_write(scan->error, INGLE_ERROR_FORMAT, "expected %s at line %zu (byte %td)", expected,
                    line_of(scan, scan->at), scan->at - scan->start);
    scan->failed = true;
    return false;
}

char scan_peek(scanner *scan) {
    const char *at = scan->at;
    while (at < scan->end && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t'))
        at++;
    scan->at = at;
    return at < scan->end && !scan->failed ? *at : '\0';
}

static bool take(scanner *scan, char byte) {
    bool found = scan_peek(scan) == byte;
    scan->at += found;
    return found;
}

bool scan_open(scanner *scan, char bracket) {
    scan->just_opened = true;
    return take(scan, bracket) || fail(scan, bracket == '[' ? "an array" : "an object");
}

static bool has_more(scanner *scan, char closer) {
    bool is_first = scan->just_opened;
    scan->just_opened = false;
    if (take(scan, closer) || scan->failed)
        return false;
    return is_first || take(scan, ',') || fail(scan, "a comma or a closing bracket");
}

bool scan_item(scanner *scan) {
    return has_more(scan, ']');
}

bool scan_key(scanner *scan, buffer *spare, slice *key) {
    return has_more(scan, '}') && scan_string(scan, spare, key) &&
           (take(scan, ':') || fail(scan, "a colon"));
}

/* Reads \uXXXX. */
static bool read_code_unit(scanner *scan, uint32_t *unit) {
    char digits[5] = {0};
    if (scan->end - scan->at < 6 || memcmp(scan->at, "\\u", 2) != 0)
        return false;
    memcpy(digits, scan->at + 2, 4);
    if (strspn(digits, "0123456789abcdefABCDEF") < 4)
        return false;
    *unit = (uint32_t)strtoul(digits, NULL, 16);
    scan->at += 6;
    return true;
}

static bool read_escape(scanner *scan, buffer *text) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter =
        scan->end - scan->at > 1 && scan->at[1] ? strchr(letters, scan->at[1]) : NULL;
    if (letter) {
        buffer_add_byte(text, meanings[letter - letters]);
        scan->at += 2;
        return true;
    }
    uint32_t code, low;
    if (!read_code_unit(scan, &code))
        return fail(scan, "an escape sequence");
    if (code >= 0xD800 && code < 0xE000) {
        if (code >= 0xDC00 || !read_code_unit(scan, &low) || low < 0xDC00 || low >= 0xE000)
            return fail(scan, "a whole surrogate pair");
        code = 0x10000 + (code - 0xD800) * 0x400 + (low - 0xDC00);
    }
    char bytes[4];
    buffer_add(text, bytes, (size_t)utf8_encode(code, bytes));
    return true;
}

/* Reads as far as a quote, an escape or a fault. */
static slice read_plain(scanner *scan) {
    const char *start = scan->at, *at = start;
    while (at < scan->end && (uint8_t)*at >= ' ' && *at != '"' && *at != '\\') {
        uint32_t code;
        int length = (uint8_t)*at < 0x80 ? 1 : utf8_decode(at, (size_t)(scan->end - at), &code);
        if (length <= 0)
            break;
        at += length;
    }
    scan->at = at;
    return (slice){start, (size_t)(at - start)};
}

static bool is_at(const scanner *scan, char byte) {
    return scan->at < scan->end && *scan->at == byte;
}

bool scan_string(scanner *scan, buffer *spare, slice *text) {
    if (!take(scan, '"'))
        return fail(scan, "a string");
    *text = read_plain(scan);
    if (is_at(scan, '\\')) {
        buffer_truncate(spare, 0);
        buffer_add(spare, text->data, text->size);
        while (is_at(scan, '\\')) {
            if (!read_escape(scan, spare))
                return false;
            slice plain = read_plain(scan);
            buffer_add(spare, plain.data, plain.size);
        }
        *text = (slice){spare->data, spare->size};
        scan->failed = spare->failed;
        if (scan->failed)
            return error_memory(scan->error);
    }
    if (!is_at(scan, '"'))
        return fail(scan, "UTF-8 text or a closing quote");
    scan->at++;
    return true;
}

bool scan_whole_number(scanner *scan, int32_t *number) {
    char first = scan_peek(scan);
    if (first < '0' || first > '9')
        return fail(scan, "a whole number");
    int64_t value = 0;
    for (; scan->at < scan->end && *scan->at >= '0' && *scan->at <= '9'; scan->at++)
        value = MIN(value * 10 + (*scan->at - '0'), INT32_MAX);
    *number = (int32_t)value;
    return true;
}

static bool is_next(const scanner *scan, const char *bytes) {
    return scan->at < scan->end && *scan->at && strchr(bytes, *scan->at);
}

bool scan_number(scanner *scan, double *number) {
    enum { FAR = 400 };
    bool is_negative = take(scan, '-'), in_fraction = false;
    uint64_t digits = 0;
    int64_t power = 0;
    if (!is_next(scan, "0123456789"))
        return fail(scan, "a number");
    for (; is_next(scan, in_fraction ? "0123456789" : "0123456789."); scan->at++) {
        bool fits = digits < UINT64_MAX / 10;
        if (*scan->at == '.') {
            in_fraction = true;
            continue;
        }
        digits = fits ? 10 * digits + (uint64_t)(*scan->at - '0') : digits;
        power += !fits - in_fraction;
    }
    if (is_next(scan, "eE")) {
        scan->at++;
        int32_t sign = is_next(scan, "-") ? -1 : 1, exponent = 0;
        scan->at += is_next(scan, "+-");
        if (!scan_whole_number(scan, &exponent))
            return false;
        power += (int64_t)sign * exponent;
    }
    double factor = pow(10, (double)MIN(llabs(power), FAR));
    *number =
        (power < 0 ? (double)digits / factor : (double)digits * factor) * (is_negative ? -1 : 1);
    return isfinite(*number) || fail(scan, "a finite number");
}

bool scan_skip(scanner *scan) {
    if (strchr(",]}", scan_peek(scan)))
        return fail(scan, "a value");
    size_t depth = 0;
    for (bool in_string = false; scan->at < scan->end; scan->at++) {
        char byte = *scan->at;
        if (in_string && byte == '\\')
            scan->at += scan->at + 1 < scan->end;
        else if (in_string || byte == '"')
            in_string ^= byte == '"';
        else if (byte == '[' || byte == '{')
            depth++;
        else if (!depth && (byte == ']' || byte == '}' || byte == ','))
            return true;
        else if (byte == ']' || byte == '}')
            depth--;
    }
    return fail(scan, "the end of a value");
}

bool scan_value(scanner *scan, json_object **value) {
    scan_peek(scan);
    const char *start = scan->at;
    if (!scan_skip(scan))
        return false;
    size_t size = (size_t)(scan->at - start);
    if (size > MAX_VALUE_BYTES)
        error_write(scan->error, INGLE_ERROR_LIMIT, "larger than the limit of %s",
                    string_bytes(MAX_VALUE_BYTES).text);
    else if (json_parse(start, size, JSON_STRICT, value, scan->error))
        return true;
    scan->failed = true;
    return error_prefix(scan->error, "in the value that begins at line %zu", line_of(scan, start));
}

bool scan_finish(scanner *scan) {
    scan_peek(scan);
    return !scan->failed && (scan->at == scan->end || fail(scan, "the end of the file"));
}
