/* Which format each float matrix is to be quantized to. */
#pragma once

#include "base/error.h"
#include "checkpoint/format.h"

enum { SCHEME_MAX_RULES = 256, SCHEME_MAX_RULE_BYTES = 1024 };

typedef struct scheme_rule {
    const char *text; /* borrowed */
    void *pattern;
    weight_format format;
    bool has_matched;
} scheme_rule;

/* A zeroed scheme keeps floats. Types are left unset. */
typedef struct scheme {
    weight_format usual;
    scheme_rule *rules;
    size_t rule_count;
} scheme;

/* Reads "none", "BITS", "BITS:GROUP", "fp8", "mxfp4" or "fp4", "mxfp8" or "nvfp4". `group` is for a
 * width that has none. */
bool scheme_read_format(const char *text, int32_t group, weight_format *format, ingle_error *error);

/* `usual` is a format, or NULL for none. Each rule is "REGEX=FORMAT". Close it even if this fails.
 */
bool scheme_open(scheme *self, const char *usual, const char *const *rules, size_t rule_count,
                 ingle_error *error);
void scheme_close(scheme *self);

/* The format of the first rule that is found in a module's path, or NULL. */
const weight_format *scheme_match(scheme *self, const char *path);
