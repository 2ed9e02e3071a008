/* Both ends of a trial in a child process. The child is a fresh program, not a fork: the caller may
 * have threads, and Metal does not work after a fork. */
#include "base/buffer.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/system.h"
#include "device/trial.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef __APPLE__
#include <crt_externs.h>
#include <mach-o/dyld.h>
#define environ (*_NSGetEnviron())
#endif

#define CHILD_FLAG "--ingle-self-test-child"

enum { REPORT_FD = 3, TICK_MS = 50, EXIT_GRACE_MS = 2000 };

/* A software adapter compiles and runs everything on the CPU. */
static int32_t limit_for(const trial *state, int32_t limit_seconds) {
    return state->report.is_software ? 10 * limit_seconds : limit_seconds;
}

/* ---- The child ------------------------------------------------------------------------------- */

static atomic_bool program_can_be_child;
static int32_t own_limit_seconds;

static void send_state(const trial *state) {
    /* This ends a hang even if the parent has gone. */
    alarm(10 * (unsigned)limit_for(state, own_limit_seconds));
    for (size_t sent = 0; sent < sizeof *state;) {
        ssize_t count = write(REPORT_FD, (const char *)state + sent, sizeof *state - sent);
        if (count < 0 && errno != EINTR)
            return;
        sent += (size_t)MAX(count, 0);
    }
}

/* The arguments are the flag, the parent's build, the device, the task, the time limit, and a 0 or
 * a 1 for each part of the scope. */
bool ingle_child_main(int argc, char **argv) {
    program_can_be_child = true;
    if (argc != 7 || strcmp(argv[1], CHILD_FLAG) != 0)
        return false;
    if (strcmp(argv[2], build_identity) != 0)
        return true;
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    own_limit_seconds = (int32_t)strtol(argv[5], NULL, 10);
    test_scope scope = {0};
    for (int32_t part = 0; part < SCOPE_PARTS && argv[6][part]; part++)
        scope.has[part] = argv[6][part] == '1';
    trial_run_here(argv[3], (trial_task){(int)strtol(argv[4], NULL, 10), &scope}, send_state,
                   &(trial){0});
    return true;
}

/* ---- Starting it ----------------------------------------------------------------------------- */

typedef struct child {
    pid_t id;
    struct pollfd pipes[2]; /* its reports, and whatever its driver prints */
    trial arriving;
    size_t arrived_bytes;
    bool has_reported;
    char printed[240]; /* since the last report */
    bool has_ended, timed_out;
    int status; /* 0 if the caller's process reaps its own children */
} child;

/* The ends lie above the child's own numbers, even if the caller has closed its standard ones. */
static bool open_pipe(struct pollfd *reading, int *writing) {
    int ends[2];
    *reading = (struct pollfd){*writing = -1, POLLIN};
    if (pipe(ends) != 0)
        return false;
    reading->fd = fcntl(ends[0], F_DUPFD_CLOEXEC, REPORT_FD + 1);
    *writing = fcntl(ends[1], F_DUPFD_CLOEXEC, REPORT_FD + 1);
    close(ends[0]);
    close(ends[1]);
    return reading->fd >= 0 && *writing >= 0;
}

static void close_end(int *fd) {
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

static bool spawn(child *self, char *const *arguments, const int writing[2]) {
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    if (posix_spawn_file_actions_init(&actions) != 0)
        return false;
    bool ok = posix_spawnattr_init(&attributes) == 0;
    if (ok) {
        ok = !posix_spawnattr_setsigmask(&attributes, &none) &&
             !posix_spawnattr_setsigdefault(&attributes, &all) &&
             !posix_spawnattr_setflags(&attributes,
                                       POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF) &&
             !posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0) &&
             !posix_spawn_file_actions_adddup2(&actions, writing[1], STDOUT_FILENO) &&
             !posix_spawn_file_actions_adddup2(&actions, writing[1], STDERR_FILENO) &&
             !posix_spawn_file_actions_adddup2(&actions, writing[0], REPORT_FD) &&
             !posix_spawn(&self->id, arguments[0], &actions, &attributes, arguments, environ);
        posix_spawnattr_destroy(&attributes);
    }
    posix_spawn_file_actions_destroy(&actions);
    return ok;
}

/* ---- Watching it ----------------------------------------------------------------------------- */

static size_t read_some(struct pollfd *from, void *bytes, size_t size) {
    if (from->fd < 0 || !from->revents)
        return 0;
    ssize_t count = read(from->fd, bytes, size);
    if (count == 0 || (count < 0 && errno != EINTR))
        close_end(&from->fd);
    return (size_t)MAX(count, 0);
}

/* Returns whether a whole report has come. */
static bool take_report(child *self, trial *state) {
    self->arrived_bytes += read_some(self->pipes, (char *)&self->arriving + self->arrived_bytes,
                                     sizeof *state - self->arrived_bytes);
    if (self->arrived_bytes < sizeof *state)
        return false;
    *state = self->arriving;
    self->arrived_bytes = 0;
    self->printed[0] = '\0';
    return self->has_reported = true;
}

static void take_printed(child *self) {
    char text[4096];
    size_t size = read_some(&self->pipes[1], text, sizeof text), length = strlen(self->printed);
    for (size_t i = 0; i < size && length + 1 < sizeof self->printed; i++)
        if (text[i] > ' ' && text[i] < 0x7F)
            self->printed[length++] = text[i];
        else if (length && self->printed[length - 1] != ' ')
            self->printed[length++] = ' ';
    self->printed[length] = '\0';
}

