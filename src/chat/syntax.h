/* How each kind of model marks its reasoning and its tool calls. Patterns are those of match.h, and
 * each list ends in NULL. */
#pragma once

#include "base/error.h"

typedef struct reasoning_syntax {
    const char *name;
    const char *open, *close; /* literal */
    const char *headers[5];   /* patterns that are dropped from the answer, and begin a new part */
    const char *cut;          /* what ends the reasoning when its budget is spent */
    const char *cut_again;    /* if not NULL, what does so should the model reopen it */
    /* For a reply that is bound, or NULL: what follows `close`; the header that an answer of text
     * must have; and an expression for the `*` in that. */
    const char *resume, *answer, *answer_filler;
    const char *garbled_open; /* a pattern, or NULL */
    bool is_harmony;
} reasoning_syntax;

typedef enum call_body {
    BODY_ENVELOPE, /* {"name": ..., "arguments": {...}}; for the rest, the head has the name */
    BODY_JSON,
    BODY_KEYWORDS, /* (key='value', ...) */
    BODY_GEMMA,
    BODY_TAGS, /* each key and its bare value between markers */
} call_body;

typedef enum call_place {
    CALL_ANYWHERE,
    CALL_FIRST, /* where the answer or a part of it begins, or after a call or a lead */
    CALL_NEXT,  /* only after a call */
} call_place;

typedef struct call_form {
    const char *head;
    call_body body;
    const char *tail; /* or NULL. The end of the answer does as well */
    call_place place;
    bool is_bare; /* ordinary text looks like this too, so only a tool's name makes it a call */
    const char *filler; /* an expression for what a call that is bound may have at the head's `*` */
    bool is_tentative;  /* see head.h */
} call_form;

/* The literal text of calls, for prompts whose template does not write them:
 * start head NAME middle ARGUMENTS tail gap head NAME middle ARGUMENTS tail end */
typedef struct call_spelling {
    const char *start, *head, *middle, *tail, *gap, *end;
} call_spelling;

/* What models write in place of a syntax, in the patterns of pattern.h; any may be NULL. */
typedef struct call_garbling {
    const call_form *forms;
    const char *opener;
    const char *joints;  /* between the name, which is the KNOWN one, and the arguments */
    const char *closers; /* in any number and order */
    /* For arguments between tags. In a value's patterns its own key is KNOWN, and elsewhere any. */
    const char *key, *key_start;
    const char *value_start, *value_end;
    const char *end;        /* after a value that is closed */
    const char *abrupt_end; /* after one that is not */
    const char *early_end;  /* which more arguments follow */
    size_t id_bytes;        /* of an id that follows the name, or 0 */
} call_garbling;

typedef struct call_syntax {
    const char *name;
    const call_form *forms; /* the first that matches counts; the list ends in a NULL head */
    const char *leads[4];   /* may come before a head */
    const char *closers[5]; /* dropped after a call */
    struct {
        const char *key, *value_end, *end;
        /* Literal. In a call that a grammar holds, these end a value that was left unclosed, and so
         * cannot be in one: the start of a key; and the end of the call, or NULL. */
        const char *next_key, *last;
    } tags;                  /* for BODY_TAGS */
    const char *name_prefix; /* dropped from a name, if not NULL */
    const char *end_token;   /* or NULL: with this the model awaits the results */
    call_spelling spelling;  /* or all NULL */
    const call_garbling *garbled;
} call_syntax;

/* Either is NULL if its parser is "none". */
typedef struct chat_syntax {
    const reasoning_syntax *reasoning;
    const call_syntax *calls;
} chat_syntax;

/* Chooses each by its name, or if that is NULL or "auto", by what a template's source holds. */
bool syntax_choose(const char *reasoning_name, const char *calls_name, const char *source,
                   chat_syntax *syntax, ingle_error *error);

/* What a model that has learnt no syntax is taught. */
const call_spelling *syntax_plain_spelling(void);

/* Whether this text is part of a lead, or of a head that is not bare. */
bool syntax_may_open_call(const call_syntax *calls, const char *text, size_t size);
