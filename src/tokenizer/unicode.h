/* Properties of characters, as Hugging Face's tokenizers sees them. Its parts follow different
 * versions of Unicode, so these functions correct what the system's libraries say. */
#pragma once

#include "base/utf8.h"

#include <stdbool.h>

/* Reads the character at *at in valid UTF-8, and steps past it. */
static inline uint32_t unicode_next(const char *text, size_t *at) {
    uint32_t code = (uint8_t)text[*at];
    *at += code < 0x80 ? 1 : (size_t)utf8_decode(text + *at, 4, &code);
    return code;
}

/* Reads the character before *at > 0 in valid UTF-8, and steps back to it. */
uint32_t unicode_previous(const char *text, size_t *at);

/* Where the whitespace ends that begins at `at`, and where that begins which ends at `at`. */
size_t unicode_skip_spaces(const char *text, size_t at, size_t size);
size_t unicode_skip_spaces_back(const char *text, size_t at, size_t floor);

bool unicode_is_space(uint32_t code);
bool unicode_is_word(uint32_t code);
bool unicode_is_numeral(uint32_t code);
bool unicode_is_punctuation(uint32_t code);
bool unicode_is_mark(uint32_t code);
/* These three are as BertNormalizer has them. */
bool unicode_is_accent(uint32_t code);
bool unicode_is_control(uint32_t code);
bool unicode_is_ideograph(uint32_t code);
uint32_t unicode_lowercase(uint32_t code);

/* Where the grapheme ends that begins at `at`, which is less than `size`. */
size_t unicode_grapheme_end(const char *text, size_t at, size_t size);

/* The character itself, or, if libraries disagree on it, one of the same category and the same
 * length in UTF-8 on which they agree. */
uint32_t unicode_stand_in(uint32_t code);

/* For the normal forms. */
enum { UNICODE_MAX_PARTS = 18 };
int unicode_combining_class(uint32_t code);
/* Returns the number of parts. */
int unicode_decompose(uint32_t code, bool compatible, int32_t parts[UNICODE_MAX_PARTS]);
/* The character that the two compose to, or 0. */
uint32_t unicode_compose(uint32_t first, uint32_t second);

/* Byte-level vocabularies spell each byte as a printable character. */
uint32_t unicode_from_byte(uint8_t byte);
/* -1 if the character stands for no byte. */
int unicode_to_byte(uint32_t code);
