/* Regular expressions in the dialect of ECMAScript, with Python's flags, as automata. */
#pragma once

#include "base/buffer.h"
#include "grammar/automaton.h"

enum { REGEX_MAX_DEPTH = 64, REGEX_MAX_NODES = 100000 };

/* Dialects differ on such things as whether \w has é. Without REGEX_POSSIBLE a text must match in
 * them all, and with it, in any. */
enum {
    REGEX_POSSIBLE = 1,
    REGEX_WHOLE = 2,   /* from end to end, rather than somewhere */
    REGEX_COUNTED = 4, /* a large count may become bounds on the length, which cost nothing */
    REGEX_MODES = 8,
};

/* The texts that the machine accepts, of `min` to `max` characters. */
typedef struct text_set {
    const automaton *machine;
    int32_t min, max;
} text_set;

/* The texts that the expression matches. */
text_set regex_compile(grammar_arena *memory, const char *text, size_t size, unsigned mode);
/* Adds an expression that matches just this text. */
void regex_add_literal(buffer *expression, const char *text, size_t size);

/* ---- Between the parser and the compiler ----------------------------------------------------- */

typedef struct regex_range {
    uint32_t low, high;
} regex_range;

typedef enum regex_kind {
    REGEX_SET,
    REGEX_SEQUENCE,
    REGEX_CHOICE,
    REGEX_REPEAT,
    REGEX_START,
    REGEX_END,
    REGEX_AHEAD,
    REGEX_NOT_AHEAD,
    REGEX_BEHIND, /* the character before is in the set */
} regex_kind;

typedef struct regex_part {
    regex_kind kind;
    struct regex_part *last;     /* of its children */
    struct regex_part *previous; /* among its parent's */
    const regex_range *ranges;   /* of a set: in order, and apart */
    size_t range_count;
    int32_t min, max;
} regex_part;

/* NULL on a fault. */
regex_part *regex_parse(grammar_arena *memory, const char *text, size_t size, bool is_wide);
