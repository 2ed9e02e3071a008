/* What a tokenizer is made of, in the order that text meets the parts. */
#pragma once

#include "tokenizer/bpe.h"
#include "tokenizer/decoder.h"
#include "tokenizer/splitter.h"
#include "tokenizer/unigram.h"
#include "tokenizer/wordpiece.h"

/* How a word becomes tokens. */
typedef enum word_model { WORDS_BY_BPE, WORDS_BY_WORDPIECE, WORDS_BY_UNIGRAM } word_model;

struct tokenizer {
    json_object *settings;       /* the file's small members, which own the parts' strings */
    json_object *model_settings; /* and those of its "model" */
    token_table tokens;
    added_tokens added;
    normalizer normalizer;
    splitter splitter;
    word_model kind;
    merge_table merges;
    bpe model;
    wordpiece pieces;
    unigram scored;
    token_list opening, closing; /* what the post-processor puts around a text */
    pair_frame pair;
    bool opens_chats; /* see tokenizer_chat_opening */
    decoder decoder;
};

/* Sets `opening`, `closing` and `pair`. `settings` may be NULL. */
bool post_processor_read(tokenizer *result, const json_object *settings, ingle_error *error);
/* Makes `pair` of `opening` and `closing`. With `has_types` it is BERT's, and otherwise RoBERTa's.
 */
bool post_processor_frame_pair(tokenizer *result, bool has_types, ingle_error *error);
