/* A vocabulary, arranged for finding the tokens that a grammar allows. Most tokens are plain
 * characters alone, and in most strings only their length matters, so they are kept apart. Once
 * made it is read-only, and any number of threads may use it. */
#pragma once

#include "tokenizer/tokenizer.h"

enum { LEXICON_MAX_TOKEN_BYTES = 255 }; /* a longer token is never allowed */

/* What some token has from a node on: the ways to come to a further key or item. */
enum {
    AHEAD_COMMA = 1,
    AHEAD_QUOTE_AND_COMMA = 2, /* in that order */
    AHEAD_OPENER_AND_COMMA = 4,
    AHEAD_END_OF_TAG = 8,
};

/* In a trie, whose first node is its root. Tokens with the same bytes are siblings. */
typedef struct lexicon_node {
    int32_t token; /* or -1 */
    int32_t first_child;
    uint32_t child_count : 20;
    uint32_t ahead : 4;
    uint32_t byte : 8;
} lexicon_node;

typedef struct lexicon {
    const tokenizer *vocabulary;
    const token_list *ends;
    int32_t token_count;
    size_t words;    /* in a mask */
    int32_t longest; /* token, in bytes */
    lexicon_node *plain, *others;
    uint32_t *plain_masks; /* [longest + 1][words]: the plain tokens of up to so many characters */
} lexicon;

/* For a model with `token_count` logits. The arguments must outlive it. NULL without memory. */
lexicon *lexicon_new(const tokenizer *vocabulary, const token_list *ends, int32_t token_count);
void lexicon_free(lexicon *self);

bool lexicon_is_end(const lexicon *self, int32_t token);
/* Gives the bytes that a grammar sees and returns their count, or 0 if it never allows them. */
size_t lexicon_spell(const lexicon *self, int32_t token, uint8_t bytes[LEXICON_MAX_TOKEN_BYTES]);
