/* Filters, tests, methods and global functions: a table for each group, one way to call them. */
#pragma once

#include "template/value.h"

enum { BUILTIN_MAX_PARAMETERS = 4 };

typedef struct call {
    value self;       /* what is filtered or tested, or whose method this is */
    value positional; /* a tuple that lasts only as long as the call */
    dict *keywords;   /* NULL if there are none */
    /* Filled by builtin_call. */
    value named[BUILTIN_MAX_PARAMETERS]; /* by the builtin's parameters; missing if not given */
    int variant;
} call;

typedef struct builtin {
    const char *name;
    value (*function)(runtime *run, const call *given);
    /* Names, each followed by '!' if it is required and else by a space; or "*" for anything. */
    const char *parameters;
    int variant; /* lets several builtins share a function */
} builtin;

/* Each ends with a row that has no name. */
extern const builtin builtin_value_filters[], builtin_sequence_filters[], builtin_tests[],
    builtin_functions[];

/* These return NULL for an unknown name. */
const builtin *builtin_find(const builtin *table, value name);
const builtin *builtin_filter(value name);
const builtin *builtin_method(value object, value name);

value builtin_call(runtime *run, const builtin *callee, call *given);
/* A function value that remembers its `self`. */
value builtin_bind(runtime *run, const builtin *callee, value self);

/* An attribute of `loop`, or missing. */
value loop_attribute(runtime *run, struct loop *state, value name);
