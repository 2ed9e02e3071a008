/* What a GGUF file's "tokenizer.ggml.pre" stands for, since the file has only the name. */
#pragma once

#include "tokenizer/vocabulary.h"

enum {
    SCHEME_ADDS_BOS = 1,
    SCHEME_IGNORES_MERGES = 2,
    SCHEME_NFC = 4,
    SCHEME_PIECES = 8, /* tokens are spelt as SentencePiece's are, and not byte by byte */
    /* NFC, but only with the vocabulary that it is recognized by. llama.cpp's reference ids pair
     * its expression with another, and have none. */
    SCHEME_OWN_NFC = 16,
};

enum { SCHEME_MAX_CUTS = 6 };

typedef struct scheme {
    const char *names; /* each between spaces */
    unsigned traits;
    const char *cuts[SCHEME_MAX_CUTS]; /* expressions that isolate their matches, in turn */
} scheme;

/* NULL if the name is unknown. */
const scheme *schemes_find(const char *name);
/* For a file that names no scheme: that of a well-known vocabulary, or else "default". */
const scheme *schemes_recognize(const token_table *tokens);
