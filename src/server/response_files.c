/* A file is named by its scope and id. It holds a line with the format's version, the SHA-256 of
 * its name and of all that follows, and then the input and the reply, each ending in a NUL. */
#include "server/response_files.h"

#include "base/file.h"
#include "base/memory.h"
#include "server/log.h"
#include "server/private_folder.h"
#include "server/store.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define HEX "0123456789abcdef"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

static const char heading[] = "ingle response 1\n";

enum {
    HEADING_BYTES = sizeof heading - 1,
    DIGEST_BYTES = 32,
    HEAD_BYTES = HEADING_BYTES + DIGEST_BYTES,
    NAME_DIGITS = 16,
    BLOCK_BYTES = 4096, /* a file takes whole ones */
};

typedef struct record {
    response_name name;
    uint64_t bytes;
    struct timespec written; /* only while they are first put in order */
} record;

struct response_files {
    char *path;
    int folder;
    record *records; /* oldest first */
    size_t count, capacity;
    uint64_t bytes, max_bytes;
    bool has_failed;
};

typedef struct file_name {
    char text[2 * NAME_DIGITS + 2];
} file_name;

static file_name name_file(response_name name) {
    file_name file;
    snprintf(file.text, sizeof file.text, "%016" PRIx64 "-%016" PRIx64, name.scope, name.id);
    return file;
}

static bool read_name(const char *text, response_name *name) {
    if (strspn(text, HEX) != NAME_DIGITS || text[NAME_DIGITS] != '-')
        return false;
    *name = (response_name){strtoull(text, NULL, 16), strtoull(text + NAME_DIGITS + 1, NULL, 16)};
    return strcmp(text, name_file(*name).text) == 0;
}

static bool make_head(response_name name, const char *input, const char *reply,
                      unsigned char head[HEAD_BYTES]) {
    file_name file = name_file(name);
    const char *parts[] = {file.text, input, reply};
    EVP_MD_CTX *state = EVP_MD_CTX_new();
    bool ok = state && EVP_DigestInit_ex(state, EVP_sha256(), NULL);
    for (size_t i = 0; ok && i < COUNT_OF(parts); i++)
        ok = EVP_DigestUpdate(state, parts[i], strlen(parts[i]) + 1);
    memcpy(head, heading, HEADING_BYTES);
    ok = ok && EVP_DigestFinal_ex(state, head + HEADING_BYTES, NULL);
    EVP_MD_CTX_free(state);
    return ok;
}

static void remove_file(response_files *self, response_name name) {
    if (unlinkat(self->folder, name_file(name).text, 0) != 0 && errno != ENOENT)
        log_line(LOG_ERROR, "cannot delete a response in %s: %s", self->path, strerror(errno));
}

static void forget(response_files *self, size_t first, size_t count) {
    for (size_t i = first; i < first + count; i++)
        self->bytes -= self->records[i].bytes;
    self->count -= count;
    if (count > 0)
        memmove(self->records + first, self->records + first + count,
                (self->count - first) * sizeof *self->records);
}

static void make_room(response_files *self, uint64_t bytes) {
    size_t count = 0;
    for (uint64_t held = self->bytes; count < self->count && held + bytes > self->max_bytes;) {
        remove_file(self, self->records[count].name);
        held -= self->records[count++].bytes;
    }
    forget(self, 0, count);
}

void response_files_delete(response_files *self, response_name name) {
    for (size_t i = 0; i < self->count; i++)
        if (self->records[i].name.scope == name.scope && self->records[i].name.id == name.id) {
            forget(self, i, 1);
            break;
        }
    remove_file(self, name);
}

void response_files_sync(response_files *self) {
    fsync(self->folder);
}

static bool write_all(int file, const void *bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t written = write(file, (const char *)bytes + done, size - done);
        if (written < 0 && errno != EINTR)
            return false;
        done += (size_t)MAX(written, 0);
    }
    return true;
}

