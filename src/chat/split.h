/* Divides a model's text, as it arrives, into reasoning, answer and tool calls. */
#pragma once

#include "chat/call.h"

typedef struct split_options {
    chat_syntax syntax;       /* a part that is NULL is not looked for */
    const json_object *tools; /* for the calls */
    bool in_reasoning;
    bool continues; /* the prompt ends in mid-text, so whitespace at the start counts */
    /* Receives TEXT, REASONING and the CALL events. Text is whole characters, and never empty. */
    void (*emit)(void *user, const ingle_event *event);
    void *user;
    bool is_json;   /* once the answer's text has begun, nothing in it is a marker */
    bool is_forced; /* a grammar holds the answer to calls */
} split_options;

typedef struct reply_splitter {
    split_options options;
    bool in_reasoning;
    bool lacks_memory;

    buffer pending; /* what is not settled yet, and all of the call that is being read */
    buffer hidden;  /* a byte for each of those: whether it is a control token's */
    matcher in;     /* over `pending` */
    buffer gap;     /* whitespace, which a marker after it would remove */
    buffer out;     /* text or reasoning, to emit */

    bool at_edge;    /* nothing but whitespace has come since the start or the last marker */
    bool drops_gap;  /* at this edge */
    bool after_call; /* the edge is a call's */
    bool has_text;

    /* For what may be garbled. */
    buffer names;              /* of the tools, for `in` */
    uint32_t name_starts[256]; /* for their first bytes, a bit for each second byte modulo 32 */
    uint8_t openers[2][256];   /* [in a word][byte]: 0, or 1 + whether a marker may begin so */
    uint32_t plain_pairs[251]; /* a cache of the same with a second byte, where none may */
    char previous;             /* the last byte of text, or a line feed at an edge */
    bool in_code;              /* after an odd number of backticks */
    bool after_broken;         /* the rest of a broken call is text */
    bool has_called;           /* the last call was whole */
    bool is_wrapped;           /* and its code fence is open */
    bool has_reasoned;
    bool quotes_tags;  /* the answer has named the tag that opens reasoning */
    bool is_unguarded; /* a strict tool's grammar may take this for reasoning */

    /* A call in mid-reasoning is held back until it is known whether the reasoning ever ends. */
    enum { DOUBT_NONE, DOUBT_WAITING, DOUBT_DISMISSED } doubt;
    size_t doubt_checked; /* bytes after the cursor in which no closing tag begins */
    bool is_draft;        /* in those, the reasoning has gone on after a call */

    call_reader call;
    size_t call_at; /* in `pending` */
    size_t sent;    /* bytes of its arguments */
    bool is_announced;
    int32_t call_count;
} reply_splitter;

void split_start(reply_splitter *self, const split_options *options);
/* `text` is whole characters. That of a control token may be a marker, but is never shown. */
void split_add(reply_splitter *self, const char *text, size_t size, bool is_control);
/* How many of the bytes that have been added may yet come out as the answer's text. */
size_t split_held_text(const reply_splitter *self);
/* Emits what was held back. `has_ended`: the model ended its turn, rather than being cut off. */
void split_finish(reply_splitter *self, bool has_ended);
void split_free(reply_splitter *self);
