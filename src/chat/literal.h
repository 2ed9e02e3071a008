/* Rewrites one value as JSON while it arrives, from JSON, Python or Gemma's notation. */
#pragma once

#include "base/buffer.h"
#include "chat/match.h"

#define LITERAL_GEMMA_QUOTE "<|\"|>"

enum { LITERAL_MAX_DEPTH = 48 }; /* leaves room for the request that replays the value */

typedef enum literal_dialect {
    LITERAL_JSON,     /* strictly, but that a string may hold raw control characters */
    LITERAL_PYTHON,   /* either kind of quotes, tuples, trailing commas; True or true */
    LITERAL_KEYWORDS, /* Python, in which the value is `(key=value, ...)` */
    LITERAL_GEMMA,    /* bare keys, and strings between <|"|> with no escapes */
} literal_dialect;

typedef enum literal_event {
    LITERAL_MORE,   /* all that can be read has been */
    LITERAL_KEY,    /* a key of the outermost object has been read, with its colon */
    LITERAL_MEMBER, /* and now its value has */
    LITERAL_DONE,
    LITERAL_BAD, /* or unfinished at the end of the text */
} literal_event;

/* Starts zeroed, but for the dialect and its leniency. */
typedef struct literal_reader {
    literal_dialect dialect;
    /* It also takes what any dialect would, and the slips that leave one reading. */
    bool is_lenient;
    bool takes_bare_text; /* for Gemma: the next member is a string, with or without its quotes */
    bool is_mended;       /* a key or a string has not been written as the dialect says */
    buffer json;          /* all that has been read (buffer_free) */
    /* Offsets in `json`, of the outermost object's latest member. */
    size_t key_at, key_end;
    size_t value_at; /* 0 until the value begins */

    int state;
    const char *quote; /* that began the open string; NULL if it is bare */
    bool has_letter_escape, has_lone_backslash, may_hold_key;
    int depth;
    char nest[LITERAL_MAX_DEPTH];
} literal_reader;

literal_event literal_read(literal_reader *reader, matcher *in);
/* After LITERAL_BAD: whether all that is missing is the end of the outermost object. */
bool literal_lacks_only_end(const literal_reader *reader);
/* After LITERAL_KEY: the value has been taken from the text by someone else. */
void literal_skip_value(literal_reader *reader);
/* Whether the text is one value and nothing else but whitespace. Leaves it in reader->json. */
bool literal_read_all(literal_reader *reader, const buffer *text);

/* Keeps `size` bytes of an unfinished object, and ends them with brackets of the wrong kind. */
void literal_spoil(buffer *json, size_t size);

/* Adds text as it stands between the quotes of a JSON string. */
void literal_escape(buffer *json, const char *text, size_t size);
void literal_quote(buffer *json, const char *text, size_t size);
/* Adds the text of a valid JSON string. */
void literal_unquote(buffer *text, const char *json, size_t size);
