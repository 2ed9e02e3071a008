/* UTF-8, strictly: no surrogates, no overlong forms, nothing above U+10FFFF. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define UTF8_REPLACEMENT "\xEF\xBF\xBD"

/* Reads one character from `size` > 0 bytes and returns its length. Returns 0 if the bytes are a
 * proper beginning of a character, and -n if the first n bytes can begin none; those n stand for
 * one U+FFFD, as in Python and Rust. */
int utf8_decode(const char *text, size_t size, uint32_t *code);
/* Returns the length written, which past U+10FFFF is 0. */
int utf8_encode(uint32_t code, char bytes[4]);
/* The length of the longest beginning that is whole, valid characters. */
size_t utf8_valid_size(const char *text, size_t size);
/* 3 if the text opens with a byte-order mark, else 0. */
size_t utf8_bom_size(const char *text, size_t size);
