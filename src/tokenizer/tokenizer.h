/* Text to ids and back, as Hugging Face's tokenizers does it, from tokenizer.json or a GGUF file.
 * Once set up, a tokenizer is read-only, and any number of threads may use it. */
#pragma once

#include "base/buffer.h"
#include "base/gguf.h"

typedef struct tokenizer tokenizer;

enum { TOKENIZER_MAX_FILE_BYTES = 256000000, TOKENIZER_MAX_TEXT_BYTES = 256000000 };

/* Takes either kind of file, or BERT's vocab.txt, and the tokens that tokenizer_config.json and its
 * like add to a tokenizer.json. */
tokenizer *tokenizer_load(const char *path, ingle_error *error);
tokenizer *tokenizer_parse(const char *json, size_t size, ingle_error *error);
bool tokenizer_is_in_gguf(const gguf_file *file);
/* Fails with INGLE_ERROR_NOT_FOUND if the file has none. The result does not need the file. */
tokenizer *tokenizer_from_gguf(const gguf_file *file, ingle_error *error);
void tokenizer_free(tokenizer *vocabulary);

/* One more than the highest id. */
int32_t tokenizer_size(const tokenizer *vocabulary);
/* The id of the added token, or else the vocabulary entry, that is spelt so; or -1. */
int32_t tokenizer_find(const tokenizer *vocabulary, const char *spelling, size_t size);
bool tokenizer_is_special(const tokenizer *vocabulary, int32_t id);
/* What the token decodes to in mid-text: raw bytes, not terminated. Empty for an unknown id. */
const char *tokenizer_bytes(const tokenizer *vocabulary, int32_t id, size_t *size);

/* The BOS that a chat's prompt must begin with whatever its template writes, or -1. llama.cpp and
 * Ollama add it, so templates that are meant for GGUF files may leave it out. */
int32_t tokenizer_chat_opening(const tokenizer *vocabulary);

/* Who wrote a byte of text, which decides the added tokens that it may be part of. */
typedef enum text_origin {
    TEXT_TRUSTED,   /* the template, or a raw prompt: any */
    TEXT_ASSISTANT, /* an earlier answer: no special token */
    TEXT_USER,      /* other messages and tools: no special token and no marker */
} text_origin;

/* Set-up: makes a marker of each added token that occurs in a chat template's source and is not
 * mere whitespace. Some checkpoints do not flag their turn markers as special. */
void tokenizer_find_markers(tokenizer *vocabulary, const char *source, size_t size);

typedef struct token_list {
    int32_t *ids; /* free */
    size_t count;
    size_t capacity;
} token_list;

bool token_list_add_all(token_list *list, const token_list *more, ingle_error *error);

/* Appends the ids of `text`; invalid UTF-8 is an error that gives its offset. `origins` is NULL
 * (all trusted) or a text_origin for each byte. `add_special` applies the post-processor, but does
 * not repeat a BOS that the text already opens with. */
bool tokenizer_encode(const tokenizer *vocabulary, const char *text, size_t size,
                      const uint8_t *origins, bool add_special, token_list *tokens,
                      ingle_error *error);

/* How many ids `add_special` puts before a text, and after it. */
size_t tokenizer_opening_size(const tokenizer *vocabulary);
size_t tokenizer_closing_size(const tokenizer *vocabulary);

/* What the post-processor puts around two texts that are read together. */
typedef struct pair_frame {
    token_list before, between, after;
    bool has_types;       /* the tokens from the second text on are of a second type */
    size_t typed_between; /* and so are the last so many of `between` */
} pair_frame;

const pair_frame *tokenizer_pair_frame(const tokenizer *vocabulary);

/* Set-up, once at most: has all text put in lower case first. */
void tokenizer_ignore_case(tokenizer *vocabulary);

/* Decodes one token at a time into whole, valid characters. Holds no memory. */
typedef struct tokenizer_stream {
    const tokenizer *vocabulary;
    bool skip_special;
    bool at_start; /* decoders strip a space from the start of a text, but not in mid-text */
    char partial[4];
    uint8_t partial_size;
    int32_t strips_left; /* how many more characters the start of the text may lose */
} tokenizer_stream;

tokenizer_stream tokenizer_stream_start(const tokenizer *vocabulary, bool skip_special,
                                        bool at_start);
/* Appends the characters that this token completes. Invalid bytes become U+FFFD. */
void tokenizer_stream_add(tokenizer_stream *stream, int32_t id, buffer *text);
/* Appends U+FFFD if a character was left unfinished. */
void tokenizer_stream_finish(tokenizer_stream *stream, buffer *text);
