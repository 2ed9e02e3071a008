/* Trying a device out, here or in a child process, where a crash or a hang does no harm. */
#pragma once

#include "base/error.h"
#include "device/scope.h"

enum { TRIAL_USUAL_LIMIT_SECONDS = 60 };

/* Differs between builds whose kernels may. The build makes it: see cmake/identity.cmake. */
extern const char build_identity[];

typedef struct trial_task {
    enum { TRIAL_OPEN, TRIAL_TEST, TRIAL_SPEED } kind;
    const test_scope *scope; /* of a test */
} trial_task;

typedef enum trial_ending {
    TRIAL_UNFINISHED,
    TRIAL_PASSED,
    TRIAL_REFUSED,     /* the device did not open, and said why */
    TRIAL_FAILED,      /* a wrong result, an error, a crash or a hang */
    TRIAL_INTERRUPTED, /* by a signal from outside, or by lack of memory: the device may be sound */
} trial_ending;

/* A child sends the whole of this after each change. */
typedef struct trial {
    trial_ending ending;
    ingle_error fault; /* unless it passed */
    char stage[128];
    bool has_opened;
    bool is_unproven;
    bool timed_out;             /* as it may on a busy machine, whatever the device */
    ingle_device_report report; /* less its name, state and reason */
} trial;

/* `on_change` may be NULL. */
void trial_run_here(const char *name, trial_task task, void (*on_change)(const trial *),
                    trial *self);

/* Returns false if there is no program of this build to start. The limit is on each stage. */
bool trial_run_in_child(const char *name, trial_task task, int32_t limit_seconds, trial *self);
