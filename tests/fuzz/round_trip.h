/* Encodes a text and decodes it again: ids must be in range, and the result UTF-8. */
#pragma once

#include "base/utf8.h"
#include "tokenizer/tokenizer.h"

#include <assert.h>
#include <stdlib.h>

static inline void round_trip(const tokenizer *vocabulary, const char *text, size_t size,
                              const void *origins, bool adds_special, bool skips_special) {
    token_list tokens = {0};
    buffer decoded = {0};
    tokenizer_encode(vocabulary, text, size, origins, adds_special, &tokens, NULL);
    tokenizer_stream stream = tokenizer_stream_start(vocabulary, skips_special, true);
    for (size_t i = 0; i < tokens.count; i++) {
        assert(tokens.ids[i] >= 0 && tokens.ids[i] < tokenizer_size(vocabulary));
        tokenizer_stream_add(&stream, tokens.ids[i], &decoded);
    }
    tokenizer_stream_finish(&stream, &decoded);
    assert(utf8_valid_size(decoded.data, decoded.size) == decoded.size);
    buffer_free(&decoded);
    free(tokens.ids);
}
