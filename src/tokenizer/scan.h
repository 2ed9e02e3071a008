/* A JSON reader that builds no tree, for the megabytes of vocabulary and merges. The first fault
 * sets `failed` and the error; everything returns false from then on. */
#pragma once

#include "base/buffer.h"
#include "tokenizer/settings.h"

typedef struct scanner {
    const char *start, *at, *end;
    ingle_error *error;
    bool failed;
    bool just_opened; /* no comma is due before the next item */
} scanner;

/* The next byte after any whitespace, which stays unread; 0 at the end. */
char scan_peek(scanner *scan);
/* Reads '[' or '{'. */
bool scan_open(scanner *scan, char bracket);
/* Whether the open array has another item; reads the ']' if not. */
bool scan_item(scanner *scan);
/* Reads the next key of the open object and its colon, or else the '}'. */
bool scan_key(scanner *scan, buffer *spare, slice *key);
/* The text lies in the file, or in `spare` if it has escapes. It is valid UTF-8. */
bool scan_string(scanner *scan, buffer *spare, slice *text);
/* Numbers past INT32_MAX read as that. */
bool scan_whole_number(scanner *scan, int32_t *number);
/* Rounded as tokenizers rounds it, since ties between sums of scores hang on the last bit. */
bool scan_number(scanner *scan, double *number);
/* Steps over a value, checking no more than that its strings and brackets close. */
bool scan_skip(scanner *scan);
/* Reads a value through json-c. */
bool scan_value(scanner *scan, json_object **value);
/* Checks that only whitespace is left. */
bool scan_finish(scanner *scan);
