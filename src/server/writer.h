/* JSON written straight into a buffer, so that a long reply can be made a token at a time. */
#pragma once

#include "base/buffer.h"

/* The inside of a string. A byte that is not UTF-8 becomes U+FFFD. */
void write_escaped(buffer *out, const char *text, size_t size);
/* The same, with the quotes. */
void write_text(buffer *out, const char *text, size_t size);
/* null for NULL. */
void write_string(buffer *out, const char *text);
/* JSON that is made already, kept to one line for any reader. NULL means that memory ran out. */
void write_json(buffer *out, const char *json);
/* With enough digits to be read back exactly. The value must be finite. */
void write_float(buffer *out, float value);
/* Starts the next item of a list that has no brackets yet. */
void write_comma(buffer *items);
/* Appends a buffer's bytes and its failure, and empties it. */
void write_moved(buffer *out, buffer *from);
