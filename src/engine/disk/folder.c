#include "engine/disk/folder.h"

#include "base/file.h"
#include "base/memory.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#if defined(__APPLE__)
#define st_mtim st_mtimespec
#endif

#define LEDGER "ledger"
#define UNFINISHED "unfinished"

enum {
    BLOCK_BYTES = 4096,
    NAME_BYTES = 128, /* that a file takes of its folder */
    NANOSECONDS = 1000000000,
    LOCK_TRIES = 3000, /* of 10 ms, so that a process that is stopped hangs no other */
    PLAIN_FILE = O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK,
};

/* ---- The folder ------------------------------------------------------------------------------ */

int folder_open(const char *path) {
    int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC | O_NOFOLLOW);
    struct stat status;
    if (folder < 0 || (fstat(folder, &status) == 0 && status.st_uid == geteuid() &&
                       ((status.st_mode & 077) == 0 || fchmod(folder, 0700) == 0)))
        return folder;
    close(folder);
    errno = EACCES;
    return -1;
}

void folder_close(int folder) {
    if (folder >= 0)
        close(folder);
}

static int make_and_open(const char *path) {
    int folder = folder_open(path);
    char *part = folder < 0 && errno == ENOENT ? mem_string(path) : NULL;
    if (!part)
        return folder;
    bool ok = true;
    for (char *slash = part; ok && (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        ok = file_is_folder(part) || mkdir(part, 0700) == 0 || errno == EEXIST;
    }
    folder = ok && (mkdir(path, 0700) == 0 || errno == EEXIST) ? folder_open(path) : -1;
    int reason = errno;
    free(part);
    errno = reason;
    return folder;
}

char *folder_prepare(const char *outer, ingle_error *error) {
    char *path = file_join(outer, "prefixes"), *whole = NULL;
    int folder = path ? make_and_open(path) : -1;
    if (!path)
        (void)error_memory(error);
    else if (folder < 0 && (errno == ENOSPC || errno == EDQUOT))
        return path;
    else if (folder < 0 || !(whole = realpath(path, NULL)))
        (void)error_errno(error, "keep the disk cache in", path);
    folder_close(folder);
    free(path);
    return whole;
}

/* ---- Reading --------------------------------------------------------------------------------- */

static bool find(int folder, const char *name, struct stat *status) {
    return fstatat(folder, name, status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISREG(status->st_mode);
}

bool folder_has(int folder, const disk_entry *entry) {
    struct stat status;
    return find(folder, entry_name_of(entry).text, &status);
}

static bool set_time(int folder, const char *name, int64_t used_at) {
    struct timespec at = {(time_t)(used_at / NANOSECONDS), (long)(used_at % NANOSECONDS)};
    return utimensat(folder, name, (struct timespec[]){at, at}, AT_SYMLINK_NOFOLLOW) == 0;
}

bool folder_touch(int folder, const disk_entry *entry, int64_t used_at) {
    return set_time(folder, entry_name_of(entry).text, used_at);
}

void folder_read_ahead(int folder, const disk_entry *entry) {
    int file = openat(folder, entry_name_of(entry).text, O_RDONLY | PLAIN_FILE);
    if (file < 0)
        return;
#if defined(POSIX_FADV_WILLNEED)
    posix_fadvise(file, 0, 0, POSIX_FADV_WILLNEED);
#endif
    close(file);
}

entry_state folder_read(int folder, const disk_entry *entry, void *bytes, size_t size) {
    entry_name name = entry_name_of(entry);
    int file = openat(folder, name.text, O_RDONLY | PLAIN_FILE);
    if (file < 0)
        return ENTRY_ABSENT;
    bool is_sound = entry_read(file, entry, bytes, size);
    close(file);
    if (!is_sound)
        unlinkat(folder, name.text, 0);
    return is_sound ? ENTRY_SOUND : ENTRY_DAMAGED;
}

/* ---- Making room ----------------------------------------------------------------------------- */

typedef struct stored_file {
    struct timespec used_at;
    uint64_t bytes;
    entry_name name;
} stored_file;

typedef struct stored_files {
    stored_file *items;
    size_t count, capacity;
} stored_files;

static uint64_t space_of(uint64_t size) {
    return ROUND_UP(size, BLOCK_BYTES) + NAME_BYTES;
}

static bool list_entries(int folder, stored_files *found) {
    int own = openat(folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *listing = own >= 0 ? fdopendir(own) : NULL;
    if (!listing) {
        folder_close(own);
        return false;
    }
    bool ok = true;
    for (struct dirent *item; ok && (item = readdir(listing));) {
        struct stat status;
        if (!entry_name_is_ours(item->d_name) || !find(folder, item->d_name, &status) ||
            !(ok = MEM_GROW(found->items, found->capacity, found->count + 1)))
            continue;
        stored_file *file = &found->items[found->count++];
        *file = (stored_file){status.st_mtim, space_of((uint64_t)status.st_size)};
        memcpy(file->name.text, item->d_name, strlen(item->d_name));
    }
    closedir(listing);
    return ok;
}

static int compare_use(const void *first, const void *second) {
    struct timespec a = ((const stored_file *)first)->used_at,
                    b = ((const stored_file *)second)->used_at;
    return a.tv_sec != b.tv_sec ? (a.tv_sec > b.tv_sec) - (a.tv_sec < b.tv_sec)
                                : (a.tv_nsec > b.tv_nsec) - (a.tv_nsec < b.tv_nsec);
}

static bool record(const folder_writer *self) {
    return pwrite(self->ledger, &self->bytes, sizeof self->bytes, 0) == sizeof self->bytes;
}

/* Counts afresh. If `needed` more bytes do not fit, it frees a tenth of the cap besides, so that
 * the folder is seldom listed. */
static bool make_room(folder_writer *self, uint64_t needed) {
    stored_files found = {0};
    bool ok = list_entries(self->folder, &found);
    uint64_t bytes = needed;
    for (size_t i = 0; i < found.count; i++)
        bytes += found.items[i].bytes;
    if (ok && found.count && bytes > self->most_bytes) {
        qsort(found.items, found.count, sizeof *found.items, compare_use);
        for (size_t i = 0; i < found.count && bytes > self->most_bytes / 10 * 9; i++)
            if (unlinkat(self->folder, found.items[i].name.text, 0) == 0 || errno == ENOENT)
                bytes -= found.items[i].bytes;
    }
    free(found.items);
    if (ok)
        self->bytes = bytes - needed;
    return ok && record(self) && bytes <= self->most_bytes;
}

/* ---- Writing --------------------------------------------------------------------------------- */

static bool lock(int file) {
    for (int tries = 0; flock(file, LOCK_EX | LOCK_NB) != 0; tries++) {
        if (errno != EWOULDBLOCK || tries == LOCK_TRIES)
            return false;
        nanosleep(&(struct timespec){.tv_nsec = NANOSECONDS / 100}, NULL);
    }
    return true;
}

bool folder_begin_writing(folder_writer *self, const char *path, uint64_t most_bytes,
                          bool recounts) {
    uint64_t own_bytes = 2 * (uint64_t)BLOCK_BYTES; /* the ledger's and the folder's */
    *self =
        (folder_writer){make_and_open(path), .most_bytes = most_bytes - MIN(most_bytes, own_bytes)};
    self->ledger = openat(self->folder, LEDGER, O_RDWR | O_CREAT | PLAIN_FILE, 0600);
    if (self->ledger < 0 || !lock(self->ledger))
        return false;
    unlinkat(self->folder, UNFINISHED, 0);
    bool is_known =
        !recounts && pread(self->ledger, &self->bytes, sizeof self->bytes, 0) == sizeof self->bytes;
    return (is_known && self->bytes <= self->most_bytes) || make_room(self, 0);
}

bool folder_write(folder_writer *self, const disk_entry *entry, const void *bytes, size_t size,
                  int64_t used_at) {
    entry_name name = entry_name_of(entry);
    uint64_t space = space_of(sizeof(entry_header) + size);
    if (space > self->most_bytes ||
        (self->bytes + space > self->most_bytes && !make_room(self, space)))
        return false;
    self->bytes += space;
    int file = record(self) ? openat(self->folder, UNFINISHED,
                                     O_WRONLY | O_CREAT | O_EXCL | PLAIN_FILE, 0600)
                            : -1;
    bool ok = file >= 0 && entry_write(file, entry, bytes, size);
    ok = file >= 0 && close(file) == 0 && ok && set_time(self->folder, UNFINISHED, used_at) &&
         renameat(self->folder, UNFINISHED, self->folder, name.text) == 0;
    if (!ok) {
        unlinkat(self->folder, UNFINISHED, 0);
        self->bytes -= space;
        (void)record(self);
    }
    return ok;
}

void folder_end_writing(folder_writer *self) {
    if (self->ledger >= 0) {
        flock(self->ledger, LOCK_UN); /* a child that was forked meanwhile has it open too */
        close(self->ledger);
    }
    folder_close(self->folder);
}
