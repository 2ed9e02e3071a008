/* Sets a device's kernels against the reference back end, in the calling process. */
#pragma once

#include "base/error.h"
#include "device/scope.h"

/* Told of each piece of work before it begins. `stage` reads well after "while". */
typedef struct stage_listener {
    void (*begin)(void *user, const char *stage);
    void *user;
} stage_listener;

static inline void stage_begin(stage_listener listener, const char *stage) {
    if (listener.begin)
        listener.begin(listener.user, stage);
}

/* The most that a listener is told of. */
int32_t self_test_stages(const test_scope *scope);

/* Of the largest value in a row. It finds broken kernels, and does not judge rounding. */
#define SELF_TEST_TOLERANCE 0.04

/* Opens the named back end a few times. A wrong result is INGLE_ERROR_DEVICE. Ops that the device
 * refuses in `measure` are left out, as it would refuse a model for them too. `worst_error` is
 * raised to the largest that is seen, on the tolerance's scale. */
bool self_test_run(const char *name, const test_scope *scope, stage_listener listener,
                   double *worst_error, ingle_error *error);
