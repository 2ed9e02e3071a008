/* Context-free grammars over bytes. A term stands for a set of texts, and equal terms are one. What
 * may still follow a part of a text is a term too, so a reader's whole state is one number. */
#pragma once

#include "grammar/number.h"
#include "grammar/regex.h"

typedef int32_t term;

enum {
    TERM_NEVER, /* no text at all; also the result after a fault */
    TERM_EMPTY, /* the empty text */
    GRAMMAR_MAX_TERMS = 4000000,
    GRAMMAR_CONTROL = 0xFF, /* comes before the spelling of a control token, and never in UTF-8 */
};

/* How the characters of a text are written. */
typedef enum text_style {
    STYLE_JSON,   /* between double quotes, with escapes */
    STYLE_PYTHON, /* the same, but that a slash has no escape */
    STYLE_RAW,
    STYLE_FREE, /* raw, and control tokens may spell them */
} text_style;

/* A grammar cannot compare keys or items, so it leaves marks for a ledger, which can. */
enum {
    MARK_DISTINCT = 1,  /* the byte before opened an array or object in which nothing may repeat */
    MARK_GUARD = 2,     /* the next byte ends a key or an item, which must be new */
    MARK_TAGS = 4,      /* members between tags begin here, and no key of theirs may repeat */
    MARK_TAG_KEY = 8,   /* the key of one begins here */
    MARK_TAG_NEXT = 16, /* another may follow here */
    MARK_END = 32,      /* the reader's: the whole text may end here */
    MARK_KNOWN = 64,    /* likewise: it has found the state's marks */
};

typedef enum term_kind {
    KIND_NEVER,
    KIND_EMPTY,
    KIND_BYTE,      /* from a to b */
    KIND_SEQUENCE,  /* a, then b */
    KIND_CHOICE,    /* a or b */
    KIND_REPEAT,    /* a, from `min` to `max` times */
    KIND_RULE,      /* its body */
    KIND_CHARACTER, /* any that leads from state b of texts[a] where its edge `min` does */
    KIND_TEXT,      /* from `min` to `max` characters of texts[a], from its state b */
    KIND_NUMBER,    /* what may follow the prefix with number a */
    KIND_MARK,      /* the empty text, with the marks a */
    KIND_BORROWED,  /* term a of the source, which is a rule if b is set */
} term_kind;

typedef struct term_entry {
    uint8_t kind;
    bool is_live;  /* it stands for some text */
    uint8_t marks; /* the reader's */
    int32_t a, b, min, max;
    term body;          /* what term_body gives; 0 until that is known */
    int32_t row;        /* the reader's */
    uint32_t opened[2]; /* likewise */
} term_entry;

typedef struct grammar_text {
    const automaton *machine;
    text_style style;
    /* [n][state]: the fewest characters, and at least n, that lead to an accepting state */
    const int32_t *shortest;
} grammar_text;

/* Starts zeroed. */
typedef struct grammar {
    grammar_arena memory;
    LIST_OF(term_entry) terms;
    term *slots;
    size_t slot_count;
    const struct grammar *source; /* or NULL */
    LIST_OF(grammar_text) texts;
    numbering prefixes; /* of numbers */
    numbering expressions;
    numbering recipes; /* of sets and texts; a value is one more than the result's index */
    LIST_OF(text_set) sets;
    unsigned marks; /* all that it has */
} grammar;

bool grammar_start(grammar *self);
void grammar_free(grammar *self);
/* Finds the live terms from `first` on. Their rules have bodies, and earlier terms are settled. */
void grammar_settle(grammar *self, term first);
/* Forgets the terms from `first` on. */
void grammar_truncate(grammar *self, term first);
size_t grammar_bytes(const grammar *self);

/* Reading makes terms, so a reader has a grammar of its own. It borrows the terms of a settled
 * source one by one as it comes to them, and any number of threads may share that. */
bool grammar_start_from(grammar *self, const grammar *source);
term term_borrow(grammar *self, term original);
/* Forgets all terms but those in `state`. Returns its new number. */
term grammar_collect(grammar *self, term state);

/* regex_compile, automaton_both and automaton_without, once for the same arguments. */
text_set grammar_regex(grammar *self, const char *text, size_t size, unsigned mode);
const automaton *grammar_both(grammar *self, const automaton *first, const automaton *second);
const automaton *grammar_without(grammar *self, const automaton *kept, const automaton *lost);
static inline const automaton *grammar_pattern(grammar *self, const char *text, size_t size) {
    return grammar_regex(self, text, size, 0).machine;
}

term term_byte(grammar *self, int low, int high);
term term_bytes(grammar *self, const char *bytes, size_t size);
term term_string(grammar *self, const char *text);
term term_then(grammar *self, term first, term second);
term term_or(grammar *self, term first, term second);
term term_maybe(grammar *self, term part);
/* `part` must not hold the empty text. `max` may be UNBOUNDED. */
term term_repeat(grammar *self, term part, int32_t min, int32_t max);
/* A new rule may be used before its body is set, and in that, but not to begin a sequence there. */
term term_rule(grammar *self);
void term_define(grammar *self, term rule, term body);
term term_text(grammar *self, const automaton *machine, text_style style, int32_t min, int32_t max);
term term_mark(grammar *self, unsigned marks);
term term_number(grammar *self, const number_range *range, bool is_integer);

term term_join(grammar *self, const term *parts, size_t count);
#define TERM_JOIN(self, ...) \
    term_join(self, (const term[]){__VA_ARGS__}, sizeof((const term[]){__VA_ARGS__}) / sizeof(term))

/* ---- For the reader -------------------------------------------------------------------------- */

term term_character(grammar *self, int32_t text, int32_t state, int32_t edge);
term term_text_from(grammar *self, int32_t text, int32_t state, int32_t min, int32_t max);
/* Of a character, a number or a borrowed term. */
term term_body(grammar *self, term whole);
/* The ways to write a character that leads where this edge, which does not repeat, does. */
term term_spell(grammar *self, const automaton_state *state, int32_t edge, text_style style);
