/* Breaks streamed prose between words, on a screen. Pipes and files get everything unchanged. */
#pragma once

#include "cli/console.h"

/* Set the stream, and zero the rest. */
typedef struct wrapper {
    console_stream stream;
    bool verbatim; /* leave lines to the terminal, so that they can be copied as they are */
    int indent;    /* of the lines that a break begins */
    int column;
    buffer held;        /* near the margin: a space and the word so far */
    buffer held_styles; /* one for each of those bytes */
    int held_columns;
} wrapper;

/* Takes whole characters. */
void wrap_add(wrapper *self, console_style style, const char *text, size_t size);
/* Shows what is held, and frees it. Any later text is taken to start a line. */
void wrap_finish(wrapper *self);
