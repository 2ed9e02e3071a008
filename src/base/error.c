#include "base/error.h"

#include "base/utf8.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Messages quote files and requests, and are shown on terminals and sent in JSON: keep them valid
 * UTF-8 with no control characters. */
static void make_printable(char *message) {
    size_t size = strlen(message);
    for (size_t at = 0; at < size;) {
        uint32_t code = 0;
        int length = utf8_decode(message + at, size - at, &code);
        if (length <= 0 || code < 0x20 || (code >= 0x7F && code < 0xA0)) {
            length = length > 0 ? length : 1;
            memset(message + at, code == '\n' || code == '\t' ? ' ' : '?', (size_t)length);
        }
        at += (size_t)length;
    }
}

void error_write(ingle_error *error, ingle_status status, const char *format, ...) {
    if (!error)
        return;
    char message[sizeof error->message]; /* an argument may be the old message */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    make_printable(message);
    error->status = status;
    error->field = NULL;
    memcpy(error->message, message, strlen(message) + 1);
}

void error_write_prefix(ingle_error *error, const char *format, ...) {
    if (!error)
        return;
    char context[sizeof error->message / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    error_write(error, error->status, "%s: %s", context, error->message);
}

void error_write_field(ingle_error *error, const char *field) {
    if (error)
        error->field = field;
}

void error_write_errno(ingle_error *error, const char *action, const char *path) {
    int number = errno;
    ingle_status status = number == ENOENT   ? INGLE_ERROR_NOT_FOUND
                          : number == ENOMEM ? INGLE_ERROR_MEMORY
                                             : INGLE_ERROR_IO;
    error_write(error, status, "cannot %s %s: %s", action, path, strerror(number));
}

const char *ingle_status_text(ingle_status status) {
#define STATUS_TEXT(name, text) text,
    static const char *const texts[] = {INGLE_STATUS_LIST(STATUS_TEXT)};
    return (size_t)status < sizeof texts / sizeof *texts ? texts[status] : "unknown status";
}