static bool has_ended(child *self) {
    return self->has_ended = self->has_ended || waitpid(self->id, &self->status, WNOHANG) != 0;
}

static bool await_end(child *self) {
    for (int waited_ms = 0; !has_ended(self) && waited_ms < EXIT_GRACE_MS; waited_ms++)
        poll(NULL, 0, 1);
    return self->has_ended;
}

/* Another process may have inherited a pipe, so that its end is no sign of the child's. */
static void watch(child *self, int32_t limit_seconds, trial *state) {
    double silent_seconds = 0, before = system_seconds();
    while (state->ending == TRIAL_UNFINISHED && !self->timed_out) {
        bool was_over = has_ended(self);
        self->pipes[0].revents = self->pipes[1].revents = 0;
        poll(self->pipes, COUNT_OF(self->pipes), was_over ? 0 : TICK_MS);
        double now = system_seconds();
        silent_seconds += MIN(now - before, 0.5); /* a longer tick means that we were suspended */
        before = now;
        if (take_report(self, state))
            silent_seconds = 0;
        take_printed(self);
        if (was_over && !self->pipes[0].revents)
            break;
        self->timed_out = silent_seconds > limit_for(state, limit_seconds);
    }
    /* One that is stuck in the kernel cannot even be killed, and is left. */
    if (!(self->timed_out ? has_ended(self) : await_end(self)) && kill(self->id, SIGKILL) == 0)
        await_end(self);
}

static void explain_silence(const child *self, int32_t limit_seconds, trial *state) {
    int number = !self->timed_out && WIFSIGNALED(self->status) ? WTERMSIG(self->status) : 0;
    bool from_outside = number == SIGINT || number == SIGTERM || number == SIGHUP ||
                        number == SIGQUIT || number == SIGKILL || number == SIGALRM;
    char what[64] = "its process ended";
    if (self->timed_out)
        snprintf(what, sizeof what, "it did not answer within %d s",
                 limit_for(state, limit_seconds));
    else if (number)
        snprintf(what, sizeof what, "it %s with signal %d",
                 from_outside ? "was stopped" : "crashed", number);
    state->timed_out = self->timed_out;
    state->ending = from_outside ? TRIAL_INTERRUPTED : TRIAL_FAILED;
    error_write(&state->fault, INGLE_ERROR_DEVICE, "while %.127s: %s%s%s", state->stage, what,
                self->printed[0] ? ", having printed: " : "", self->printed);
}

/* Returns false if the program did not start, or is not ingle of this build. */
static bool try_program(const char *path, const char *name, trial_task task, int32_t limit_seconds,
                        trial *state) {
    char task_text[16], limit_text[16], scope_text[SCOPE_PARTS + 1] = "";
    snprintf(task_text, sizeof task_text, "%d", task.kind);
    snprintf(limit_text, sizeof limit_text, "%d", limit_seconds);
    for (int32_t part = 0; task.scope && part < SCOPE_PARTS; part++)
        scope_text[part] = task.scope->has[part] ? '1' : '0';
    const char *arguments[] = {path,      CHILD_FLAG, build_identity, name,
                               task_text, limit_text, scope_text,     NULL};
    child self = {0};
    int writing[2];
    *state = (trial){0};
    bool has_pipe = open_pipe(&self.pipes[0], &writing[0]);
    bool started = open_pipe(&self.pipes[1], &writing[1]) && has_pipe &&
                   spawn(&self, (char *const *)arguments, writing);
    close_end(&writing[0]);
    close_end(&writing[1]);
    if (started)
        watch(&self, limit_seconds, state);
    close_end(&self.pipes[0].fd);
    close_end(&self.pipes[1].fd);
    if (self.has_reported && state->ending == TRIAL_UNFINISHED)
        explain_silence(&self, limit_seconds, state);
    return self.has_reported;
}

/* ---- Finding it ------------------------------------------------------------------------------ */

static void find_own_program(char path[PATH_MAX]) {
#ifdef __APPLE__
    if (_NSGetExecutablePath(path, &(uint32_t){PATH_MAX}) != 0)
        path[0] = '\0';
#else
    snprintf(path, PATH_MAX, "/proc/self/exe");
#endif
}

/* `relative` from the folder that a file really lies in (free); or NULL. */
static char *beside(const char *file, const char *relative) {
    char folder[PATH_MAX];
    if (!file || !strchr(file, '/') || !realpath(file, folder))
        return NULL;
    *strrchr(folder, '/') = '\0';
    return file_join(folder, relative);
}

bool trial_run_in_child(const char *name, trial_task task, int32_t limit_seconds, trial *self) {
    char own[PATH_MAX];
    find_own_program(own);
    if (program_can_be_child && try_program(own, name, task, limit_seconds, self))
        return true;
    Dl_info library = {0};
    dladdr(build_identity, &library);
    char *paths[] = {beside(library.dli_fname, "ingle"), beside(library.dli_fname, "../bin/ingle"),
                     beside(own, "ingle")};
    bool ran = false;
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        ran = ran || (paths[i] && try_program(paths[i], name, task, limit_seconds, self));
        free(paths[i]);
    }
    return ran;
}
