/* What a tokenizer is made of, in the order that text meets the parts. */
#pragma once

#include "tokenizer/bpe.h"
#include "tokenizer/decoder.h"
#include "tokenizer/splitter.h"

struct tokenizer {
    json_object *settings;       /* the file's small members, which own the parts' strings */
    json_object *model_settings; /* and those of its "model" */
    token_table tokens;
    added_tokens added;
    normalizer normalizer;
    splitter splitter;
    merge_table merges;
    bpe model;
    token_list opening, closing; /* what the post-processor puts around a text */
    bool opens_chats;            /* see tokenizer_chat_opening */
    decoder decoder;
};
