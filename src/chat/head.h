/* Finds where a call begins: as its syntax says, or as models garble that. */
#pragma once

#include "chat/match.h"
#include "chat/syntax.h"

/* What has come before. */
typedef struct head_place {
    bool at_edge; /* nothing but whitespace, since the start or the last marker */
    bool after_call;
    bool in_reasoning;
    bool is_exact; /* nothing garbled is looked for */
    bool is_prose; /* a garbled call needs its opening marker here */
} head_place;

typedef struct call_head {
    const call_form *form;
    const char *name; /* in the matcher's text; not for an envelope */
    size_t name_size;
    bool is_marked;  /* it is a call whether or not a tool has the name */
    bool is_guarded; /* a strict tool's grammar would have seen it too */
    bool is_wrapped; /* in a code fence or the like */
    bool at_edge;
    /* Text may look like this, so it is a call only if it is whole and what follows is no text. */
    bool is_tentative;
} call_head;

/* The matcher's names are the tools'. */
match_result head_take(const call_syntax *calls, head_place place, matcher *in, call_head *head);
/* For a head that lies between two offsets: whether one of the syntax's own forms spells it. */
bool head_is_exact(const call_syntax *calls, const matcher *in, size_t start,
                   const call_head *head);
