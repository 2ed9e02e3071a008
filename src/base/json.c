#include "base/json.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/utf8.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

static bool fail_at(const char *text, size_t at, const char *cause, ingle_error *error) {
    size_t line = 1, line_start = 0;
    for (size_t i = 0; i < at; i++)
        if (text[i] == '\n') {
            line++;
            line_start = i + 1;
        }
    return error_set(error, INGLE_ERROR_FORMAT, "invalid JSON at line %zu, column %zu: %s", line,
                     at - line_start + 1, cause);
}

static bool is_digit_at(const char *text, size_t size, size_t at) {
    return at < size && text[at] >= '0' && text[at] <= '9';
}

/* Whether the byte at `at`, outside strings, is a point without a digit on each side, or a zero
 * that leads a number's whole part. */
static bool spoils_number(const char *text, size_t size, size_t at) {
    if (text[at] == '.')
        return !is_digit_at(text, size, at - 1) || !is_digit_at(text, size, at + 1);
    if (text[at] != '0' || !is_digit_at(text, size, at + 1))
        return false;
    size_t start = at - (at && text[at - 1] == '-');
    return start == 0 || !strchr("0123456789.eE+", text[start - 1]);
}

/* Finds what json-c's strict mode lets through. */
static bool check_text(const char *text, size_t size, json_dialect dialect, ingle_error *error) {
    size_t valid = utf8_valid_size(text, size);
    if (valid < size)
        return fail_at(text, valid, "the text is not UTF-8", error);
    bool in_string = false, held_nul = false;
    int depth = 0;
    for (size_t at = 0; at < size; at++) {
        char byte = text[at];
        if (byte == '\0' || (in_string && (uint8_t)byte < 0x20))
            return fail_at(text, at, "a control character must be escaped", error);
        if (in_string && byte == '\\') {
            held_nul |= size - at >= 6 && memcmp(text + at, "\\u0000", 6) == 0;
            at++;
        } else if (byte == '"') {
            in_string = !in_string;
            held_nul &= !in_string;
        } else if (in_string) {
            continue;
        } else if (byte == ':' && held_nul) {
            return fail_at(text, at, "a key must not hold NUL", error);
        } else if (byte == '\'') {
            return fail_at(text, at, "strings take double quotes", error);
        } else if (dialect == JSON_STRICT && (byte == 'N' || byte == 'I')) {
            return fail_at(text, at, "NaN and Infinity are not JSON", error);
        } else if (spoils_number(text, size, at)) {
            return fail_at(text, at, "the number is malformed", error);
        }
        depth += (byte == '[' || byte == '{') - (byte == ']' || byte == '}');
        if (depth > JSON_MAX_DEPTH)
            return error_set(error, INGLE_ERROR_LIMIT, "JSON is nested deeper than the limit of %d",
                             JSON_MAX_DEPTH);
    }
    return true;
}

static bool build_value(const char *text, size_t size, json_object **value, ingle_error *error) {
    json_tokener *parser = json_tokener_new_ex(JSON_MAX_DEPTH + 1);
    if (!parser)
        return error_memory(error);
    json_tokener_set_flags(parser, JSON_TOKENER_STRICT);
    *value = json_tokener_parse_ex(parser, text, (int)size);
    size_t end = json_tokener_get_parse_end(parser);
    if (json_tokener_get_error(parser) == json_tokener_continue) /* a NUL marks the end */
        *value = json_tokener_parse_ex(parser, "", 1);
    enum json_tokener_error status = json_tokener_get_error(parser);
    json_tokener_free(parser);
    return status == json_tokener_success ||
           fail_at(text, MIN(end, size), json_tokener_error_desc(status), error);
}

/* The value of a \uXXXX in valid JSON; 0 for anything else. */
static uint32_t escaped_unit(const char *escape) {
    char digits[5] = {0};
    memcpy(digits, escape + 2, 4);
    return memcmp(escape, "\\u", 2) == 0 ? (uint32_t)strtoul(digits, NULL, 16) : 0;
}

/* json-c turns an escaped U+1D800 to U+1DFFF, and their like in each plane, into U+FFFD. If valid
 * JSON has any, this makes a copy with those in UTF-8. */
static void unescape_misread_pairs(const char *text, size_t size, buffer *copy) {
    enum { PAIR_BYTES = 12 };
    size_t done = 0;
    for (size_t at = 0; at + PAIR_BYTES < size; at += text[at] == '\\' ? 2 : 1) {
        if (text[at] != '\\')
            continue;
        uint32_t high = escaped_unit(text + at) - 0xD800;
        uint32_t low = escaped_unit(text + at + PAIR_BYTES / 2) - 0xDC00;
        uint32_t code = 0x10000 + high * 0x400 + low;
        if (high >= 0x400 || low >= 0x400 || (code & 0xF800) != 0xD800)
            continue;
        char bytes[4];
        buffer_add(copy, text + done, at - done);
        buffer_add(copy, bytes, (size_t)utf8_encode(code, bytes));
        done = at + PAIR_BYTES;
    }
    if (done > 0)
        buffer_add(copy, text + done, size - done);
}

#define FLOAT_SUFFIX "e-00"

static bool exceeds_64_bits(const char *number, size_t size) {
    const char *limit = *number == '-' ? "-9223372036854775808" : "18446744073709551615";
    size_t end = *number == '-';
    while (is_digit_at(number, size, end))
        end++;
    return end == size && size >= strlen(limit) &&
           (size > strlen(limit) || memcmp(number, limit, size) > 0);
}

