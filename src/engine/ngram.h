/* Prompt look-up: a text that ends as some earlier stretch of it did may well go on as that did. */
#pragma once

#include "engine/forecast.h"

enum { LOOKUP_CLASSES = 8 };

/* Starts zeroed, and follows one text as it grows. */
typedef struct prompt_lookup {
    int32_t seen;   /* tokens */
    int32_t source; /* the index of the guess at the next token, and of those after it; 0: none */
    int32_t length; /* of the match that ends there */
    forecast_odds odds[LOOKUP_CLASSES]; /* by the length of the match */
} prompt_lookup;

/* Scores its guesses against the new tokens, whether or not they were drafted, and finds the
 * longest match: of equals, the latest. */
void lookup_follow(prompt_lookup *self, const int32_t *tokens, int32_t count);

/* The chance that the guess `ahead` places on is right, if those before it are. */
double lookup_chance(const prompt_lookup *self, int32_t ahead);
