/* SentencePiece's compiled normalizer: a double-array trie from texts to what replaces them. */
#pragma once

#include "base/buffer.h"
#include "tokenizer/settings.h"

/* The trie's size in bytes, its units of 32 bits, and then the replacements, each closed by NUL.
 * With no bytes it replaces nothing. */
typedef struct charsmap {
    buffer bytes;
    size_t unit_count;
} charsmap;

/* Call once `bytes` are filled. */
bool charsmap_check(charsmap *map, ingle_error *error);
/* Fills a zeroed map from a Precompiled step, and checks it. */
bool charsmap_read(charsmap *map, const json_object *step, ingle_error *error);

/* The replacement for the shortest start of the text that has one, as valid UTF-8; or NULL. */
const char *charsmap_find(const charsmap *map, slice text);
