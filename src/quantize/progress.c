#include "quantize/progress.h"

#include "base/system.h"

static const double REPEAT_SECONDS = 0.1;

static bool pass_on(void *user, const char *stage, double share_done) {
    relay *self = user;
    double now = system_seconds();
    if (stage) {
        self->stage = stage;
        self->share_done = share_done;
    }
    if (!self->is_cancelled && (stage || now - self->seconds >= REPEAT_SECONDS)) {
        self->is_cancelled = !self->to.on_progress(self->to.user, self->stage, self->share_done);
        self->seconds = now;
    }
    return !self->is_cancelled;
}

reporter relay_reporter(relay *self) {
    return (reporter){self->to.on_progress ? pass_on : NULL, self};
}
