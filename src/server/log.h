/* Lines on standard error. A thread of its own writes them, so that a full pipe or a paused
 * terminal holds up nothing: lines are dropped instead, and counted. Any thread may log. */
#pragma once

#include "base/error.h"

typedef enum log_level { LOG_INFO, LOG_DEBUG, LOG_ERROR } log_level;

bool log_open(log_level level, ingle_error *error);
/* Waits a second at most for the last lines to be written. */
void log_close(void);

/* Control characters become question marks. */
void log_line(log_level level, const char *format, ...) PRINTF_LIKE(2);
void log_loaded(const char *name, const ingle_model *model);
/* For ingle_model_options.on_step. */
void log_step(void *user, const ingle_step_report *report);
