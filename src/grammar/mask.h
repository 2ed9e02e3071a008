/* Follows a grammar token by token, and finds the tokens that may come next. A fault shows in the
 * grammar's workshop. */
#pragma once

#include "grammar/lexicon.h"
#include "grammar/reader.h"

enum { MASKER_KEPT = 32, MASKER_SPARE_TERMS = 200000 };

typedef struct masker {
    const lexicon *tokens;
    grammar rules;
    grammar_reader reader;
    /* Masks that took long to make. */
    struct kept_mask {
        term state;
        uint64_t used_at;
        uint32_t *bits;
    } kept[MASKER_KEPT];
    uint64_t clock;
    size_t kept_terms; /* by the last tidying */
} masker;

/* `self` is zeroed, and must be freed either way. Returns the state for a term of the source, which
 * is settled and outlives it. */
term masker_start(masker *self, const lexicon *tokens, const grammar *source, term start);
void masker_free(masker *self);

/* Sets bit token % 32 of mask[token / 32] for just the tokens that masker_step takes. */
void masker_fill(masker *self, term state, uint32_t *mask);
/* TERM_NEVER if the token is not allowed, and TERM_EMPTY after an end token that is. */
term masker_step(masker *self, term state, int32_t token);
/* If more than `spare_terms` terms have piled up, frees them. Then every state is lost but this
 * one, whose new number it returns. */
term masker_tidy(masker *self, term state, size_t spare_terms);
/* Whether the text is whole, and nothing can be added to it. */
bool masker_is_done(masker *self, term state);
