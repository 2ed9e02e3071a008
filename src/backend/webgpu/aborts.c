/* wgpu-native has no way to report a device that is lost in mid-step but to abort. POSIX lets a
 * handler leave abort() for good, which spares the process and its other models. */
#include "backend/webgpu/native.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

static _Thread_local sigjmp_buf *way_out;
static struct sigaction other_handler;

/* An abort that is not the library's goes wherever it would have gone. */
static void on_abort(int number) {
    if (way_out)
        siglongjmp(*way_out, 1);
    sigaction(number, &other_handler, NULL);
    raise(number);
}

static void catch_aborts(void) {
    struct sigaction ours = {.sa_handler = on_abort, .sa_flags = SA_NODEFER};
    sigaction(SIGABRT, &ours, &other_handler);
}

/* ingle's library may be unloaded before the process ends. */
__attribute__((destructor)) static void stop_catching(void) {
    struct sigaction now;
    if (sigaction(SIGABRT, NULL, &now) == 0 && now.sa_handler == on_abort)
        sigaction(SIGABRT, &other_handler, NULL);
}

bool native_survives(void (*work)(void *context), void *context) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, catch_aborts);
    sigjmp_buf here;
    if (sigsetjmp(here, 0)) {
        way_out = NULL;
        return false;
    }
    way_out = &here;
    work(context);
    way_out = NULL;
    return true;
}
