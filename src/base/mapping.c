/* A file's times say that something has happened to it, the system's notices say whether that was
 * a write, and samples of its bytes guard against writers that the system does not see. */
#if !defined(__wasm__)
#include "base/mapping.h"

#include "base/hash.h"
#include "base/memory.h"
#include "base/system.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __APPLE__
#include <sys/event.h>
#define st_atim st_atimespec
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#define MAP_SHARING MAP_SHARED /* Metal reads the map, and a private one might be copied for it */
#else
#include <sys/inotify.h>
#define MAP_SHARING MAP_PRIVATE
#endif

enum { SAMPLES = 16, SAMPLE_WORDS = 256, NOTICE_MILLISECONDS = 1000 };

/* These are used again and never freed, so that the signal handler can walk them without a lock. */
struct mapping {
    mapping *next;
    _Atomic(char *) start; /* NULL while there is no map */
    atomic_size_t size;
    atomic_bool has_changed;
    char *path; /* NULL while it is unused */
    int file, watch;
    struct stat status; /* when it was last found intact */
    uint64_t samples;
    bool was_touched; /* a notice since then has told of new attributes */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(mapping *) mappings;
static int notices = -1;    /* one queue for the process, as the system allows a user few */
static pid_t notices_owner; /* a forked child must not take its parent's notices */
static struct sigaction other_handler;

/* ---- Reading past the end of a truncated file ------------------------------------------------ */

static bool replace_with_zeros(const char *address) {
    for (mapping *each = mappings; each; each = each->next) {
        char *start = each->start;
        size_t size = each->size;
        if (!start || (uintptr_t)address - (uintptr_t)start >= size || start != each->start)
            continue;
        each->has_changed = true;
        return mmap(start, size, PROT_READ, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0) == start;
    }
    return false;
}

static void on_bus_error(int number, siginfo_t *info, void *context) {
    int saved = errno;
    bool is_fault = info->si_code > 0 && info->si_code != SI_USER && info->si_code != SI_QUEUE;
    bool is_ours = is_fault && replace_with_zeros(info->si_addr);
    errno = saved;
    if (is_ours || (other_handler.sa_handler == SIG_IGN && !is_fault))
        return;
    struct sigaction other = other_handler;
    bool is_fatal = other.sa_handler == SIG_DFL || other.sa_handler == SIG_IGN;
    if (is_fatal || other.sa_flags & SA_RESETHAND)
        sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    if (is_fatal)
        raise(number);
    else if (other.sa_flags & SA_SIGINFO)
        other.sa_sigaction(number, info, context);
    else
        other.sa_handler(number);
}

/* A handler that came after ours is left alone, as it may pass faults on to ours. */
static void catch_bus_errors(void) {
    struct sigaction now,
        ours = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
    sigaction(SIGBUS, NULL, &now);
    static bool has_begun;
    if (has_begun && now.sa_handler != SIG_DFL)
        return;
    has_begun = true;
    other_handler = now;
    sigaction(SIGBUS, &ours, NULL);
}

/* The library may be unloaded before the process ends. */
__attribute__((destructor)) static void stop_catching(void) {
    struct sigaction now;
    if (mappings && sigaction(SIGBUS, NULL, &now) == 0 && now.sa_sigaction == on_bus_error)
        sigaction(SIGBUS, &other_handler, NULL);
}

void mapping_prepare_thread(void) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGBUS);
    pthread_sigmask(SIG_UNBLOCK, &signals, NULL);
}

/* ---- Notices. These need the lock ------------------------------------------------------------ */

/* -1 stands for every watch. */
static void note(int watch, bool is_write) {
    for (mapping *each = mappings; each; each = each->next) {
        if (!each->path || (watch != each->watch && watch != -1))
            continue;
        each->was_touched = true;
        if (is_write)
            each->has_changed = true;
    }
}

#ifdef __APPLE__

static int open_notices(void) {
    return kqueue();
}

static int start_watch(const mapping *self) {
    struct kevent wish;
    EV_SET(&wish, self->file, EVFILT_VNODE, EV_ADD | EV_CLEAR,
           NOTE_WRITE | NOTE_EXTEND | NOTE_ATTRIB, 0, NULL);
    return kevent(notices, &wish, 1, NULL, 0, NULL) == 0 ? self->file : -1;
}

/* It ends with its descriptor. */
static void end_watch(const mapping *self) {
    (void)self;
}

static void read_notices(void) {
    struct kevent event;
    while (kevent(notices, NULL, 0, &event, 1, &(struct timespec){0}) == 1)
        note((int)event.ident, event.fflags & (NOTE_WRITE | NOTE_EXTEND));
}

#else

static int open_notices(void) {
    return inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
}

static int start_watch(const mapping *self) {
    return inotify_add_watch(notices, self->path, IN_MODIFY | IN_ATTRIB);
}

/* All the mappings of one file share a watch. */
static void end_watch(const mapping *self) {
    for (const mapping *each = mappings; each; each = each->next)
        if (each != self && each->path && each->watch == self->watch)
            return;
    inotify_rm_watch(notices, self->watch);
}

/* A notice about a file, unlike one about a folder, has no name after it. */
static void read_notices(void) {
    struct inotify_event event;
    while (read(notices, &event, sizeof event) == (ssize_t)sizeof event)
        note(event.wd, event.mask & (IN_MODIFY | IN_Q_OVERFLOW));
}

