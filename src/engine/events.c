#include "engine/events.h"

#include "base/memory.h"

#include <string.h>

typedef struct event_node {
    struct event_node *next;
    ingle_event event;
    ingle_token_value top[]; /* and after them the text, with its NUL */
} event_node;

void events_add(event_queue *queue, const ingle_event *event) {
    size_t top_bytes = (size_t)event->top_count * sizeof *event->top;
    event_node *node =
        queue->failed ? NULL : mem_array(1, sizeof *node + top_bytes + event->text_size + 1);
    if (!node) {
        queue->failed = true;
        return;
    }
    node->event = *event;
    node->event.top = top_bytes ? memcpy(node->top, event->top, top_bytes) : NULL;
    if (event->text)
        node->event.text = memcpy(node->top + event->top_count, event->text, event->text_size);
    *(queue->first ? &queue->last->next : &queue->first) = node;
    queue->last = node;
    queue->count++;
}

void events_move(event_queue *queue, event_queue *from) {
    if (!from->first)
        return;
    *(queue->first ? &queue->last->next : &queue->first) = from->first;
    queue->last = from->last;
    queue->count += from->count;
    from->first = NULL;
    from->count = 0;
}

bool events_take(event_queue *queue, ingle_event *event) {
    free(queue->taken);
    queue->taken = queue->first;
    if (!queue->taken)
        return false;
    *event = queue->taken->event;
    queue->first = queue->taken->next;
    queue->count--;
    return true;
}

void events_free(event_queue *queue) {
    ingle_event event;
    while (events_take(queue, &event)) {
    }
}
