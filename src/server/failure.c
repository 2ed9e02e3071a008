#include "server/failure.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void failure_write(failure *self, int status, const char *code, const char *field) {
    self->status = status;
    self->code = code;
    snprintf(self->field, sizeof self->field, "%s", field ? field : "");
}

void failure_write_error(failure *self, const char *field) {
    switch (self->error.status) {
    case INGLE_ERROR_CONTEXT:
        failure_write(self, 400, "context_length_exceeded", field);
        break;
    case INGLE_ERROR_MEMORY:
        failure_write(self, 503, "out_of_memory", NULL);
        break;
    case INGLE_ERROR_DEVICE:
        failure_write(self, 503, "engine_stopped", NULL);
        break;
    default:
        failure_write(self, 400, "invalid_value", field);
    }
}

void failure_write_path(failure *self, const char *format, ...) {
    if (self->status != 400 || !*self->field)
        return;
    char path[sizeof self->field];
    va_list values;
    va_start(values, format);
    vsnprintf(path, sizeof path, format, values);
    va_end(values);
    error_write(&self->error, self->error.status, "%s.%s", path, self->error.message);
    path[strcspn(path, ".[")] = '\0';
    failure_write(self, self->status, self->code, path);
}
