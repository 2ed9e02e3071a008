/* Finds the keys and items that repeat. It lexes the text from the first array or object that the
 * grammar marks, and compares values by their hashes, whichever way they are spelt. */
#pragma once

#include "grammar/grammar.h"

enum { LEDGER_NUMBER_BYTES = 48 };

/* An array or object that is open. */
typedef struct ledger_frame {
    uint64_t hash;    /* of its whole members */
    uint64_t key;     /* of the member that is being read */
    uint64_t context; /* those two, of all the frames around it */
    int32_t number;   /* from 1; 0 if nothing is open */
    int32_t set;      /* the number of the outermost distinct array that it is or lies in, or 0 */
    int32_t outer;    /* its place in `frames` */
    uint8_t kind, depth;
    bool is_distinct;
} ledger_frame;

/* A point in the text; zeroed at its start. To step from one makes all later ones invalid. */
typedef struct ledger_place {
    ledger_frame frame;
    uint64_t value; /* the hash of the latest value or key, or of as much as has come */
    uint64_t before_quote;
    int32_t note_count, frame_count;
    /* By depth: the key or item that is being read, or must come, may yet be a repeat. */
    uint32_t risks;
    uint32_t code; /* of an escape */
    uint8_t mode, size;
    bool in_key, has_value;
    bool was_safe; /* the last byte ended all risk, though it may have begun another */
    char number[LEDGER_NUMBER_BYTES];
} ledger_place;

/* Starts zeroed, but for the arena. */
typedef struct ledger {
    grammar_arena *memory;
    LIST_OF(ledger_frame) frames;
    LIST_OF(struct ledger_note {
        uint64_t hash;
        int32_t earlier; /* in its bucket, plus one */
    })
    notes;
    int32_t *buckets; /* each has its latest note, plus one */
    size_t bucket_count;
} ledger;

void ledger_free(ledger *self);

/* Returns whether the byte ends a key or an item that is a repeat. */
bool ledger_take(ledger *self, ledger_place *at, uint8_t byte);
/* Follows ledger_take, with the marks of the state that the byte led to. */
void ledger_mark(ledger *self, ledger_place *at, uint8_t byte, unsigned marks);

/* What a token must have, in the terms of a lexicon's `ahead`, to lead from here into a risk. */
unsigned ledger_dangers(const ledger_place *at);
/* Equal for places from which the same texts lead to repeats. */
uint64_t ledger_signature(const ledger_place *at);
/* The same throughout a string that is never compared; 0 outside one. */
uint64_t ledger_idle_signature(const ledger_place *at);
/* Whether it is in a number that further digits hardly change. */
bool ledger_is_saturated(const ledger_place *at);
