/* A driver's settings, which are words such as "chunk=16" on its command line. */
#pragma once

#include "base/buffer.h"

#include <stdlib.h>
#include <string.h>

static char **arguments; /* main sets it */

static inline const char *text_setting(const char *prefix, const char *fallback) {
    for (char **word = arguments; *word; word++)
        if (string_starts_with(*word, prefix))
            return *word + strlen(prefix);
    return fallback;
}

static inline int32_t number_setting(const char *prefix, const char *fallback) {
    return (int32_t)strtol(text_setting(prefix, fallback), NULL, 10);
}
