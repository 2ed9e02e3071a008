#include "cli/profile.h"

#include "cli/console.h"

void profile_add(profile *total, const ingle_step_report *report) {
    total->count = report->op_count;
    for (int32_t i = 0; i < report->op_count; i++) {
        total->kinds[i].kind = report->ops[i].kind;
        total->kinds[i].seconds += report->ops[i].seconds;
        total->kinds[i].bytes += report->ops[i].bytes;
        total->kinds[i].operations += report->ops[i].operations;
    }
}

static void print_rate(double amount, double seconds) {
    if (amount > 0)
        console_print(CONSOLE_OUT, " %10.1f", amount / seconds / 1e9);
    else
        console_print(CONSOLE_OUT, " %10s", "-");
}

static void print_kind(const ingle_op_profile *row, double all_seconds) {
    console_print(CONSOLE_OUT, "%-16s %10.2f %6.1f%%", row->kind, 1e3 * row->seconds,
                  100 * row->seconds / all_seconds);
    print_rate(row->bytes, row->seconds);
    print_rate(row->operations, row->seconds);
    console_print(CONSOLE_OUT, "\n");
}

void profile_print(const profile *total, const char *title) {
    ingle_op_profile all = {"all"};
    for (int32_t i = 0; i < total->count; i++) {
        all.seconds += total->kinds[i].seconds;
        all.bytes += total->kinds[i].bytes;
        all.operations += total->kinds[i].operations;
    }
    if (all.seconds == 0) {
        if (total->count)
            console_print(CONSOLE_OUT, "\n%s: this device does not time its ops\n", title);
        return;
    }
    console_print(CONSOLE_OUT, "\n%-16s %10s %7s %10s %10s\n", title, "ms", "share", "GB/s",
                  "GOP/s");
    for (int32_t i = 0; i < total->count; i++)
        if (total->kinds[i].seconds > 0)
            print_kind(&total->kinds[i], all.seconds);
    print_kind(&all, all.seconds);
}

bool profile_put(const profile *total, json_object *report, const char *key) {
    json_object *rows = json_object_new_array();
    bool ok = json_put(report, key, rows);
    for (const ingle_op_profile *at = total->kinds; ok && at < total->kinds + total->count; at++) {
        if (at->seconds == 0)
            continue;
        json_object *row = json_object_new_object();
        ok = json_append(rows, row) && json_put_string(row, "kind", at->kind) &&
             json_put_number(row, "seconds", at->seconds) &&
             json_put_integer(row, "bytes", (int64_t)at->bytes) &&
             json_put_integer(row, "operations", (int64_t)at->operations);
    }
    return ok;
}
