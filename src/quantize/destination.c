/* How a new checkpoint's folder takes its name. See folder.h. */
#include "quantize/folder.h"

#include "base/memory.h"
#include "base/model_files.h"
#include "base/system.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <ftw.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* Marks a folder whose checkpoint is not whole. The run that is writing it holds its flock. */
#define MARK ".ingle-unfinished-1"
#define HEX "[0-9a-f]"
#define DRAFT_SUFFIX ".partial-" HEX HEX HEX HEX HEX HEX HEX HEX

/* ---- Choosing the name ----------------------------------------------------------------------- */

static bool is_real_folder(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

static bool is_mount_point(const char *path, const struct stat *own) {
    char *parent = file_join(path, "..");
    struct stat status;
    bool differs = parent && stat(parent, &status) == 0 && status.st_dev != own->st_dev;
    free(parent);
    return differs;
}

static bool check_free(const new_folder *self, ingle_error *error) {
    struct stat status;
    if (lstat(self->path, &status) != 0)
        return true;
    if (!S_ISDIR(status.st_mode))
        return error_set(error, INGLE_ERROR_IO, "%s is a file; name a new folder", self->path);
    if (is_mount_point(self->path, &status))
        return error_set(error, INGLE_ERROR_IO,
                         "%s is a mount point, which cannot be replaced; name a folder inside it",
                         self->path);
    file_list files;
    if (!file_list_open(self->path, &files, error))
        return false;
    bool is_empty = !files.count;
    file_list_close(&files);
    if (is_empty || model_files_are_in(self->path) || file_exists_in(self->path, MARK))
        return is_empty || self->overwrite ||
               error_set(error, INGLE_ERROR_IO,
                         "%s already exists; name a new folder, or replace it with --force",
                         self->path);
    return error_set(error, INGLE_ERROR_IO,
                     "%s already exists and is not a checkpoint, so even --force keeps it; name a "
                     "new folder",
                     self->path);
}

bool folder_choose(new_folder *self, const char *path, bool overwrite, ingle_error *error) {
    if (!path || !*path)
        return error_set(error, INGLE_ERROR_ARGUMENT, "name the folder to write");
    size_t size = strlen(path);
    while (size > 1 && (path[size - 1] == '/' || (path[size - 1] == '.' && path[size - 2] == '/')))
        size--;
    bool goes_up = size >= 3 && memcmp(path + size - 3, "/..", 3) == 0;
    *self = (new_folder){goes_up || file_exists(path) ? realpath(path, NULL)
                                                      : mem_string_sized(path, size),
                         .overwrite = overwrite};
    return self->path ? check_free(self, error) : error_errno(error, "find", path);
}

/* ---- Drafts ---------------------------------------------------------------------------------- */

static bool lies_in(const char *folder, const char *path) {
    char *real = path ? realpath(path, NULL) : NULL;
    bool inside = real && string_starts_with(real, folder) &&
                  (!real[strlen(folder)] || real[strlen(folder)] == '/');
    free(real);
    return inside;
}

static int remove_one(const char *path, __attribute__((unused)) const struct stat *status,
                      __attribute__((unused)) int kind, __attribute__((unused)) struct FTW *walk) {
    return remove(path);
}

static bool remove_tree(const char *path) {
    return nftw(path, remove_one, 8, FTW_DEPTH | FTW_PHYS | FTW_MOUNT) == 0;
}

static int open_mark(const char *folder, int flags) {
    char *path = file_join(folder, MARK);
    int mark = path ? open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW | flags, 0666) : -1;
    free(path);
    return mark;
}

/* A draft may have been left before it got its mark, so one for this very folder needs none. */
static void remove_if_abandoned(const new_folder *self, const char *draft,
                                const ingle_model_options *options) {
    bool is_namesake = string_starts_with(draft, self->path) &&
                       fnmatch(DRAFT_SUFFIX, draft + strlen(self->path), 0) == 0;
    int mark = is_real_folder(draft) ? open_mark(draft, is_namesake ? O_CREAT : 0) : -1;
    if (mark < 0)
        return;
    char *notice = flock(mark, LOCK_EX | LOCK_NB) == 0 && remove_tree(draft)
                       ? string_format("Removed %s, which an interrupted run had left.", draft)
                       : NULL;
    close(mark);
    if (notice && options->on_notice)
        options->on_notice(options->user, notice);
    free(notice);
}

void folder_sweep(const new_folder *self, const char *source, const ingle_model_options *options) {
    const char *slash = strrchr(self->path, '/');
    int parent_size = slash ? (int)(slash + 1 - self->path) : 0;
    char *parent = string_format("%.*s.", parent_size, self->path);
    file_list names = {0};
    if (parent)
        file_list_open(parent, &names, NULL);
    for (size_t i = 0; i < names.count; i++) {
        if (fnmatch("*" DRAFT_SUFFIX, names.names[i], 0) != 0)
            continue;
        char *draft = string_format("%.*s%s", parent_size, self->path, names.names[i]);
        char *real = draft ? realpath(draft, NULL) : NULL;
        if (real && !lies_in(real, source))
            remove_if_abandoned(self, draft, options);
        free(real);
        free(draft);
    }
    file_list_close(&names);
    free(parent);
}

