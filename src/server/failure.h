/* Why a request failed, before a protocol gives that a shape. */
#pragma once

#include "base/error.h"

typedef struct failure {
    int status;       /* of HTTP; 0 if nothing has failed */
    const char *code; /* static, such as "context_length_exceeded" */
    char field[48];   /* of the request, if one is to blame */
    ingle_error error;
} failure;

void failure_write(failure *self, int status, const char *code, const char *field);
void failure_write_error(failure *self, const char *field);
void failure_write_path(failure *self, const char *format, ...) PRINTF_LIKE(2);

/* These return false, as those in base/error.h do. */
#define failure_set(self, status, code, ...)                         \
    (error_write(&(self)->error, INGLE_ERROR_ARGUMENT, __VA_ARGS__), \
     failure_write(self, status, code, NULL), error_false())
/* A 400 whose message starts with the field's name. */
#define failure_field(self, code, field, ...)                                                  \
    (error_write(&(self)->error, INGLE_ERROR_ARGUMENT, __VA_ARGS__),                           \
     error_write(&(self)->error, INGLE_ERROR_ARGUMENT, "%s %s", field, (self)->error.message), \
     failure_write(self, 400, code, field), error_false())
#define failure_invalid(self, field, ...) failure_field(self, "invalid_value", field, __VA_ARGS__)
/* Says what holds the field that has just failed: "type" becomes such as "tools[2].type". */
#define failure_within(self, ...) (failure_write_path(self, __VA_ARGS__), error_false())
/* Completes a failure whose `error` the library has filled. `field` may be NULL. */
#define failure_from_error(self, field) (failure_write_error(self, field), error_false())
#define failure_memory(self) ((void)error_memory(&(self)->error), failure_from_error(self, NULL))
