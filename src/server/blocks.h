/* An answer's events as a row of blocks, each opened, added to and closed. A protocol streams those
 * steps, and its whole reply is the closed blocks. For jobs with one choice. */
#pragma once

#include "server/job.h"

enum { BLOCKS_LIST_COUNT = 2 }; /* the choice's text and its first lists are in use here */

typedef enum block_kind { BLOCK_NONE, BLOCK_REASONING, BLOCK_TEXT, BLOCK_CALL } block_kind;

/* Zeroed before the first. */
typedef struct block {
    block_kind kind;
    int32_t index;
    const buffer *content; /* so far: the text, or a call's arguments */
    const char *name;      /* of the tool */
    char call_id[sizeof((ingle_event *)0)->call_id];
} block;

typedef struct block_writer {
    /* These two are called only in a stream. */
    void (*open)(job *work, const block *self);
    void (*add)(job *work, const block *self, const char *text, size_t size);
    /* Adds the block to a list of JSON values, unless it returns false to give its index up. */
    bool (*close)(job *work, const block *self, bool is_whole, buffer *list);
} block_writer;

void blocks_take(job *work, const block_writer *writer, block *self, const ingle_event *event);
/* The list of those that are closed, without brackets. */
const buffer *blocks_closed(const job *work);

/* Begins an event that has its type both as its name and as its first member. */
void blocks_open_event(buffer *out, const char *prefix, const char *type);
void blocks_close_event(buffer *out);
