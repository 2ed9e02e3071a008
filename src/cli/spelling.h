/* Finds the word that a mistyped one was meant to be. */
#pragma once

#include <stddef.h>

typedef struct spelling {
    const char *typed;
    const char *nearest; /* NULL until a candidate is close enough */
    size_t distance;
} spelling;

void spelling_consider(spelling *guess, const char *candidate);
