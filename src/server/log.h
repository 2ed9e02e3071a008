/* Lines on standard error. A thread of its own writes them, so that a full pipe or a paused
 * terminal holds up nothing: lines are dropped instead, and counted. Any thread may log. */
#pragma once

#include "base/error.h"

typedef enum log_level { LOG_INFO, LOG_DEBUG, LOG_ERROR } log_level;

typedef enum log_format { LOG_TEXT, LOG_JSON } log_format;

/* A number or text. Text that is NULL is left out. */
typedef struct log_field {
    const char *name, *text;
    bool is_number;
    double number;
    int decimals;
    enum { LOG_NAMED, LOG_BARE, LOG_ASIDE } style; /* as text: name=value, value, or (value) */
} log_field;

bool log_open(log_level level, log_format format, ingle_error *error);
/* Waits a second at most for the last lines to be written. */
void log_close(void);

/* Control characters become question marks. */
void log_line(log_level level, const char *format, ...) PRINTF_LIKE(2);
/* `event` is the message of a JSON line. A line of text has only the fields. */
void log_fields(log_level level, const char *event, const log_field *fields, size_t count);
void log_loaded(const char *name, const ingle_model *model);
/* For ingle_model_options.on_step. */
void log_step(void *user, const ingle_step_report *report);
