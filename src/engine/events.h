/* A queue of events that owns what they point to. A zeroed queue is empty. */
#pragma once

#include "ingle.h"

typedef struct event_queue {
    struct event_node *first, *last;
    struct event_node *taken; /* kept until the next is taken, as its reader still uses it */
    int32_t count;
    bool failed; /* memory ran out; nothing is added after that */
} event_queue;

/* Copies the event with its text or its alternatives. */
void events_add(event_queue *queue, const ingle_event *event);
/* Moves all the events of `from` to the end of the queue. */
void events_move(event_queue *queue, event_queue *from);
bool events_take(event_queue *queue, ingle_event *event);
void events_free(event_queue *queue);
