#include "server/failure.h"

#include <stdio.h>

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
