/* Progress on standard error: a bar on a screen, and occasional lines in a log. */
#pragma once

#include "ingle.h"

/* These ignore `user`, which ingle_model_options shares with on_step. */
ingle_progress_fn progress_show;
ingle_notice_fn progress_notice;

/* On a screen alone: of a prompt's tokens, some were cached and some have been computed since. */
void progress_show_reading(uint64_t tokens, uint64_t cached, uint64_t computed, double seconds);
/* Of a batch's requests, some were done by earlier runs, and some in the last `seconds`. */
void progress_show_requests(uint64_t total, uint64_t earlier, uint64_t done, uint64_t failed,
                            uint64_t tokens, double seconds);
/* Of a recording's seconds, some have been transcribed in the last `seconds`. */
void progress_show_hearing(double heard, double total, double seconds);

/* An ingle_work_fn. From its first call, Ctrl-C cancels the work rather than end the program. */
bool progress_show_work(void *user, const char *stage, double share_done);
/* As console_fail, for work that may have been cancelled so. */
int progress_fail(const ingle_error *error);
