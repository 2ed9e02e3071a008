/* A small tokenizer, for tests that need text. */
#pragma once

#include "base/buffer.h"
#include "tokenizer/tokenizer.h"
#include "unit.h"

#include <string.h>

enum { THINK = 0, UNTHINK, END, FIRST_BYTE, FIRST_PIECE = FIRST_BYTE + 256 };

/* A SentencePiece vocabulary of three special tokens, every byte, and then `pieces`. */
static inline tokenizer *vocabulary_with(const buffer *pieces) {
    buffer json = {0};
    buffer_add_string(&json, "{'added_tokens': [{'content': '[THINK]', 'special': true}, "
                             "{'content': '[/THINK]', 'special': true}, "
                             "{'content': '</s>', 'special': true}], "
                             "'decoder': {'type': 'Sequence', 'decoders': [{'type': "
                             "'ByteFallback'}, {'type': 'Fuse'}]}, "
                             "'model': {'type': 'BPE', 'byte_fallback': true, 'merges': [], "
                             "'vocab': {'[THINK]': 0, '[/THINK]': 1, '</s>': 2");
    for (int byte = 0; byte < 256; byte++)
        buffer_add_format(&json, ", '<0x%02X>': %d", byte, FIRST_BYTE + byte);
    buffer_add_format(&json, "%s}}}", buffer_string(pieces));
    for (char *quote = json.data; (quote = strchr(quote, '\''));)
        *quote = '"';
    ingle_error error;
    tokenizer *vocabulary = tokenizer_parse(json.data, json.size, &error);
    if (!vocabulary)
        fail_msg("%s", error.message);
    buffer_free(&json);
    return vocabulary;
}
