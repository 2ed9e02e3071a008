/* Breaks streamed prose between words, on a screen. Fenced code is left to the terminal, so that it
 * can be copied as it is; pipes and files get everything unchanged. */
#pragma once

#include "cli/console.h"

/* Set the first three fields, and zero the rest. */
typedef struct wrapper {
    console_stream stream;
    console_style style;
    bool verbatim; /* break nothing */
    int column;
    buffer held; /* near the margin: a space and the word so far */
    int held_columns;
    int backticks; /* that open this line; -1 once it has anything else */
    bool in_code;
} wrapper;

/* Takes whole characters. */
void wrap_add(wrapper *self, const char *text, size_t size);
/* Shows what is held, and frees it. Any later text is taken to start a line. */
void wrap_finish(wrapper *self);
