#include "server/log.h"

#include "base/memory.h"
#include "server/writer.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

enum { MAX_PENDING_BYTES = 1000000 };

static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_t thread;
    log_level level; /* this and the format are set before any thread logs */
    log_format format;
    buffer pending;
    size_t dropped;
    bool closing, closed;
} state = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static void add_field(buffer *line, const log_field *field) {
    char number[32];
    if (field->is_number)
        snprintf(number, sizeof number, "%.*f", field->decimals, field->number);
    else if (!field->text)
        return;
    ingle_error printable;
    error_write(&printable, INGLE_OK, "%s", field->is_number ? number : field->text);
    const char *value = printable.message;
    if (state.format == LOG_TEXT) {
        if (field->style == LOG_NAMED)
            buffer_add_format(line, " %s=%s", field->name, value);
        else
            buffer_add_format(line, field->style == LOG_BARE ? " %s" : " (%s)", value);
        return;
    }
    buffer_add_format(line, ",\"%s\":%s", field->name, field->is_number ? value : "");
    if (!field->is_number)
        write_string(line, value);
}

static void add_line(buffer *lines, log_level level, const char *event, const log_field *fields,
                     size_t count) {
    static const char *const levels[] = {
        [LOG_INFO] = "info", [LOG_DEBUG] = "debug", [LOG_ERROR] = "error"};
    bool is_json = state.format == LOG_JSON;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    char stamp[32];
    strftime(stamp, sizeof stamp, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &(struct tm){0}));
    buffer_add_format(lines, "%s%s.%03ldZ", is_json ? "{\"time\":\"" : "", stamp,
                      now.tv_nsec / 1000000);
    if (is_json) {
        buffer_add_format(lines, "\",\"level\":\"%s\"", levels[level]);
        add_field(lines, &(log_field){"message", event});
    }
    for (size_t i = 0; i < count; i++)
        add_field(lines, &fields[i]);
    buffer_add_string(lines, is_json ? "}\n" : "\n");
}

static void write_all(const char *bytes, size_t size) {
    while (size > 0) {
        ssize_t sent = write(STDERR_FILENO, bytes, size);
        if (sent >= 0) {
            bytes += sent;
            size -= (size_t)sent;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            return;
        }
    }
}

static void *write_lines(void *unused) {
    pthread_mutex_lock(&state.lock);
    while (state.pending.size || !state.closing) {
        if (!state.pending.size && !state.pending.failed) {
            pthread_cond_wait(&state.changed, &state.lock);
            continue;
        }
        buffer lines = state.pending;
        if (state.dropped) {
            char text[96];
            snprintf(text, sizeof text, "%zu lines were dropped, because the log was not read",
                     state.dropped);
            add_line(&lines, LOG_ERROR, NULL, &(log_field){"message", text, .style = LOG_BARE}, 1);
        }
        state.pending = (buffer){0};
        state.dropped = 0;
        pthread_mutex_unlock(&state.lock);
        write_all(lines.data, lines.size);
        buffer_free(&lines);
        pthread_mutex_lock(&state.lock);
    }
    state.closed = true;
    pthread_cond_broadcast(&state.changed);
    pthread_mutex_unlock(&state.lock);
    return unused;
}

bool log_open(log_level level, log_format format, ingle_error *error) {
    state.format = format;
    state.level = level;
    return pthread_create(&state.thread, NULL, write_lines, NULL) == 0 ||
           error_set(error, INGLE_ERROR_MEMORY, "cannot start the log's thread");
}

void log_close(void) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec++;
    pthread_mutex_lock(&state.lock);
    state.closing = true;
    pthread_cond_broadcast(&state.changed);
    for (int status = 0; !state.closed && status == 0;)
        status = pthread_cond_timedwait(&state.changed, &state.lock, &deadline);
    bool closed = state.closed;
    pthread_mutex_unlock(&state.lock);
    if (closed)
        pthread_join(state.thread, NULL);
    else
        pthread_detach(state.thread);
}

static bool is_wanted(log_level level) {
    return level == LOG_ERROR || level == state.level || state.level == LOG_DEBUG;
}

void log_fields(log_level level, const char *event, const log_field *fields, size_t count) {
    if (!is_wanted(level))
        return;
    pthread_mutex_lock(&state.lock);
    if (state.pending.size < MAX_PENDING_BYTES)
        add_line(&state.pending, level, event, fields, count);
    else
        state.dropped++;
    pthread_cond_broadcast(&state.changed);
    pthread_mutex_unlock(&state.lock);
}

void log_line(log_level level, const char *format, ...) {
    if (!is_wanted(level))
        return;
    ingle_error line;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line.message, sizeof line.message, format, arguments);
    va_end(arguments);
    log_fields(level, NULL, &(log_field){"message", line.message, .style = LOG_BARE}, 1);
}

void log_step(void *user, const ingle_step_report *report) {
    (void)user;
    log_field fields[] = {
        {"message", "step", .style = LOG_BARE},
        {"sequences", .is_number = true, report->sequences},
        {"prompt", .is_number = true, report->prompt_tokens},
        {"decode", .is_number = true, report->decode_tokens},
        {"waiting", .is_number = true, report->waiting},
        {"ms", .is_number = true, report->seconds * 1000, 2},
    };
    log_fields(LOG_DEBUG, NULL, fields, COUNT_OF(fields));
}

void log_loaded(const char *name, const ingle_model *model) {
    const ingle_model_info *info = ingle_model_describe(model);
    log_line(LOG_INFO, "loaded %s: %s on %s, a context window of %d tokens, a cache of up to %s",
             name, info->format, info->device, info->context, string_bytes(info->cache_bytes).text);
}
