/* The lines of a batch's input, as clean UTF-8, and without the empty ones. */
#pragma once

#include "base/buffer.h"

#include <stdio.h>

enum { BATCH_MAX_LINE_BYTES = 256000000 };

typedef struct batch_line {
    uint64_t number; /* among those that are not empty, from 1 */
    uint64_t place;  /* as an editor counts */
    buffer text;     /* without its newline */
    uint64_t digest;
    const char *fault; /* NULL, or why it cannot be read; static */
} batch_line;

typedef struct batch_input {
    const char *name;
    FILE *file;
    bool is_utf16, is_big_endian;
    uint64_t number, place;
    ingle_error fault; /* why it ended early */
} batch_input;

/* "-" is standard input. A pipe is first copied to a temporary file. Close it either way. */
bool batch_input_open(batch_input *self, const char *path, ingle_error *error);
void batch_input_rewind(batch_input *self);
/* Reuses the line's buffer. Returns false at the end, or with `fault` set. */
bool batch_input_next(batch_input *self, batch_line *line);
void batch_input_close(batch_input *self);

/* The same on every machine and in every release, as outputs hold it. */
uint64_t batch_digest(const void *bytes, size_t size);
