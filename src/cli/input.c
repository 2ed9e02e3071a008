#include "cli/input.h"

#include "base/file.h"
#include "base/utf8.h"
#include "cli/console.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

enum { PATIENCE_MS = 3000, REPLACEMENT_CODE = 0xFFFD, INVALID_CODE = 0x110000 };

static bool wait_for_input(int timeout_ms) {
    return poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, timeout_ms) != 0;
}

bool input_read(size_t max_bytes, buffer *bytes, ingle_error *error) {
    if (isatty(STDIN_FILENO))
        console_note(STYLE_DIM, "Type the text, then Ctrl-D.");
    else if (!wait_for_input(PATIENCE_MS))
        console_note(STYLE_DIM, "Waiting for standard input; add </dev/null if there is none.");
    for (;;) {
        char block[16384];
        ssize_t size = read(STDIN_FILENO, block, sizeof block);
        if (size == 0 || (size < 0 && errno == EBADF)) /* nohup leaves it unreadable */
            return true;
        if (size < 0 && errno != EAGAIN && errno != EINTR)
            return error_errno(error, "read", "standard input");
        if (size < 0) {
            wait_for_input(-1);
            continue;
        }
        if (bytes->size + (size_t)size > max_bytes)
            return error_set(error, INGLE_ERROR_LIMIT,
                             "standard input is larger than the limit of %s",
                             string_bytes(max_bytes).text);
        buffer_add(bytes, block, (size_t)size);
        if (bytes->failed)
            return error_memory(error);
    }
}

/* These read one character from `size` > 0 bytes, and return its length. */
static size_t read_utf8(const char *bytes, size_t size, uint32_t *code) {
    int length = utf8_decode(bytes, size, code);
    if (length <= 0)
        *code = INVALID_CODE;
    return length ? (size_t)abs(length) : size;
}

static size_t read_utf16(const char *bytes, size_t size, bool big_endian, uint32_t *code) {
    uint32_t units[2] = {0};
    for (size_t i = 0; i < 4 && i < size; i++)
        units[i / 2] |= (uint32_t)(uint8_t)bytes[i] << (i % 2 == big_endian ? 0 : 8);
    if (size >= 4 && units[0] >> 10 == 0x36 && units[1] >> 10 == 0x37) {
        *code = 0x10000 + ((units[0] & 0x3FF) << 10 | (units[1] & 0x3FF));
        return 4;
    }
    *code = size < 2 || units[0] >> 11 == 0x1B ? INVALID_CODE : units[0];
    return 2;
}

size_t input_add_text(buffer *text, const char *bytes, size_t size) {
    bool big_endian = size >= 2 && memcmp(bytes, "\xFE\xFF", 2) == 0;
    bool is_utf16 = big_endian || (size >= 2 && memcmp(bytes, "\xFF\xFE", 2) == 0);
    size_t invalid = 0;
    uint32_t code = 0;
    for (size_t at = is_utf16 ? 2 : utf8_bom_size(bytes, size); at < size;) {
        bool after_return = code == '\r';
        at += is_utf16 ? read_utf16(bytes + at, size - at, big_endian, &code)
                       : read_utf8(bytes + at, size - at, &code);
        if (after_return && code == '\n')
            buffer_truncate(text, text->size - 1);
        invalid += code == INVALID_CODE;
        char encoded[4];
        int length = utf8_encode(code == INVALID_CODE ? REPLACEMENT_CODE : code, encoded);
        buffer_add(text, encoded, (size_t)length);
    }
    return invalid;
}

bool input_read_file(const char *path, size_t max_bytes, buffer *text, ingle_error *error) {
    buffer bytes = {0};
    bool ok = file_read_text(path, max_bytes, &bytes, error);
    size_t invalid = input_add_text(text, buffer_string(&bytes), ok ? bytes.size : 0);
    bool is_pdf = string_starts_with(buffer_string(&bytes), "%PDF-");
    buffer_free(&bytes);
    if (is_pdf)
        return error_set(error, INGLE_ERROR_FORMAT,
                         "%s is not text but a PDF; convert it first, as with pdftotext", path);
    if (invalid > text->size / 16 || memchr(buffer_string(text), 0, text->size))
        return error_set(error, INGLE_ERROR_FORMAT,
                         "%s is not text; give plain text or JSON, in UTF-8", path);
    if (invalid)
        console_note(STYLE_NOTICE, "%s is not all UTF-8: %zu places became U+FFFD", path, invalid);
    return ok && (!text->failed || error_memory(error));
}

bool input_read_corpus(const char *path, buffer *text, ingle_corpus *corpus, ingle_error *error) {
    bool ok = input_read_file(path, INGLE_MAX_CORPUS_BYTES, text, error);
    *corpus = (ingle_corpus){buffer_string(text), text->size};
    return ok;
}

bool input_read_schema(const char *given, buffer *schema, ingle_error *error) {
    buffer text = {0};
    json_object *value = NULL;
    bool is_inline = given[strspn(given, " \t\r\n")] == '{' && !file_exists(given);
    if (is_inline)
        buffer_add_string(&text, given);
    bool ok = (is_inline || input_read_file(given, INPUT_MAX_PROMPT_BYTES, &text, error)) &&
              json_parse(buffer_string(&text), text.size, JSON_STRICT, &value, error);
    json_object_put(value);
    buffer_free(ok ? schema : &text);
    if (ok)
        *schema = text;
    return ok || error_prefix(error, "the JSON schema");
}
