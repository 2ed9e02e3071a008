/* Added tokens, which are found whole in a text before the rest of it is split into words. */
#pragma once

#include "tokenizer/normalizer.h"
#include "tokenizer/vocabulary.h"

typedef struct added_token {
    int32_t id;
    bool single_word; /* no word character may touch it */
    bool strips_left; /* it swallows the whitespace on that side */
    bool strips_right;
    bool normalized;        /* sought in normalized text */
    buffer normal_spelling; /* if so: what is sought, and what it decodes from */
} added_token;

typedef struct added_trie {
    struct added_node *nodes; /* node 0 stands for none */
    size_t count, capacity;
    int32_t roots[256]; /* by first byte */
} added_trie;

typedef struct added_tokens {
    token_table *entries;
    added_token *tokens;
    size_t count, capacity;
    int32_t next_id;
    bool are_plain_text;   /* even where the other tokens are spelt byte by byte */
    added_trie written;    /* every token, as the file spells it */
    added_trie normalized; /* those that are sought in normalized text */
} added_tokens;

/* Takes the model's tokens, among which the added ones are then entered. */
void added_start(added_tokens *added, token_table *entries);
/* Reads the array "added_tokens". */
bool added_read(added_tokens *added, const normalizer *rules, scanner *scan);
/* Overwrites those of the token's flags that `settings` has. */
bool added_read_flags(added_token *token, const json_object *settings, ingle_error *error);
/* Adds a token of up to SETTINGS_MAX_TEXT_BYTES, or changes the flags of one that is there. */
bool added_add(added_tokens *added, slice content, added_token token, bool special,
               const normalizer *rules, ingle_error *error);
void added_free(added_tokens *added);

/* The token that the file spells so, or NULL. */
const added_token *added_find(const added_tokens *added, slice spelling);
/* Bars users from the tokens that occur in `source`, but for mere whitespace. */
void added_bar_markers(added_tokens *added, slice source);

/* Zero the fields from `at` on. */
typedef struct added_search {
    const added_tokens *added;
    marked_text text;
    bool is_normalized;
    size_t at;         /* where to look next */
    size_t done;       /* the pieces so far end here */
    size_t spaces_end; /* of the whitespace that was last swallowed */
} added_search;

/* Gives the text before the next token, which may be empty, and the token's id. At the end it gives
 * the rest of the text, and -1. The leftmost token wins, and then the longest that is not barred.
 */
int32_t added_next(added_search *search, marked_text *before);
