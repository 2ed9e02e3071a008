/* N-gram drafts (prompt lookup): a text that ends as some earlier stretch of it did may well go on
 * as that did. */
#pragma once

#include "engine/forecast.h"

enum { NGRAM_CLASSES = 8 };

/* Starts zeroed, and follows one text as it grows. */
typedef struct ngram_drafter {
    int32_t seen;   /* tokens */
    int32_t source; /* the index of the next draft token, and of those after it; 0: none */
    int32_t length; /* of the match that ends there */
    forecast_odds odds[NGRAM_CLASSES]; /* by the length of the match */
} ngram_drafter;

/* Scores its proposals against the new tokens, whether or not they were drafted, and finds the
 * longest match: of equals, the latest. */
void ngram_follow(ngram_drafter *self, const int32_t *tokens, int32_t count);

/* The chance that the draft token `ahead` places on is right, if those before it are. */
double ngram_chance(const ngram_drafter *self, int32_t ahead);
