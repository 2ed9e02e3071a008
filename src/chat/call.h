/* Reads one tool call from just after its head, and gives its arguments as JSON while they come. */
#pragma once

#include "chat/literal.h"
#include "chat/syntax.h"
#include "chat/typing.h"

typedef enum call_event {
    CALL_READING, /* never returned */
    CALL_MORE,
    CALL_NAMED, /* `name` is known; read on */
    CALL_WHOLE,
    CALL_BROKEN, /* malformed, unfinished, or a bare form that names no tool */
} call_event;

typedef struct call_reader {
    const call_syntax *syntax;
    const call_form *form;
    const json_object *tools;
    bool any_name; /* whether or not a tool has it */

    buffer name;
    /* So many bytes of arguments.json are final. Unless the call is whole, they lack the last
     * brace, so that no client can take a broken call for a good one. */
    size_t settled;
    literal_reader arguments;

    int stage;
    const json_object *function; /* or NULL */
    unsigned types;              /* of the argument that is being read */
    buffer text;                 /* a key, or the part of a bare value that is held back */
    bool in_quotes;              /* a bare value has turned out to be a string */
    literal_reader envelope;
    bool has_arguments;
    buffer early; /* arguments that came as a string, or before the name */
} call_reader;

/* Sets up a zeroed reader. `in` has just taken the form's head. */
void call_start(call_reader *call, const call_syntax *syntax, const call_form *form,
                const json_object *tools, bool any_name, const matcher *in);
call_event call_read(call_reader *call, matcher *in);
bool call_lacks_memory(const call_reader *call);
/* Leaves it zeroed. */
void call_free(call_reader *call);
