/* Deterministic automata over Unicode characters. Every state of one can reach an accepting state,
 * and the first is the start. NULL accepts nothing. They live in the arena. */
#pragma once

#include "grammar/arena.h"

enum { AUTOMATON_MAX_STATES = 40000, LAST_CHARACTER = 0x10FFFF, UNBOUNDED = INT32_MAX };
enum { CHARACTER_COUNT = LAST_CHARACTER + 1 - 0x800 }; /* without the surrogates */

typedef struct automaton_edge {
    uint32_t low, high; /* no surrogate lies between them */
    int32_t to;
    bool repeats; /* an earlier edge of this state leads there too */
} automaton_edge;

typedef struct automaton_state {
    const automaton_edge *edges; /* in order, and apart */
    int32_t edge_count;
    int32_t shortest; /* characters to an accepting state; 0 if this is one */
    bool takes_plain; /* any run of plain characters may follow */
    bool ends_plain;  /* and the text may end anywhere in that run */
    bool is_loop;     /* it accepts, and all its edges lead back to it */
} automaton_state;

typedef struct automaton {
    automaton_state *states;
    int32_t count;
} automaton;

/* Plain characters stand for themselves in each kind of string, and begin no marker. */
bool automaton_is_plain(uint32_t character);

const automaton *automaton_anything(grammar_arena *memory);
const automaton *automaton_both(grammar_arena *memory, const automaton *first,
                                const automaton *second);
const automaton *automaton_without(grammar_arena *memory, const automaton *kept,
                                   const automaton *lost);
/* The state to which the character leads, or -1. */
int32_t automaton_step(const automaton_state *state, uint32_t code);
/* How many texts of `min` to `max` characters it accepts, at least; it stops counting at `most`. */
int32_t automaton_count(grammar_arena *memory, const automaton *machine, int32_t min, int32_t max,
                        int32_t most);
/* `text` is valid UTF-8. */
bool automaton_accepts(const automaton *machine, const char *text, size_t size);

/* ---- Building one from a rule ---------------------------------------------------------------- */

typedef struct automaton_builder automaton_builder;

/* Calls automaton_add_edge for each edge of the state with this key, in order. Returns whether the
 * state accepts. */
typedef bool automaton_rule(automaton_builder *builder, void *user, const int32_t *key,
                            size_t count);

/* Explores from the state with this key, and leaves out the states that lead nowhere. */
const automaton *automaton_build(grammar_arena *memory, automaton_rule *rule, void *user,
                                 const int32_t *key, size_t count);
void automaton_add_edge(automaton_builder *builder, uint32_t low, uint32_t high, const int32_t *key,
                        size_t count);
