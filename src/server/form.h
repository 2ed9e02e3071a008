/* A body of the type multipart/form-data, as RFC 7578 has it. */
#pragma once

#include "server/failure.h"

enum { FORM_MAX_FIELDS = 256, FORM_MAX_HEAD_BYTES = 16384 };

/* These point into the body. */
typedef struct form_field {
    const char *name, *value;
    size_t name_size, size;
} form_field;

typedef struct form {
    form_field fields[FORM_MAX_FIELDS];
    size_t count;
} form;

bool form_parse(const char *content_type, const char *body, size_t size, form *result,
                failure *problem);

/* The next field of that name, with or without "[]", after `last` or from the start; or NULL. */
const form_field *form_next(const form *self, const char *name, const form_field *last);
