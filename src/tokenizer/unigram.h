/* Unigram: of all the ways to cut a word into tokens, the one whose scores have the highest sum. */
#pragma once

#include "tokenizer/vocabulary.h"

typedef struct unigram {
    const token_table *tokens;
    double *scores; /* [count], by id (free); added tokens may come after those */
    size_t count, capacity;
    int32_t unknown; /* negative if there is none */
    double unknown_score;
    size_t longest; /* token, in bytes */
    bool byte_fallback;
} unigram;

/* Reads "vocab", a list of spellings with their scores, into a zeroed model and vocabulary. */
bool unigram_read_vocabulary(unigram *model, token_table *tokens, scanner *scan);
/* Call once it has its scores. `settings` is the file's "model". */
bool unigram_read(unigram *model, const json_object *settings, const token_table *tokens,
                  ingle_error *error);

/* Memory that one thread uses from word to word. Starts zeroed. */
typedef struct unigram_scratch {
    struct unigram_path *paths; /* free */
    size_t capacity;
} unigram_scratch;

/* Appends the ids of a word, using no token that `marks` bars. */
bool unigram_encode(const unigram *model, slice word, uint8_t marks, unigram_scratch *scratch,
                    token_list *ids, ingle_error *error);