/* A file that is cut short fails its checksum, so it can be written in place. */
void response_files_write(response_files *self, response_name name, const char *input,
                          const char *reply) {
    size_t input_bytes = strlen(input) + 1, reply_bytes = strlen(reply) + 1;
    uint64_t bytes = ROUND_UP(HEAD_BYTES + input_bytes + reply_bytes, BLOCK_BYTES);
    unsigned char head[HEAD_BYTES];
    if (bytes > self->max_bytes || !make_head(name, input, reply, head) ||
        !MEM_GROW(self->records, self->capacity, self->count + 1))
        return;
    make_room(self, bytes);
    int file =
        openat(self->folder, name_file(name).text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    bool ok = file >= 0 && write_all(file, head, sizeof head) &&
              write_all(file, input, input_bytes) && write_all(file, reply, reply_bytes);
    if (!ok && !self->has_failed)
        log_line(LOG_ERROR, "responses are kept only in memory: cannot write in %s: %s", self->path,
                 strerror(errno));
    self->has_failed = !ok;
    if (file >= 0)
        close(file);
    if (ok) {
        self->records[self->count++] = (record){name, bytes};
        self->bytes += bytes;
    } else if (file >= 0) {
        remove_file(self, name);
    }
}

/* ---- Opening --------------------------------------------------------------------------------- */

static bool read_response(response_files *self, response_name name, response_found_fn *found,
                          void *user) {
    char *path = file_join(self->path, name_file(name).text);
    buffer text = {0};
    bool ok = path && file_read_text(path, HEAD_BYTES + STORE_MAX_ENTRY_BYTES + 2, &text, NULL) &&
              text.size > HEAD_BYTES;
    if (ok) {
        const char *input = text.data + HEAD_BYTES, *reply = input + strlen(input) + 1;
        const char *end = text.data + text.size;
        unsigned char head[HEAD_BYTES];
        ok = reply < end && reply + strlen(reply) + 1 == end &&
             make_head(name, input, reply, head) && memcmp(head, text.data, sizeof head) == 0 &&
             found(user, name, input, reply);
    }
    buffer_free(&text);
    free(path);
    return ok;
}

static int compare_ages(const void *left, const void *right) {
    const struct timespec *one = &((const record *)left)->written;
    const struct timespec *other = &((const record *)right)->written;
    if (one->tv_sec != other->tv_sec)
        return one->tv_sec < other->tv_sec ? -1 : 1;
    return (one->tv_nsec > other->tv_nsec) - (one->tv_nsec < other->tv_nsec);
}

/* Files with other names are not ours. */
static bool list_files(response_files *self, ingle_error *error) {
    file_list list;
    if (!file_list_open(self->path, &list, error))
        return false;
    bool ok = MEM_GROW(self->records, self->capacity, list.count + 1) || error_memory(error);
    for (size_t i = 0; ok && i < list.count; i++) {
        response_name name;
        struct stat status;
        if (!read_name(list.names[i], &name) || fstatat(self->folder, list.names[i], &status, 0))
            continue;
        uint64_t bytes = ROUND_UP((uint64_t)status.st_size, BLOCK_BYTES);
        self->records[self->count++] = (record){name, bytes, status.st_mtim};
    }
    file_list_close(&list);
    if (ok)
        qsort(self->records, self->count, sizeof *self->records, compare_ages);
    return ok;
}

/* The newest that fit stay. */
static void read_files(response_files *self, response_found_fn *found, void *user) {
    size_t first = self->count, kept = 0;
    for (uint64_t bytes = 0; first > 0; first--)
        if ((bytes += MIN(self->records[first - 1].bytes, STORE_MAX_ENTRY_BYTES)) > self->max_bytes)
            break;
    for (size_t i = 0; i < self->count; i++) {
        record each = self->records[i];
        if (i >= first && read_response(self, each.name, found, user)) {
            self->records[kept++] = each;
            self->bytes += each.bytes;
        } else {
            remove_file(self, each.name);
        }
    }
    self->count = kept;
}

response_files *response_files_open(const char *folder, uint64_t max_bytes,
                                    response_found_fn *found, void *user, ingle_error *error) {
    response_files *self = mem_array(1, sizeof *self);
    if (self)
        *self = (response_files){mem_string(folder), -1, .max_bytes = max_bytes};
    if ((self && self->path ? private_folder_make(folder, error) : error_memory(error)) &&
        ((self->folder = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) >= 0 ||
         error_errno(error, "open", folder)) &&
        list_files(self, error)) {
        read_files(self, found, user);
        return self;
    }
    response_files_close(self);
    return NULL;
}

void response_files_close(response_files *self) {
    if (!self)
        return;
    if (self->folder >= 0)
        close(self->folder);
    free(self->records);
    free(self->path);
    free(self);
}
