/* Follows a grammar byte by byte. A state is the term for all that may still come, and is
 * TERM_NEVER once a byte was wrong; any other state can be brought to an end. */
#pragma once

#include "grammar/grammar.h"

typedef struct reader_way {
    term head, rest;
} reader_way;

typedef struct reader_row {
    term state;
    term next[256];
} reader_row;

/* Starts zeroed, but for the grammar, which must have a source. */
typedef struct grammar_reader {
    grammar *rules;
    LIST_OF(reader_row) rows; /* a term's `row` is its place here, plus one */
    uint32_t openings;
    LIST_OF(reader_way) pending, ways, chosen;
    unsigned marks; /* that the latest opening came to */
    bool bars_guards;
} grammar_reader;

void reader_free(grammar_reader *self);

term reader_step(grammar_reader *self, term state, uint8_t byte);
/* The same for a byte that ends a repeated key or item, which no guard lets pass. */
term reader_step_barred(grammar_reader *self, term state, uint8_t byte);
/* Those that may come before the next byte. */
unsigned reader_marks(grammar_reader *self, term state);

/* The place in `rows` of a state's steps for all bytes, or -1 on a fault. */
int32_t reader_make_row(grammar_reader *self, term state);
static inline int32_t reader_row_of(grammar_reader *self, term state) {
    int32_t row = self->rules->terms.items[state].row;
    return row ? row - 1 : reader_make_row(self, state);
}
/* Forgets the rows, if they have become many. */
void reader_trim(grammar_reader *self);

/* A state as the next `horizon` bytes see it. */
typedef struct reader_outlook {
    bool accepts; /* the text may end here */
    term whole;   /* the same for many states, and TERM_NEVER if no byte may follow */
    /* A run of plain characters may follow if it is no longer than `plain_room`, or else if it may
     * follow `remainder`. */
    int32_t plain_room;
    term remainder;
    /* If not TERM_NEVER: such a run may follow just if it may follow this, and is no longer than
     * `loop_room`. That is the same term however much room is left. */
    term loop;
    int32_t loop_room;
} reader_outlook;

reader_outlook reader_look(grammar_reader *self, term state, int32_t horizon);
