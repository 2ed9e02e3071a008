/* What the two halves of the parser share: expressions.c and statements.c. */
#pragma once

#include "template/syntax.h"

typedef struct parser {
    runtime *run;
    const lexeme *ahead;
    dict *names;
    unsigned mentions; /* a bit for each reserved name seen in this macro */
    int nesting;
    bool in_loop;
} parser;

/* A list being built. */
typedef struct node_list {
    node *first;
    node *last;
} node_list;

void parser_append(node_list *list, node *item);
node *parser_node(parser *in, node_kind kind, node *left);
void parser_advance(parser *in);
/* `spelling` is a name or a symbol. */
bool parser_sees(const parser *in, const char *spelling);
bool parser_takes(parser *in, const char *spelling);
void parser_expect(parser *in, const char *spelling);
/* Before each item between brackets: takes the comma, or takes `close` and returns false. */
bool parser_continues(parser *in, const node_list *list, const char *close);
/* Counts one more level of nesting; the caller counts it off. */
void parser_nest(parser *in);

value parser_word(parser *in);
node *parser_variable(parser *in);
node *parser_expression(parser *in);
/* Expressions with commas between them. In `for` and `if`, they take no inline `if`. */
node *parser_tuple(parser *in, bool takes_if);
/* One filter, without the bar before it. */
node *parser_filter(parser *in, node *operand);
