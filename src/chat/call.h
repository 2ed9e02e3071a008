/* Function calling: reads one tool call from just after its head, and gives its arguments as JSON
 * while they come. */
#pragma once

#include "chat/head.h"
#include "chat/literal.h"
#include "chat/typing.h"

typedef enum call_event {
    CALL_READING, /* never returned */
    CALL_MORE,
    CALL_NAMED, /* `name` is known; read on */
    CALL_WHOLE,
    CALL_BROKEN, /* malformed, unfinished, or a bare form that names no tool */
} call_event;

/* What is known of a bare value between tags. Distances are in bytes from the cursor. */
typedef struct tagged_value {
    bool in_quotes; /* it has turned out to be a string */
    bool has_lines; /* it began on a line of its own */
    bool has_break, has_opener, has_stray_closer;
    size_t sure; /* so far, it holds only text */
    bool is_unclear;
    /* From looking ahead for its closing tag. */
    size_t looked;
    int open_tags;
    bool has_left; /* the call */
    bool is_repeated, is_unbalanced;
} tagged_value;

typedef struct call_reader {
    const call_syntax *syntax;
    call_head head; /* its form is NULL outside a call */
    const json_object *tools;
    bool is_exact; /* a grammar holds the call, so that nothing in it is garbled */

    buffer name;
    /* So many bytes of arguments.json are final. Unless the call is whole, they lack the last
     * brace, so that no client can take a broken call for a good one. */
    size_t settled;
    literal_reader arguments;

    int stage;
    const json_object *function; /* or NULL */
    bool is_strict;
    buffer keys, given; /* names for match.h: the function's parameters, and those that have come */
    bool is_open;       /* it takes others too */
    bool has_others;
    bool is_unclosed;     /* so it may also lack arguments */
    unsigned stray_types; /* of what may be an argument that has lost its key */
    buffer key;           /* of the argument that is being read */
    unsigned types;       /* likewise */
    buffer text;          /* the part of a bare value that is held back */
    tagged_value value;
    literal_reader envelope;
    bool has_arguments, is_flat;
    bool is_reshaped; /* the envelope does not begin as the model wrote it */
    buffer early;     /* arguments that came as a string, or before the name */
} call_reader;

/* Sets up a zeroed reader, just after the head. */
void call_start(call_reader *call, const call_syntax *syntax, const call_head *head,
                const json_object *tools, bool is_exact);
/* The matcher's names are the tools'. */
call_event call_read(call_reader *call, matcher *in);
/* Takes note that the argument in `key` begins. */
void call_note_key(call_reader *call);
bool call_lacks_memory(const call_reader *call);
/* Leaves it zeroed. */
void call_free(call_reader *call);
