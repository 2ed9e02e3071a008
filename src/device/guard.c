#include "device/guard.h"

#include "device/verdicts.h"

#include <stdio.h>

enum { MAX_ADAPTERS = 8 };

bool gpu_walk_next(gpu_walk *self) {
    bool stays = self->may_have_more && self->adapter + 1 < MAX_ADAPTERS &&
                 backend_find(self->name, NULL)->has_adapters;
    self->adapter = stays ? self->adapter + 1 : 0;
    self->rank += !stays && self->name[0];
    self->may_have_more = false;
    const char *kind = backend_gpu_name(self->rank);
    if (kind && stays)
        snprintf(self->name, sizeof self->name, "%s:%d", kind, self->adapter);
    else if (kind)
        snprintf(self->name, sizeof self->name, "%s", kind);
    return kind != NULL;
}

static bool is_guarded(const char *name) {
    const backend_type *type = backend_find(name, NULL);
    return type && type->needs_self_test && (!type->is_installed || type->is_installed());
}

static void record(const verdict_key *key, const trial *outcome) {
    if (outcome->timed_out)
        verdict_forget(key);
    else
        verdict_remember(key, outcome->ending == TRIAL_FAILED ? outcome->fault.message : NULL);
}

/* A failure in any part counts against the ops, and so against every model. */
static void remember(const char *name, trial_task task, const trial *outcome) {
    if (outcome->ending == TRIAL_INTERRUPTED)
        return;
    verdict_key key = verdict_on_opening(name);
    if (is_guarded(name))
        record(&key, outcome->has_opened ? &(trial){TRIAL_PASSED} : outcome);
    if (task.kind != TRIAL_TEST || !outcome->has_opened ||
        !(is_guarded(name) || outcome->is_unproven))
        return;
    for (int32_t part = 0; part < SCOPE_PARTS; part++)
        if (outcome->ending == TRIAL_PASSED ? task.scope->has[part] : part == SCOPE_OPS) {
            key = verdict_on_kernels(name, outcome->report.identity, part);
            record(&key, outcome);
        }
}

void guard_test(const char *name, int32_t limit_seconds, trial *outcome) {
    test_scope scope = {0};
    scope_add_examples(&scope);
    trial_task task = {TRIAL_TEST, &scope};
    if (!trial_run_in_child(name, task, limit_seconds, outcome))
        trial_run_here(name, task, NULL, outcome);
    remember(name, task, outcome);
}

/* The remedy comes before the reason, which may be long enough to be cut. */
static bool refuse(const char *name, const ingle_error *fault, ingle_error *error) {
    return error_set(
        error, INGLE_ERROR_DEVICE,
        "%.64s failed its self-test (`ingle doctor --device %.64s` tries again) %.800s", name, name,
        fault->message);
}

/* A driver that may crash is worth a trial in this process only if the user named its device. */
static bool try_out(const char *name, bool is_named, trial_task task, trial *outcome,
                    ingle_error *error) {
    if (!trial_run_in_child(name, task, TRIAL_USUAL_LIMIT_SECONDS, outcome)) {
        if (!is_named && is_guarded(name))
            return error_set(error, INGLE_ERROR_UNSUPPORTED,
                             "%s has not been tested, as the ingle program of this build could not "
                             "be started from beside the library; run `ingle doctor` once, or name "
                             "the device to test it in this process",
                             name);
        trial_run_here(name, task, NULL, outcome);
    }
    remember(name, task, outcome);
    if (outcome->ending == TRIAL_FAILED || outcome->ending == TRIAL_INTERRUPTED)
        return refuse(name, &outcome->fault, error);
    return outcome->ending == TRIAL_PASSED || error_pass(&outcome->fault, error);
}

static bool is_safe_to_open(const char *name, bool is_named, ingle_error *error) {
    verdict_key key = verdict_on_opening(name);
    ingle_error fault;
    if (!verdict_recall(&key, &fault))
        return try_out(name, is_named, (trial_task){TRIAL_OPEN}, &(trial){0}, error);
    return fault.status == INGLE_OK || refuse(name, &fault, error);
}

static backend *open_wanted(const char *name, bool is_named, const backend_options *options,
                            ingle_error *error) {
    backend *device = backend_open(name, options, error);
    if (!device || is_named || !device->software)
        return device;
    backend_close(device);
    error_write(error, INGLE_ERROR_NOT_FOUND, "%s is a software adapter", name);
    return NULL;
}

/* Takes the parts that have been passed out of the scope. Fails if one was not. */
static bool recall_parts(const char *name, const char *identity, test_scope *scope,
                         ingle_error *error) {
    for (int32_t part = 0; part < SCOPE_PARTS; part++) {
        if (!scope->has[part])
            continue;
        verdict_key key = verdict_on_kernels(name, identity, part);
        ingle_error fault;
        scope->has[part] = !verdict_recall(&key, &fault);
        if (fault.status != INGLE_OK)
            return refuse(name, &fault, error);
    }
    return true;
}

backend *guard_open(const char *name, bool is_named, const test_scope *needed,
                    const backend_options *options, bool *has_opened, ingle_error *error) {
    bool is_trusted = !is_guarded(name);
    backend *device = is_trusted || is_safe_to_open(name, is_named, error)
                          ? open_wanted(name, is_named, options, error)
                          : NULL;
    *has_opened = device != NULL;
    if (!device || (is_trusted && !device->is_unproven))
        return device;
    test_scope untried = *needed;
    bool passed = recall_parts(name, device->identity, &untried, error);
    if (passed && !scope_count(&untried))
        return device;
    /* If the test brings the GPU down, nothing of ours should be on it. */
    backend_close(device);
    passed =
        passed && try_out(name, is_named, (trial_task){TRIAL_TEST, &untried}, &(trial){0}, error);
    return passed ? backend_open(name, options, error) : NULL;
}
