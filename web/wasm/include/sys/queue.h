/* The BSD lists that the engine uses, which wasi-libc lacks. Unlike the real ones, these are plain
 * doubly linked lists, and each item knows the head of its own. */
#pragma once

#include <stddef.h>

#define TAILQ_HEAD(name, type)     \
    struct name {                  \
        struct type *first, *last; \
    }
#define TAILQ_ENTRY(type)            \
    struct {                         \
        struct type *before, *after; \
        struct type **first, **last; \
    }

#define TAILQ_INIT(head) ((head)->first = (head)->last = NULL)
#define TAILQ_FIRST(head) ((head)->first)
#define TAILQ_LAST(head, name) ((head)->last)
#define TAILQ_EMPTY(head) (!(head)->first)
#define TAILQ_NEXT(item, link) ((item)->link.after)
#define TAILQ_PREV(item, name, link) ((item)->link.before)
#define TAILQ_FOREACH(item, head, link) for (item = (head)->first; item; item = item->link.after)

/* The pointers that lead to an item, from either side. */
#define QUEUE_FROM_BEFORE(item, link) \
    (*((item)->link.before ? &(item)->link.before->link.after : (item)->link.first))
#define QUEUE_FROM_AFTER(item, link) \
    (*((item)->link.after ? &(item)->link.after->link.before : (item)->link.last))

#define QUEUE_INSERT(item, link, ...)                           \
    do {                                                        \
        (item)->link = (__typeof__((item)->link)){__VA_ARGS__}; \
        QUEUE_FROM_BEFORE(item, link) = (item);                 \
        QUEUE_FROM_AFTER(item, link) = (item);                  \
    } while (0)
#define TAILQ_INSERT_HEAD(head, item, link) \
    QUEUE_INSERT(item, link, NULL, (head)->first, &(head)->first, &(head)->last)
#define TAILQ_INSERT_TAIL(head, item, link) \
    QUEUE_INSERT(item, link, (head)->last, NULL, &(head)->first, &(head)->last)
#define TAILQ_INSERT_BEFORE(later, item, link) \
    QUEUE_INSERT(item, link, (later)->link.before, later, (later)->link.first, (later)->link.last)

#define LIST_REMOVE(item, link)                             \
    do {                                                    \
        QUEUE_FROM_BEFORE(item, link) = (item)->link.after; \
        QUEUE_FROM_AFTER(item, link) = (item)->link.before; \
    } while (0)
#define TAILQ_REMOVE(head, item, link) LIST_REMOVE(item, link)

#define LIST_HEAD TAILQ_HEAD
#define LIST_ENTRY TAILQ_ENTRY
#define LIST_FOREACH TAILQ_FOREACH
#define LIST_INSERT_HEAD TAILQ_INSERT_HEAD
