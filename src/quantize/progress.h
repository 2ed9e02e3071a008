/* Tells a caller how far a task is, and turns its refusal into an error. */
#pragma once

#include "base/error.h"

typedef struct reporter {
    ingle_work_fn *on_progress;
    void *user;
} reporter;

static inline bool report(reporter to, const char *stage, size_t done, size_t total,
                          ingle_error *error) {
    return !to.on_progress || to.on_progress(to.user, stage, (double)done / (double)total) ||
           error_set(error, INGLE_ERROR_CANCELLED, "cancelled");
}

/* Remembers the last report and any refusal, so that work in the depths of an op can be stopped. */
typedef struct relay {
    reporter to;
    const char *stage;
    double share_done, seconds;
    bool is_cancelled;
} relay;

reporter relay_reporter(relay *self);

/* Repeats the last report, if that is not too recent. `to` is a relay's, or zeroed. */
static inline bool report_again(reporter to, ingle_error *error) {
    return report(to, NULL, 0, 1, error);
}
