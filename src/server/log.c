#include "server/log.h"

#include "base/buffer.h"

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
    log_level level; /* set before any thread logs */
    buffer pending;
    size_t dropped;
    bool closing, closed;
} state = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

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
        if (state.dropped)
            buffer_add_format(&lines, "%zu lines were dropped, because the log was not read\n",
                              state.dropped);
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

bool log_open(log_level level, ingle_error *error) {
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

void log_line(log_level level, const char *format, ...) {
    if (!is_wanted(level))
        return;
    ingle_error line;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line.message, sizeof line.message, format, arguments);
    va_end(arguments);
    error_write(&line, INGLE_OK, "%s", line.message); /* which makes it printable */
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    char stamp[32];
    strftime(stamp, sizeof stamp, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &(struct tm){0}));
    pthread_mutex_lock(&state.lock);
    if (state.pending.size < MAX_PENDING_BYTES)
        buffer_add_format(&state.pending, "%s.%03ldZ %s\n", stamp, now.tv_nsec / 1000000,
                          line.message);
    else
        state.dropped++;
    pthread_cond_broadcast(&state.changed);
    pthread_mutex_unlock(&state.lock);
}

void log_step(void *user, const ingle_step_report *report) {
    (void)user;
    log_line(LOG_DEBUG, "step sequences=%d prompt=%d decode=%d waiting=%d ms=%.2f",
             report->sequences, report->prompt_tokens, report->decode_tokens, report->waiting,
             report->seconds * 1000);
}

void log_loaded(const char *name, const ingle_model *model) {
    const ingle_model_info *info = ingle_model_describe(model);
    log_line(LOG_INFO, "loaded %s: %s on %s, a context window of %d tokens, a cache of up to %s",
             name, info->format, info->device, info->context, string_bytes(info->cache_bytes).text);
}
