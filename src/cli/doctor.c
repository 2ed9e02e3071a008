#include "base/system.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/flags.h"

#include <stdio.h>
#include <sys/utsname.h>

typedef struct settings {
    ingle_doctor_options options;
    bool as_json;
} settings;

static const flag doctor_flags[] = {
    {"device", "NAME", flag_name, offsetof(settings, options.device),
     "Examine only this device (default: all)"},
    {"no-benchmark", NULL, flag_switch, offsetof(settings, options.no_benchmark),
     "Test the devices, but do not time them"},
    {"timeout", "SECONDS", flag_integer, offsetof(settings, options.timeout_seconds),
     "How long a device may take over one stage (default: 60)", 1, 3600},
    {"json", NULL, flag_switch, offsetof(settings, as_json), "Print JSON"},
    {0},
};

static const char *const state_names[] = {[INGLE_DEVICE_PASSED] = "passed",
                                          [INGLE_DEVICE_FAILED] = "failed",
                                          [INGLE_DEVICE_UNUSABLE] = "unusable",
                                          [INGLE_DEVICE_ABSENT] = "absent"};

typedef struct findings {
    json_object *devices; /* NULL to print text */
    bool lacked_memory;
    bool any_passed, any_failed;
} findings;

static void print_device(const ingle_device_report *report) {
    console_print(CONSOLE_OUT, "\n%s: %s\n", report->name, state_names[report->state]);
    if (report->description[0])
        console_print(CONSOLE_OUT, "  Device     %s%s\n  Memory     %s\n", report->description,
                      report->is_software ? ", a software adapter, which auto never picks" : "",
                      string_bytes(report->memory_bytes).text);
    if (report->identity[0])
        console_print(CONSOLE_OUT, "  Driver     %s\n", report->identity);
    if (report->state == INGLE_DEVICE_PASSED)
        console_print(CONSOLE_OUT, "  Self-test  %.1f s, with errors of up to %.2g%%\n",
                      report->test_seconds, 100 * report->worst_error);
    if (report->decode_tokens_per_second > 0)
        console_print(CONSOLE_OUT, "  Speed      prefill %.0f and decode %.1f tokens/s on %s\n",
                      report->prefill_tokens_per_second, report->decode_tokens_per_second,
                      INGLE_DOCTOR_MODEL);
    if (report->reason[0])
        console_print(CONSOLE_OUT, "  %-11s%s\n",
                      report->state == INGLE_DEVICE_PASSED ? "Not timed" : "Reason",
                      report->reason);
}

static bool add_device(json_object *devices, const ingle_device_report *report) {
    json_object *entry = json_object_new_object();
    return json_append(devices, entry) && json_put_string(entry, "name", report->name) &&
           json_put_string(entry, "state", state_names[report->state]) &&
           json_put_string(entry, "reason", report->reason) &&
           json_put_string(entry, "description", report->description) &&
           json_put_string(entry, "identity", report->identity) &&
           json_put(entry, "software", json_object_new_boolean(report->is_software)) &&
           json_put_integer(entry, "memory_bytes", (int64_t)report->memory_bytes) &&
           json_put_number(entry, "test_seconds", report->test_seconds) &&
           json_put_number(entry, "worst_error", report->worst_error) &&
           json_put_number(entry, "prefill_tokens_per_second", report->prefill_tokens_per_second) &&
           json_put_number(entry, "decode_tokens_per_second", report->decode_tokens_per_second);
}

static void take_report(void *user, const ingle_device_report *report) {
    findings *found = user;
    found->any_passed |= report->state == INGLE_DEVICE_PASSED;
    found->any_failed |= report->state == INGLE_DEVICE_FAILED;
    if (found->devices)
        found->lacked_memory |= !add_device(found->devices, report);
    else
        print_device(report);
    console_status("Examining devices");
}

static bool examine(const settings *given, findings *found, ingle_error *error) {
    console_status("Examining devices");
    bool ok = ingle_doctor(&given->options, take_report, found, error);
    console_clear_status();
    return ok && (!found->lacked_memory || error_memory(error));
}

static bool report_as_text(const settings *given, const char *system, findings *found,
                           ingle_error *error) {
    console_print(CONSOLE_OUT, "ingle %s, build %s\n%s, %d cores, %s of memory\n", ingle_version(),
                  ingle_build(), system, system_core_count(),
                  string_bytes(system_memory_bytes()).text);
    return examine(given, found, error);
}

static bool report_as_json(const settings *given, const char *system, findings *found,
                           ingle_error *error) {
    json_object *report = json_object_new_object();
    bool ok = json_put_string(report, "version", ingle_version()) &&
              json_put_string(report, "build", ingle_build()) &&
              json_put_string(report, "system", system) &&
              json_put_integer(report, "cores", system_core_count()) &&
              json_put_integer(report, "memory_bytes", (int64_t)system_memory_bytes()) &&
              json_put(report, "devices", found->devices = json_object_new_array());
    ok = ok ? examine(given, found, error) && console_print_json(report, error)
            : error_memory(error);
    json_object_put(report);
    return ok;
}

int command_doctor(int argc, char **argv) {
    settings given = {0};
    command_line line = {
        .usage = "[FLAGS]",
        .about = "Tests and times each device, and prints a report to paste into a bug. A GPU that "
                 "once failed its self-test is used again if it passes now.",
        .groups = (flag_group[]){{"Flags", doctor_flags, &given}, {0}},
    };
    if (!flags_parse(&line, argc, argv))
        return line.exit_code;
    struct utsname names = {0};
    uname(&names);
    char system[sizeof names];
    snprintf(system, sizeof system, "%s %s on %s", names.sysname, names.release, names.machine);
    findings found = {0};
    ingle_error error;
    if (!(given.as_json ? report_as_json : report_as_text)(&given, system, &found, &error))
        return console_fail(&error);
    return found.any_passed && !found.any_failed ? EXIT_SUCCESS : EXIT_FAILURE;
}
