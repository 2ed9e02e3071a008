/* Text from standard input, arguments and the clipboard. */
#pragma once

#include "base/buffer.h"

enum { INPUT_MAX_PROMPT_BYTES = 16000000 };

/* Appends all of standard input, byte for byte. */
bool input_read(size_t max_bytes, buffer *bytes, ingle_error *error);

/* Appends bytes as clean text: UTF-8 without a byte-order mark, and \n for each \r\n. UTF-16 is
 * known by its mark. Returns the number of invalid sequences, each of which becomes U+FFFD. */
size_t input_add_text(buffer *text, const char *bytes, size_t size);

/* Reads a file into an empty `text` as clean text. Refuses one that is not text. */
bool input_read_file(const char *path, size_t max_bytes, buffer *text, ingle_error *error);
/* The same, and points `corpus` at it. */
bool input_read_corpus(const char *path, buffer *text, ingle_corpus *corpus, ingle_error *error);
/* Replaces `schema` with JSON that is given as it is, or by a file's name. */
bool input_read_schema(const char *given, buffer *schema, ingle_error *error);
