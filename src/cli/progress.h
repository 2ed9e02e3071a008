/* Download progress on standard error: a bar on a screen, and occasional lines in a log. */
#pragma once

#include "ingle.h"

/* Ignores `user`, which ingle_model_options shares with on_step. */
ingle_progress_fn progress_show;
