/* Filling an ingle_error. Every function takes NULL for the error and returns false, so that a
 * failure reads `return error_set(error, INGLE_ERROR_FORMAT, "...")`. */
#pragma once

#include "ingle.h"

#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

void error_write(ingle_error *error, ingle_status status, const char *format, ...) PRINTF_LIKE(3);
void error_write_prefix(ingle_error *error, const char *format, ...) PRINTF_LIKE(2);
void error_write_field(ingle_error *error, const char *field);
void error_write_errno(ingle_error *error, const char *action, const char *path);

/* Macros, so that compilers and analyzers see the false. */
static inline bool error_false(void) {
    return false;
}
#define error_set(...) (error_write(__VA_ARGS__), error_false())
#define error_memory(error) error_set(error, INGLE_ERROR_MEMORY, "out of memory")
/* Hands on a fault that was kept for later. Returns true if it holds none. */
static inline bool error_pass(const ingle_error *fault, ingle_error *error) {
    if (fault->status != INGLE_OK && error)
        *error = *fault;
    return fault->status == INGLE_OK;
}
/* Puts "<context>: " before the message that is already there. */
#define error_prefix(...) (error_write_prefix(__VA_ARGS__), error_false())
/* Says which option the message begins with. To write or prefix the message undoes that. */
#define error_blame(error, field) (error_write_field(error, field), error_false())
/* Puts the option's name before the message, and blames it. */
#define error_within(error, field) (error_prefix(error, "%s", field) || error_blame(error, field))
/* Refuses an option: "<field>: <message>". */
#define error_refuse(error, field, ...) \
    (error_set(error, INGLE_ERROR_ARGUMENT, __VA_ARGS__) || error_within(error, field))
/* "cannot <action> <path>: <errno's text>", as INGLE_ERROR_NOT_FOUND or INGLE_ERROR_IO. */
#define error_errno(...) (error_write_errno(__VA_ARGS__), error_false())
