/* With one thread, a lock has nothing to keep out and nobody is waiting for a signal. */
#pragma once

#include <errno.h>
#include <sys/types.h>
#include <time.h>

#define PTHREAD_MUTEX_INITIALIZER \
    {}
#define PTHREAD_COND_INITIALIZER \
    {}
#define PTHREAD_ONCE_INIT 0

static inline int pthread_once(pthread_once_t *once, void (*run)(void)) {
    if (!*once)
        run();
    *once = 1;
    return 0;
}

static inline int pthread_nothing(const void *object, ...) {
    (void)object;
    return 0;
}

#define pthread_mutex_init pthread_nothing
#define pthread_mutex_destroy pthread_nothing
#define pthread_mutex_lock pthread_nothing
#define pthread_mutex_unlock pthread_nothing
#define pthread_cond_init pthread_nothing
#define pthread_cond_destroy pthread_nothing
#define pthread_cond_signal pthread_nothing
#define pthread_cond_broadcast pthread_nothing
#define pthread_attr_init pthread_nothing
#define pthread_attr_destroy pthread_nothing
#define pthread_attr_setstacksize pthread_nothing
#define pthread_join pthread_nothing
/* Nothing could end the wait. */
#define pthread_cond_wait(condition, lock) __builtin_trap()
#define pthread_cond_timedwait(condition, lock, deadline) __builtin_trap()

/* Fails with EAGAIN. */
#define pthread_create pthread_refuse
int pthread_refuse(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                   void *argument);
