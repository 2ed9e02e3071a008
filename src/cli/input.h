/* Text from standard input, arguments and the clipboard. */
#pragma once

#include "base/buffer.h"

enum { INPUT_MAX_PROMPT_BYTES = 16000000 };

/* Appends all of standard input, byte for byte. */
bool input_read(size_t max_bytes, buffer *bytes, ingle_error *error);

/* Appends bytes as clean text: UTF-8 without a byte-order mark, and \n for each \r\n. UTF-16 is
 * known by its mark. Returns the number of invalid sequences, each of which becomes U+FFFD. */
size_t input_add_text(buffer *text, const char *bytes, size_t size);

/* Reads a file into `text` as clean text, and points `corpus` at it. */
bool input_read_corpus(const char *path, buffer *text, ingle_corpus *corpus, ingle_error *error);
