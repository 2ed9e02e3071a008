/* Files that are spelt out in text. Errors are as MESSAGE_REFUSE makes them. */
#pragma once

#include "base/buffer.h"

bool data_url_is(const char *text);
/* Adds the bytes of a data: URL, whatever type it declares. */
bool data_url_read(const char *text, size_t size, buffer *bytes, ingle_error *error);
/* Takes either alphabet, with or without padding, line breaks or a URL's escapes. */
bool data_url_read_base64(const char *text, size_t size, buffer *bytes, ingle_error *error);
