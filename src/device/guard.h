/* Keeps a GPU that we may never have seen from being used before it has passed the self-test. */
#pragma once

#include "backend/backend.h"
#include "device/trial.h"

/* As backend_open, once the device has passed the parts of the test in `needed`. If the user did
 * not name the device, a software adapter counts as not found. `has_opened` says whether it got as
 * far as that, even if it then failed the test. */
backend *guard_open(const char *name, bool is_named, const test_scope *needed,
                    const backend_options *options, bool *has_opened, ingle_error *error);

/* Runs the self-test on any device, with an example of each format, whatever is remembered, and
 * remembers what it finds. With no program to start as a child, it runs in this process. */
void guard_test(const char *name, int32_t limit_seconds, trial *outcome);

/* The GPUs to try, the best first: `for (gpu_walk at = {0}; gpu_walk_next(&at);)`. */
typedef struct gpu_walk {
    char name[32];
    bool may_have_more; /* set this if the device opened, and the next adapter is tried */
    size_t rank;
    int32_t adapter;
} gpu_walk;

bool gpu_walk_next(gpu_walk *self);