/* json-c clamps an integer to 64 bits, but keeps the spelling of a float. If valid JSON has such
 * integers, this makes a copy in which they are floats. */
static void disguise_huge_integers(const char *text, size_t size, buffer *copy) {
    size_t done = 0;
    bool in_string = false;
    for (size_t at = 0, end; at < size; at = end) {
        end = at + (text[at] == '\\' ? 2 : 1);
        in_string ^= text[at] == '"';
        if (in_string || (text[at] != '-' && !is_digit_at(text, size, at)))
            continue;
        while (end < size && strchr("0123456789+-.eE", text[end]))
            end++;
        if (!exceeds_64_bits(text + at, end - at))
            continue;
        buffer_add(copy, text + done, end - done);
        buffer_add_string(copy, FLOAT_SUFFIX);
        done = end;
    }
    if (done > 0)
        buffer_add(copy, text + done, size - done);
}

static void restore_huge_integers(json_object *value) {
    if (json_object_is_type(value, json_type_double)) {
        char *spelling = json_object_get_userdata(value);
        char *suffix = spelling ? strstr(spelling, FLOAT_SUFFIX) : NULL;
        if (suffix && !suffix[strlen(FLOAT_SUFFIX)] &&
            exceeds_64_bits(spelling, (size_t)(suffix - spelling)))
            *suffix = '\0';
    } else if (json_object_is_type(value, json_type_object)) {
        json_object_iter member;
        json_object_object_foreachC(value, member) {
            restore_huge_integers(member.val);
        }
    }
    for (size_t i = 0; i < json_length(value); i++)
        restore_huge_integers(json_object_array_get_idx(value, i));
}

/* Parses valid JSON again if json-c has misread any of it. */
static bool mend_value(const char *text, size_t size, json_object **value, ingle_error *error) {
    buffer unescaped = {0}, disguised = {0};
    unescape_misread_pairs(text, size, &unescaped);
    disguise_huge_integers(unescaped.size ? unescaped.data : text,
                           unescaped.size ? unescaped.size : size, &disguised);
    const buffer *copy = disguised.size ? &disguised : &unescaped;
    bool ok = (!unescaped.failed && !disguised.failed) || error_memory(error);
    if (!ok || copy->size) {
        json_object_put(*value);
        *value = NULL;
        ok = ok && build_value(copy->data, copy->size, value, error);
        restore_huge_integers(*value);
    }
    buffer_free(&unescaped);
    buffer_free(&disguised);
    return ok;
}

bool json_parse(const char *text, size_t size, json_dialect dialect, json_object **value,
                ingle_error *error) {
    *value = NULL;
    if (size >= INT_MAX)
        return error_set(error, INGLE_ERROR_LIMIT, "JSON text is limited to 2 GB");
    size_t bom = utf8_bom_size(text, size);
    text += bom;
    size -= bom;
    return check_text(text, size, dialect, error) && build_value(text, size, value, error) &&
           mend_value(text, size, value, error);
}

static bool read_object(const char *path, json_object **object, ingle_error *error) {
    buffer text = {0};
    bool ok = file_read_text(path, JSON_MAX_FILE_BYTES, &text, error) &&
              (json_parse(buffer_string(&text), text.size, JSON_PYTHON, object, error) ||
               error_prefix(error, "%s", path));
    buffer_free(&text);
    if (!ok || json_object_is_type(*object, json_type_object))
        return ok;
    json_object_put(*object);
    *object = NULL;
    return error_set(error, INGLE_ERROR_FORMAT, "%s must hold a JSON object", path);
}

bool json_read_object(const char *folder, const char *name, bool required, json_object **object,
                      ingle_error *error) {
    *object = NULL;
    if (!folder && !required)
        return true;
    char *path = file_join(folder, name);
    if (!path)
        return error_memory(error);
    bool ok = (!required && !file_exists(path)) || read_object(path, object, error);
    free(path);
    return ok;
}

json_object *json_get(const json_object *object, const char *key) {
    json_object *member = NULL;
    json_object_object_get_ex(object, key, &member);
    return member;
}

const char *json_get_string(const json_object *object, const char *key) {
    json_object *member = json_get(object, key);
    return json_object_is_type(member, json_type_string) ? json_object_get_string(member) : NULL;
}

bool json_is_number(const json_object *value) {
    return json_object_is_type(value, json_type_int) ||
           json_object_is_type(value, json_type_double);
}

size_t json_length(const json_object *array) {
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

bool json_put(json_object *object, const char *key, json_object *member) {
    if (object && member && json_object_object_add(object, key, member) == 0)
        return true;
    json_object_put(member);
    return false;
}

bool json_put_string(json_object *object, const char *key, const char *text) {
    return json_put(object, key, json_object_new_string(text));
}

bool json_put_integer(json_object *object, const char *key, int64_t value) {
    return json_put(object, key, json_object_new_int64(value));
}

bool json_put_number(json_object *object, const char *key, double value) {
    if (!isfinite(value))
        return object && json_object_object_add(object, key, NULL) == 0;
    char text[32];
    snprintf(text, sizeof text, "%.6g", value);
    return json_put(object, key, json_object_new_double_s(value, text));
}

bool json_append(json_object *array, json_object *item) {
    if (array && item && json_object_array_add(array, item) == 0)
        return true;
    json_object_put(item);
    return false;
}
