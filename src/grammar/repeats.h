/* Joins a reader and a ledger, to keep out the texts that repeat a key or an item, and those that
 * could only go on to. */
#pragma once

#include "grammar/ledger.h"
#include "grammar/lexicon.h"
#include "grammar/reader.h"

/* To step from a state makes the later ones invalid, but not the earlier. */
typedef struct text_state {
    term rest;
    ledger_place place;
} text_state;

/* Starts zeroed, but for the reader and the ledger's arena. */
typedef struct repeat_finder {
    grammar_reader *reader;
    ledger book;
    LIST_OF(struct search_step {
        text_state state;
        unsigned tried; /* bytes */
        bool has_tried_digit;
    })
    path;
    uint64_t *visited; /* in a search: hashes, each of which takes another's place */
    uint64_t searches;
    uint64_t harmless; /* a hash of the latest string in which no token had to be struck */
    bool has_struck;
    /* Of the tokens that are not plain: by first byte, whether one may lead into a risk from the
     * state and dangers that `surveyed` has. */
    bool is_risky[256];
    uint64_t surveyed;
} repeat_finder;

void repeats_free(repeat_finder *self);

/* Returns whether the text can still be finished after these bytes. */
bool repeats_step(repeat_finder *self, text_state *state, const uint8_t *bytes, size_t size);
/* Takes the tokens that repeats_step refuses out of a mask that the reader made. */
void repeats_strike(repeat_finder *self, const lexicon *tokens, const text_state *state,
                    const reader_outlook *outlook, uint32_t *mask);