/* Another run may sweep a draft away in the moment before it is locked. */
static bool make_draft(new_folder *self, ingle_error *error) {
    for (;;) {
        char *draft = string_format("%s.partial-%08x", self->path, (unsigned)system_random());
        if (!(draft ? file_make_folders(draft, error) : error_memory(error))) {
            free(draft);
            return false;
        }
        self->draft = draft;
        if ((self->mark = open_mark(draft, O_CREAT)) < 0 && errno != ENOENT)
            return error_errno(error, "write in", draft);
        if (self->mark >= 0) {
            flock(self->mark, LOCK_EX); /* a file system without locks goes without */
            struct stat status;
            if (fstat(self->mark, &status) != 0 || status.st_nlink)
                return true;
            close(self->mark);
        }
        free(draft);
        self->draft = NULL;
    }
}

bool folder_begin(new_folder *self, const char *source, ingle_error *error) {
    file_list files;
    if (!file_list_open(source, &files, error))
        return false;
    bool clashes = lies_in(self->path, source);
    for (size_t i = 0; !clashes && i < files.count; i++) {
        char *path = file_join(source, files.names[i]);
        clashes = path && !file_is_folder(path) && lies_in(self->path, path);
        free(path);
    }
    file_list_close(&files);
    if (clashes)
        return error_set(error, INGLE_ERROR_IO,
                         "%s holds the model that is being quantized; name another folder",
                         self->path);
    return make_draft(self, error);
}

void folder_discard(new_folder *self) {
    if (self->draft) {
        if (self->mark >= 0)
            close(self->mark);
        remove_tree(self->draft);
    }
    free(self->path);
    free(self->draft);
    *self = (new_folder){0};
}

/* ---- Taking the place of a checkpoint -------------------------------------------------------- */

static bool is_checkpoint_file(const char *name) {
    return model_file_has(name, MODEL_REPLACED);
}

static bool is_new_file(const char *name) {
    return strcmp(name, "config.json") != 0 && strcmp(name, MARK) != 0;
}

static bool move_file(const char *from, const char *to, const char *name, ingle_error *error) {
    char *source = file_join(from, name), *target = file_join(to, name);
    char *parent =
        target ? mem_string_sized(target, (size_t)(strrchr(target, '/') - target)) : NULL;
    bool ok =
        ((source && parent) || error_memory(error)) && file_make_folders(parent, error) &&
        (rename(source, target) == 0 || errno == ENOENT || error_errno(error, "replace", target));
    free(parent);
    free(target);
    free(source);
    return ok;
}

/* Goes one folder deep: `inner` is "" or that folder's name with a slash. */
static bool move_files(const char *from, const char *to, const char *inner,
                       bool (*is_moved)(const char *name), ingle_error *error) {
    char *folder = file_join(from, inner);
    file_list names = {0};
    bool ok = folder ? file_list_open(folder, &names, *inner ? NULL : error) || *inner
                     : error_memory(error);
    for (size_t i = 0; ok && i < names.count; i++) {
        char *path = file_join(folder, names.names[i]);
        bool is_folder = path && is_real_folder(path);
        char *name = string_format("%s%s%s", inner, names.names[i], is_folder ? "/" : "");
        if (!path || !name)
            ok = error_memory(error);
        else if (is_folder && !*inner && *name != '.')
            ok = move_files(from, to, name, is_moved, error);
        else if (!is_folder && is_moved(name))
            ok = move_file(from, to, name, error);
        free(name);
        free(path);
    }
    file_list_close(&names);
    free(folder);
    return ok;
}

static bool move_out(const char *folder, const char *to, ingle_error *error) {
    return move_file(folder, to, "config.json", error) &&
           move_files(folder, to, "", is_checkpoint_file, error);
}

static bool move_in(const char *from, const char *folder, ingle_error *error) {
    return move_files(from, folder, "", is_new_file, error) &&
           move_file(from, folder, "config.json", error);
}

/* The folder and its other files stay where they are throughout. config.json goes first and comes
 * last, so a mixture of the two checkpoints never loads, and the mark lets the next run finish.
 * After a failure, the old checkpoint is put back. */
static bool replace_files(const new_folder *self, ingle_error *error) {
    char *old = file_join(self->draft, ".replaced");
    int mark = old ? open_mark(self->path, O_CREAT) : -1;
    if (mark < 0) {
        (void)(old ? error_errno(error, "write in", self->path) : error_memory(error));
        free(old);
        return false;
    }
    flock(mark, LOCK_EX);
    bool is_cleared = move_out(self->path, old, error);
    bool ok = is_cleared && move_in(self->draft, self->path, error);
    if (!ok && (!is_cleared || move_out(self->path, self->draft, NULL)))
        move_in(old, self->path, NULL);
    close(mark);
    free(old);
    return ok;
}

bool folder_commit(new_folder *self, ingle_error *error) {
    char *mark = file_join(self->path, MARK);
    bool is_free = (mark || error_memory(error)) && check_free(self, error), ok = is_free;
    if (ok && rename(self->draft, self->path) != 0)
        ok = self->overwrite && (errno == ENOTEMPTY || errno == EEXIST)
                 ? replace_files(self, error)
                 : error_errno(error, "create", self->path);
    if (ok || (is_free && file_exists_in(self->path, "config.json")))
        unlink(mark);
    free(mark);
    return ok;
}
