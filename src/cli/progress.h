/* Progress on standard error: a bar on a screen, and occasional lines in a log. */
#pragma once

#include "ingle.h"

/* These ignore `user`, which ingle_model_options shares with on_step. */
ingle_progress_fn progress_show;
ingle_notice_fn progress_notice;

/* An ingle_work_fn. From its first call, Ctrl-C cancels the work rather than end the program. */
bool progress_show_work(void *user, const char *stage, double share_done);
/* As console_fail, for work that may have been cancelled so. */
int progress_fail(const ingle_error *error);
