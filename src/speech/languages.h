/* The languages that Whisper knows. */
#pragma once

#include <stdint.h>

enum { LANGUAGE_COUNT = 100, LANGUAGE_ENGLISH = 0, LANGUAGE_UNKNOWN = -1 };

typedef struct language {
    const char *code, *name;
} language;

extern const language languages[LANGUAGE_COUNT];

/* Takes a code, an English name, a locale such as "pt-BR" or a token such as "<|pt|>", in any
 * letter case. */
int32_t language_find(const char *text);