#endif

static void watch(mapping *self) {
    if (notices < 0 || notices_owner != getpid()) {
        for (mapping *each = mappings; each; each = each->next)
            each->watch = -1;
        notices = open_notices();
        notices_owner = getpid();
    }
    read_notices(); /* those that are due were not meant for this mapping */
    self->watch = start_watch(self);
    self->has_changed = false;
    self->was_touched = false;
}

/* A notice comes a moment after the change that it tells of. */
static bool await_notice(mapping *self) {
    double deadline = system_seconds() + NOTICE_MILLISECONDS / 1000.0;
    while (!self->was_touched && system_seconds() < deadline) {
        poll(&(struct pollfd){notices, POLLIN}, 1, NOTICE_MILLISECONDS / 100);
        read_notices();
    }
    return self->was_touched;
}

/* ---- Checking -------------------------------------------------------------------------------- */

static uint64_t take_samples(const mapping *self) {
    uint64_t digest = 0, last = self->size - MIN(self->size, SAMPLE_WORDS * sizeof digest);
    for (uint64_t i = 0; i < SAMPLES; i++) {
        uint64_t words[SAMPLE_WORDS] = {0};
        ssize_t size = pread(self->file, words, sizeof words, (off_t)(last * i / (SAMPLES - 1)));
        digest = hash_add(digest, (uint64_t)size);
        for (size_t word = 0; word < SAMPLE_WORDS; word++)
            digest = hash_add(digest, words[word]);
    }
    return digest;
}

static bool is_same_time(struct timespec a, struct timespec b) {
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

/* A writer changes the times before the bytes. No program can set the change time back. */
static bool looks_intact(mapping *self) {
    struct stat now;
    bool is_there = fstat(self->file, &now) == 0; /* not if another machine has removed it */
    read_notices();
    if (!is_there || self->has_changed)
        return true;
    if (now.st_size != self->status.st_size)
        return false;
    bool keeps_mtime = is_same_time(now.st_mtim, self->status.st_mtim);
    if (keeps_mtime && is_same_time(now.st_ctim, self->status.st_ctim))
        return true;
    /* Without notices, a touch is told from a write by its setting both times alike. */
    if (!keeps_mtime &&
        !(self->watch >= 0 ? await_notice(self) : is_same_time(now.st_atim, now.st_mtim)))
        return false;
    /* The times must be as new as the last notice that has been used up. */
    self->was_touched = false;
    if (fstat(self->file, &now) == 0 && now.st_size == self->status.st_size)
        self->status = now;
    return now.st_size == self->status.st_size && take_samples(self) == self->samples;
}

bool mapping_check(mapping *self, ingle_error *error) {
    pthread_mutex_lock(&lock);
    if (!self->has_changed && !looks_intact(self))
        self->has_changed = true;
    pthread_mutex_unlock(&lock);
    return !self->has_changed ||
           error_set(error, INGLE_ERROR_IO,
                     "%s was overwritten, truncated or unreadable while it was in use; to replace "
                     "such a file, write the new one under another name and rename it",
                     self->path);
}

/* ---- Opening and closing --------------------------------------------------------------------- */

/* Takes over the name and the file, unless memory runs out. */
static mapping *enlist(char *name, int file) {
    pthread_mutex_lock(&lock);
    catch_bus_errors();
    mapping *self = mappings;
    while (self && self->path)
        self = self->next;
    if (!self && (self = mem_array(1, sizeof *self))) {
        self->next = mappings;
        mappings = self;
    }
    if (self) {
        self->path = name;
        self->file = file;
        watch(self);
    }
    pthread_mutex_unlock(&lock);
    return self;
}

static bool map(mapping *self, ingle_error *error) {
    if (fstat(self->file, &self->status) != 0)
        return error_errno(error, "read", self->path);
    self->size = (size_t)self->status.st_size;
    self->samples = take_samples(self);
    char *start = self->size ? mmap(NULL, self->size, PROT_READ, MAP_SHARING, self->file, 0) : NULL;
    if (start == MAP_FAILED)
        return error_errno(error, "map", self->path);
    self->start = start;
    return true;
}

mapping *mapping_open(const char *path, file_map *bytes, ingle_error *error) {
    int file = file_open_regular(path, error);
    if (file < 0)
        return NULL;
    char *name = mem_string(path);
    mapping *self = name ? enlist(name, file) : NULL;
    if (!self) {
        free(name);
        close(file);
        (void)error_memory(error);
        return NULL;
    }
    if (!map(self, error)) {
        mapping_close(self);
        return NULL;
    }
    *bytes = (file_map){self->size ? self->start : "", self->size};
    return self;
}

int mapping_file(const mapping *self) {
    return self->file;
}

void mapping_close(mapping *self) {
    char *start = atomic_exchange(&self->start, NULL);
    if (start)
        munmap(start, self->size);
    pthread_mutex_lock(&lock);
    if (self->watch >= 0 && notices_owner == getpid())
        end_watch(self);
    int file = self->file;
    free(self->path);
    self->path = NULL;
    pthread_mutex_unlock(&lock);
    close(file);
}

void mapping_forget(const void *data, size_t size) {
    size_t into_page = (uintptr_t)data % (size_t)sysconf(_SC_PAGESIZE);
    if (size)
        madvise((char *)data - into_page, size + into_page, MADV_DONTNEED);
}
#endif
