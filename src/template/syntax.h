/* A template's source as tokens, and as a tree. */
#pragma once

#include "template/builtin.h"

typedef enum lexeme_kind {
    LEXEME_END,
    LEXEME_TEXT,
    LEXEME_NAME,
    LEXEME_CONSTANT,
    LEXEME_SYMBOL, /* also "{{", "}}", "{%" and "%}" */
} lexeme_kind;

typedef struct lexeme {
    lexeme_kind kind;
    int line;
    value content; /* a constant's value, or else the spelling */
    const struct lexeme *next;
} lexeme;

/* The last lexeme is LEXEME_END, and is its own next. */
const lexeme *template_lex(runtime *run, const char *source, size_t size);

/* The comments name the fields that each kind uses. Lists are chained through `next`. */
typedef enum node_kind {
    NODE_CONSTANT,    /* constant */
    NODE_NAME,        /* name, constant; as a parameter or in `with`, left is its value or NULL */
    NODE_LIST,        /* list */
    NODE_TUPLE,       /* list */
    NODE_DICT,        /* list: keys and values in turn */
    NODE_ATTRIBUTE,   /* left.constant */
    NODE_ITEM,        /* left[right] */
    NODE_SLICE,       /* left[list]: start, stop and step */
    NODE_CALL,        /* left(list); in a call block, body is the macro that is its caller */
    NODE_FILTER,      /* left | constant(list), builtin */
    NODE_TEST,        /* left is constant(list), builtin */
    NODE_KEYWORD,     /* an argument: constant=left */
    NODE_SPREAD,      /* an argument: *left, or **left if the operation is OPERATOR_POWER */
    NODE_NOT,         /* left */
    NODE_SIGN,        /* left, times constant: 1 or -1 */
    NODE_AND,         /* left, right */
    NODE_OR,          /* left, right */
    NODE_BINARY,      /* left operation right */
    NODE_COMPARE,     /* left, list: each an operation and a right */
    NODE_CONDITIONAL, /* left if condition else right */
    NODE_CAPTURE,     /* the output of its statement's body; the first thing evaluated */
    NODE_LAMBDA,      /* a macro: constant(list) body, mentions */

    NODE_OUTPUT, /* right, and perhaps a body to capture */
    NODE_IF,     /* list: each a body and a condition, which is NULL for `else` */
    NODE_FOR,    /* for left in right if condition, recursive: body, else list */
    NODE_SET,    /* left = right, and perhaps a body to capture */
    NODE_WITH,   /* list of NODE_SET, body */
    NODE_BREAK,
    NODE_CONTINUE,
} node_kind;

/* The names that the language itself binds have the first indexes. */
enum { NAME_LOOP, NAME_CALLER, NAME_VARARGS, NAME_KWARGS, NAME_RESERVED };

typedef struct node {
    node_kind kind;
    int line;
    int name;
    operator_kind operation;
    unsigned mentions; /* a bit for each reserved name that the body uses */
    bool recursive;
    value constant;
    const builtin *builtin; /* NULL if unknown, which is an error only if it is reached */
    struct node *left, *right, *condition, *list, *body, *next;
} node;

struct template_tree {
    arena memory;
    const node *body;
    dict *names; /* from each variable's name to its index */
};

/* Fills the body and the names. */
void template_build(runtime *run, const lexeme *first, template_tree *tree);

/* The output of a template, with run->globals set. */
value template_execute(runtime *run, const node *body);
