/* WordPiece: from the start of a word on, the longest token that fits. */
#pragma once

#include "tokenizer/vocabulary.h"

enum { WORDPIECE_USUAL_CHARACTERS = 100 };

typedef struct wordpiece {
    const token_table *tokens;
    slice prefix; /* of each token but a word's first */
    int32_t unknown;
    int32_t most_characters; /* a longer word is unknown */
    size_t longest;          /* token, in bytes */
} wordpiece;

/* `settings` is the file's "model". Both must outlive the model, which holds no memory. */
bool wordpiece_read(wordpiece *model, const json_object *settings, const token_table *tokens,
                    ingle_error *error);

/* Appends the ids of a word, using no token that `marks` bars. */
bool wordpiece_encode(const wordpiece *model, slice word, uint8_t marks, token_list *ids,
                      ingle_error *error);
