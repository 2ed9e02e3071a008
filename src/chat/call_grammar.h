/* The grammar of function calling: markers and calls as terms, made from the same patterns by which
 * they are read. */
#pragma once

#include "chat/reply_grammar.h"
#include "chat/typing.h"
#include "grammar/schema.h"

typedef struct tool_terms {
    const char *name;
    term arguments[NOTATION_TAGS + 1]; /* in the notations that the syntax uses */
} tool_terms;

typedef struct reply_builder {
    grammar *rules;
    const reply_grammar_model *model;
    term gap; /* a little whitespace, or none */
    LIST_OF(tool_terms) tools;
    term any_arguments[NOTATION_TAGS + 1];        /* once a tool has needed them */
    const json_object *function;                  /* whose arguments are being compiled */
    const automaton *bare_texts[2 * TYPE_OBJECT]; /* by an argument's types */
} reply_builder;

/* A pattern of match.h that has no name in it. `filler` is an expression for any `*`. */
term call_grammar_pattern(reply_builder *self, const char *pattern, const char *filler);
/* The texts that do not hold the literal bytes of this pattern. */
const automaton *call_grammar_avoiding(reply_builder *self, const char *pattern);
/* The texts that begin with no marker, so that all of one is read as an answer. */
const automaton *call_grammar_unmarked(reply_builder *self, const reasoning_syntax *tags,
                                       bool reads_calls);

typedef enum tool_binding {
    BINDING_NONE,    /* its arguments are any object */
    BINDING_LENIENT, /* they fit as much of its schema as can be enforced */
    BINDING_STRICT,
} tool_binding;

/* Adds a tool to those that may be called. */
void call_grammar_add_tool(reply_builder *self, json_object *function, tool_binding binding);
/* A whole answer of calls. */
term call_grammar_calls(reply_builder *self, bool only_one);
/* Any text, in which a call to one of the tools can only be a good one. */
term call_grammar_text_with_calls(reply_builder *self);
