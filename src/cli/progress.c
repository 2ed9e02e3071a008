#include "cli/progress.h"

#include "base/memory.h"
#include "base/system.h"
#include "cli/console.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { BAR_COLUMNS = 16 };
static const double SCREEN_SECONDS = 0.1, LOG_SECONDS = 10;

static struct {
    char file[256];
    uint64_t start_bytes; /* left by an earlier attempt, so no part of the rate */
    double start_seconds;
    double shown_seconds;
    bool finished;
} download;

static short_string time_left(double seconds) {
    short_string result;
    int whole = (int)MIN(seconds + 1, 1e6);
    if (whole >= 3600)
        snprintf(result.text, sizeof result.text, "%dh%02dm", whole / 3600, whole / 60 % 60);
    else
        snprintf(result.text, sizeof result.text, "%dm%02ds", whole / 60, whole % 60);
    return result;
}

static short_string bar_of(double share) {
    short_string bar;
    int size = snprintf(bar.text, sizeof bar.text, "%3d%% ", (int)(MIN(share, 1) * 100));
    for (int column = 0; column < BAR_COLUMNS; column++)
        bar.text[size++] = column + 1 <= share * BAR_COLUMNS ? '#' : '-';
    bar.text[size] = '\0';
    return bar;
}

static void show_part(uint64_t done_bytes, uint64_t total_bytes, double seconds) {
    double share = total_bytes ? (double)done_bytes / (double)total_bytes : 0;
    double rate = seconds >= 1 ? (double)(done_bytes - download.start_bytes) / seconds : 0;
    char figures[128];
    int size = snprintf(figures, sizeof figures, "%s of %s", string_bytes(done_bytes).text,
                        total_bytes ? string_bytes(total_bytes).text : "?");
    if (rate > 0 && total_bytes)
        snprintf(figures + size, sizeof figures - (size_t)size, ", %s/s, %s",
                 string_bytes((uint64_t)rate).text,
                 time_left((double)(total_bytes - done_bytes) / rate).text);
    if (!console_is_screen(CONSOLE_ERR)) {
        console_note(STYLE_PLAIN, "Downloading %s: %s", download.file, figures);
        return;
    }
    console_status("%.17s %s %s", download.file, bar_of(share).text, figures);
}

bool progress_show(void *user, const char *file, uint64_t done_bytes, uint64_t total_bytes) {
    (void)user;
    if (console_take_interrupt())
        return false;
    if (!done_bytes) /* it may only be waiting, or verifying the cache */
        return true;
    double now = system_seconds();
    bool whole = total_bytes > 0 && done_bytes >= total_bytes;
    bool fresh = strncmp(file, download.file, sizeof download.file - 1) != 0 ||
                 done_bytes < download.start_bytes || (download.finished && !whole);
    if (fresh) {
        snprintf(download.file, sizeof download.file, "%s", file);
        download.start_bytes = done_bytes;
        download.start_seconds = now;
        download.finished = false;
    }
    double interval = console_is_screen(CONSOLE_ERR) ? SCREEN_SECONDS : LOG_SECONDS;
    if (whole && !download.finished) {
        console_note(STYLE_DIM, "Downloaded %s (%s)", file, string_bytes(total_bytes).text);
        download.finished = true;
    } else if (!whole && (fresh || now - download.shown_seconds >= interval)) {
        show_part(done_bytes, total_bytes, now - download.start_seconds);
        download.shown_seconds = now;
    }
    return true;
}

void progress_notice(void *user, const char *text) {
    (void)user;
    console_note(STYLE_NOTICE, "%s", text);
}

void progress_show_reading(uint64_t tokens, uint64_t cached, uint64_t computed, double seconds) {
    uint64_t done = MIN(cached + computed, tokens);
    bool can_tell = computed > 0 && seconds >= 1;
    console_status(
        "Reading %" PRIu64 " tokens %s %s", tokens, bar_of((double)done / (double)tokens).text,
        can_tell ? time_left(seconds * (double)(tokens - done) / (double)computed).text : "");
}

void progress_show_requests(uint64_t total, uint64_t earlier, uint64_t done, uint64_t failed,
                            uint64_t tokens, double seconds) {
    static double due_seconds;
    bool is_screen = console_is_screen(CONSOLE_ERR);
    if (seconds < due_seconds)
        return;
    due_seconds = seconds + (is_screen ? SCREEN_SECONDS : LOG_SECONDS);
    total = MAX(total, earlier + done);
    buffer figures = {0};
    buffer_add_format(&figures, "%" PRIu64 " of %" PRIu64, earlier + done, total);
    if (failed)
        buffer_add_format(&figures, ", %" PRIu64 " failed", failed);
    if (done && seconds >= 1)
        buffer_add_format(
            &figures, ", %.0f tokens/s, %s", (double)tokens / seconds,
            time_left(seconds * (double)(total - earlier - done) / (double)done).text);
    if (is_screen)
        console_status("%s %s", bar_of((double)(earlier + done) / (double)MAX(total, 1)).text,
                       buffer_string(&figures));
    else
        console_note(STYLE_PLAIN, "Done: %s", buffer_string(&figures));
    buffer_free(&figures);
}

void progress_show_hearing(double heard, double total, double seconds) {
    static double logged_seconds;
    short_string left = time_left(seconds * (total - heard) / MAX(heard, 1));
    if (console_is_screen(CONSOLE_ERR)) {
        console_status("Transcribing %s %s", bar_of(heard / total).text, left.text);
    } else if (seconds - logged_seconds >= LOG_SECONDS && heard < total) {
        console_note(STYLE_PLAIN, "Transcribing: %d%%, %s left", (int)(100 * heard / total),
                     left.text);
        logged_seconds = seconds;
    }
}

bool progress_show_work(void *user, const char *stage, double share_done) {
    static const char *last_stage;
    static double start_seconds, shown_seconds;
    (void)user;
    console_catch_interrupts();
    double now = system_seconds();
    bool is_screen = console_is_screen(CONSOLE_ERR), fresh = stage != last_stage;
    if (fresh)
        start_seconds = now;
    last_stage = stage;
    if (fresh || now - shown_seconds >= (is_screen ? SCREEN_SECONDS : LOG_SECONDS)) {
        bool can_tell = share_done >= 0.02 && now - start_seconds >= 1;
        short_string left = time_left(can_tell ? (now - start_seconds) * (1 / share_done - 1) : 0);
        char line[128];
        snprintf(line, sizeof line, can_tell ? "%s: %d%%, %s left" : "%s: %d%%", stage,
                 (int)(share_done * 100), left.text);
        if (is_screen)
            console_status("%s", line);
        else
            console_note(STYLE_PLAIN, "%s", line);
        shown_seconds = now;
    }
    return !console_take_interrupt();
}

int progress_fail(const ingle_error *error) {
    console_clear_status();
    return error->status == INGLE_ERROR_CANCELLED ? EXIT_INTERRUPTED : console_fail(error);
}
