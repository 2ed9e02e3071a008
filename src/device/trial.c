#include "device/trial.h"

#include "backend/backend.h"
#include "base/system.h"
#include "device/speed.h"

#include <stdio.h>

typedef struct progress {
    trial *state;
    void (*on_change)(const trial *);
} progress;

static void note_stage(void *user, const char *stage) {
    const progress *self = user;
    snprintf(self->state->stage, sizeof self->state->stage, "%s", stage);
    if (self->on_change)
        self->on_change(self->state);
}

static bool identify(const char *name, trial *self) {
    backend *device = backend_open(name, &(backend_options){0}, &self->fault);
    if (!device)
        return false;
    ingle_device_report *report = &self->report;
    snprintf(report->description, sizeof report->description, "%s", device->description);
    snprintf(report->identity, sizeof report->identity, "%s", device->identity);
    report->memory_bytes = device->memory_bytes;
    report->is_software = device->software;
    self->is_unproven = device->is_unproven;
    backend_close(device);
    return true;
}

static trial_ending work(const char *name, trial_task task, stage_listener listener, trial *self) {
    stage_begin(listener, "opening the driver");
    if (!(self->has_opened = identify(name, self)))
        return TRIAL_REFUSED;
    double start = system_seconds();
    bool ok =
        task.kind == TRIAL_OPEN ||
        (task.kind == TRIAL_TEST
             ? self_test_run(name, task.scope, listener, &self->report.worst_error, &self->fault)
             : speed_measure(name, listener, &self->report, &self->fault));
    self->report.test_seconds = system_seconds() - start;
    if (ok)
        return TRIAL_PASSED;
    return self->fault.status == INGLE_ERROR_MEMORY ? TRIAL_INTERRUPTED : TRIAL_FAILED;
}

void trial_run_here(const char *name, trial_task task, void (*on_change)(const trial *),
                    trial *self) {
    *self = (trial){0};
    self->ending =
        work(name, task, (stage_listener){note_stage, &(progress){self, on_change}}, self);
    if (on_change)
        on_change(self);
}
