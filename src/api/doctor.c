/* ingle_doctor: tests and times each device, and words what it finds so that it can be shared. */
#include "base/buffer.h"
#include "device/guard.h"
#include "hub/settings.h"

#include <stdio.h>
#include <string.h>

enum { MAX_LIMIT_SECONDS = 3600 };

const char *ingle_build(void) {
    return build_identity;
}

/* How much of the text at the start of a path names folders. Those may have spaces in them. */
static size_t folders_length(const char *path) {
    hub_path home = hub_path_expand("~");
    size_t length = strcspn(path, ":;,\"'`()\n"), least = 0;
    if (strlen(home.text) > 1 && string_starts_with(path, home.text)) {
        least = strlen(home.text);
        length = least + strcspn(path + least, ":;,\"'`()\n");
    }
    while (length > least && path[length - 1] != '/')
        length--;
    return length > least ? length - 1 : least;
}

/* Drivers' messages name files. This keeps only the last part of each path, and only ASCII. */
static void copy_public(char *to, size_t size, const char *text) {
    buffer kept = {0};
    for (const char *at = text; *at; at++) {
        bool starts_path = *at == '/' && (at == text || strchr(" \n\t\"'`(=:", at[-1]));
        size_t hidden = starts_path ? folders_length(at) : 0;
        if (hidden) {
            buffer_add_string(&kept, "...");
            at += hidden - 1;
        } else {
            buffer_add_byte(&kept, *at >= ' ' && *at < 0x7F ? *at : *at == '\n' ? ' ' : '?');
        }
    }
    snprintf(to, size, "%s", buffer_string(&kept));
    buffer_free(&kept);
}

static ingle_device_state state_of(const trial *outcome) {
    if (outcome->ending == TRIAL_PASSED)
        return INGLE_DEVICE_PASSED;
    if (outcome->ending == TRIAL_FAILED)
        return INGLE_DEVICE_FAILED;
    return outcome->fault.status == INGLE_ERROR_NOT_FOUND ? INGLE_DEVICE_ABSENT
                                                          : INGLE_DEVICE_UNUSABLE;
}

static void add_speeds(ingle_device_report *report, int32_t limit_seconds) {
    trial outcome;
    if (!trial_run_in_child(report->name, (trial_task){TRIAL_SPEED}, limit_seconds, &outcome))
        trial_run_here(report->name, (trial_task){TRIAL_SPEED}, NULL, &outcome);
    if (outcome.ending != TRIAL_PASSED) {
        copy_public(report->reason, sizeof report->reason, outcome.fault.message);
        return;
    }
    report->prefill_tokens_per_second = outcome.report.prefill_tokens_per_second;
    report->decode_tokens_per_second = outcome.report.decode_tokens_per_second;
}

/* Returns whether the device opened. */
static bool examine(const char *name, bool shows_absence, const ingle_doctor_options *options,
                    ingle_device_fn *visit, void *user) {
    int32_t limit = options->timeout_seconds ? options->timeout_seconds : TRIAL_USUAL_LIMIT_SECONDS;
    trial outcome;
    guard_test(name, limit, &outcome);
    ingle_device_report report = outcome.report;
    snprintf(report.name, sizeof report.name, "%s", name);
    copy_public(report.description, sizeof report.description, outcome.report.description);
    copy_public(report.identity, sizeof report.identity, outcome.report.identity);
    report.state = state_of(&outcome);
    if (report.state != INGLE_DEVICE_PASSED)
        copy_public(report.reason, sizeof report.reason, outcome.fault.message);
    else if (!options->no_benchmark && !report.is_software)
        add_speeds(&report, limit);
    if (shows_absence || report.state != INGLE_DEVICE_ABSENT)
        visit(user, &report);
    return outcome.has_opened;
}

bool ingle_doctor(const ingle_doctor_options *options, ingle_device_fn *visit, void *user,
                  ingle_error *error) {
    ingle_doctor_options given = options ? *options : (ingle_doctor_options){0};
    if (given.timeout_seconds < 0 || given.timeout_seconds > MAX_LIMIT_SECONDS)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "timeout_seconds must be from 0 to %d, not %d", MAX_LIMIT_SECONDS,
                         given.timeout_seconds);
    if (!backend_check_name(given.device, error))
        return false;
    if (given.device && strchr(given.device, ','))
        return error_set(error, INGLE_ERROR_ARGUMENT, "name one device to test, or none for all");
    bool is_named = given.device && strcmp(given.device, "auto") != 0;
    for (gpu_walk at = {0}; !is_named && gpu_walk_next(&at);)
        at.may_have_more = examine(at.name, !at.adapter, &given, visit, user);
    examine(is_named ? given.device : backend_cpu.name, true, &given, visit, user);
    return true;
}
