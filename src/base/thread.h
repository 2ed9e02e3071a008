/* Starting a thread. */
#pragma once

#include <pthread.h>

/* Jinja templates and drivers' shader compilers nest more deeply than the small default stacks of
 * some systems allow. */
enum { THREAD_STACK_BYTES = 8 << 20 };

/* As pthread_create: returns 0 or an error number. */
static inline int thread_start_sized(pthread_t *thread, size_t stack_bytes, void *(*run)(void *),
                                     void *argument) {
    pthread_attr_t attributes;
    int number = pthread_attr_init(&attributes);
    if (number)
        return number;
    pthread_attr_setstacksize(&attributes, stack_bytes);
    number = pthread_create(thread, &attributes, run, argument);
    pthread_attr_destroy(&attributes);
    return number;
}

static inline int thread_start(pthread_t *thread, void *(*run)(void *), void *argument) {
    return thread_start_sized(thread, THREAD_STACK_BYTES, run, argument);
}
