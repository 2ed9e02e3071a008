/* Follows a grammar token by token, and finds the tokens that may come next. A fault shows in the
 * grammar's arena. */
#pragma once

#include "grammar/repeats.h"

enum { MASKER_KEPT = 32, MASKER_SPARE_TERMS = 200000 };

typedef struct masker {
    const lexicon *tokens;
    const token_list *stops; /* NULL, or further end tokens, which are in the vocabulary */
    grammar rules;
    grammar_reader reader;
    repeat_finder repeats;
    /* Masks that took long to make. */
    struct kept_mask {
        term state;
        uint64_t used_at;
        uint32_t *bits;
    } kept[MASKER_KEPT];
    uint64_t clock;
    size_t kept_terms; /* by the last tidying */
} masker;

/* `self` is zeroed, and must be freed either way. The source is settled, and outlives it. */
bool masker_start(masker *self, const lexicon *tokens, const grammar *source);
void masker_free(masker *self);
/* The state at the start of a term of the source. */
text_state masker_enter(masker *self, term original);

/* Sets bit token % 32 of mask[token / 32] for just the tokens that masker_step takes. */
void masker_fill(masker *self, const text_state *state, uint32_t *mask);
/* Returns whether the token is allowed; if not, the state is spoilt. */
bool masker_step(masker *self, text_state *state, int32_t token);
/* If more than `spare_terms` terms have piled up, frees them. Then every other state is lost. */
void masker_tidy(masker *self, text_state *state, size_t spare_terms);
/* Whether the text is whole, and nothing can be added to it. */
bool masker_is_done(masker *self, const text_state *state);
