/* Regular expressions in the dialect of ECMAScript, as automata. */
#pragma once

#include "base/buffer.h"
#include "grammar/automaton.h"

enum { REGEX_MAX_DEPTH = 64, REGEX_MAX_NODES = 100000 };

/* Accepts the texts in which the expression matches somewhere. */
const automaton *regex_compile(workshop *shop, const char *text, size_t size);
/* Accepts the texts that it matches from end to end. */
const automaton *regex_compile_whole(workshop *shop, const char *text, size_t size);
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
} regex_kind;

typedef struct regex_part {
    regex_kind kind;
    const struct regex_part *last;     /* of its children */
    const struct regex_part *previous; /* among its parent's */
    const regex_range *ranges;         /* of a set: in order, and apart */
    size_t range_count;
    int32_t min, max;
} regex_part;

/* NULL on a fault. */
const regex_part *regex_parse(workshop *shop, const char *text, size_t size);
