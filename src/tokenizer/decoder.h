/* The decoder: from tokens back to text. What each token gives is worked out once, at load. */
#pragma once

#include "tokenizer/added.h"

/* A step that rewrites each token by itself, and lengthens it only as the first, by a space. */
typedef struct decoder_step {
    enum { DECODE_REPLACE, DECODE_STRIP, DECODE_FALLBACK, DECODE_BYTES, DECODE_WORDS } kind;
    slice from, to;      /* REPLACE; STRIP and WORDS have `from` alone */
    bool drops_at_start; /* REPLACE: the first token of a text gets nothing for `from` */
    int32_t left, right; /* STRIP: the most to take from each side */
    bool cleans_up;      /* WORDS: no space comes before a full stop and its like */
} decoder_step;

typedef struct decoder {
    const token_table *tokens;
    const added_tokens *added;
    decoder_step steps[SETTINGS_MAX_STEPS];
    int count;
    bool is_absent;     /* tokens are then joined by spaces */
    bool has_fallback;  /* each byte of a broken character then gets its own U+FFFD */
    decoder_step strip; /* of the whole text */
    buffer bytes;       /* of every token, in mid-text */
    uint32_t *offsets;  /* [ids + 1] into `bytes` */
} decoder;

/* `settings` may be NULL. All three must outlive the decoder. */
bool decoder_read(decoder *rules, const json_object *settings, bool byte_level,
                  const token_table *tokens, const added_tokens *added, ingle_error *error);
void decoder_free(decoder *rules);

/* For an id that exists. */
slice decoder_bytes(const decoder *rules, int32_t id);
void decoder_stream_add(const decoder *rules, tokenizer_stream *stream, int32_t id, buffer *text);
void decoder_stream_finish(const decoder *rules, tokenizer_stream *stream, buffer *text);
