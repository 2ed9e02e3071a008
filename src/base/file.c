#include "base/file.h"

#include "base/memory.h"
#include "base/utf8.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

bool file_exists(const char *path) {
    struct stat status;
    return stat(path, &status) == 0;
}

bool file_is_folder(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

char *file_join(const char *folder, const char *name) {
    return string_format("%s%s%s", folder, string_ends_with(folder, "/") ? "" : "/", name);
}

bool file_exists_in(const char *folder, const char *name) {
    char *path = folder ? file_join(folder, name) : NULL;
    bool found = path && file_exists(path);
    free(path);
    return found;
}

bool file_name_is_safe(const char *name) {
    for (const char *part = name;; part++) {
        size_t size = strcspn(part, "/");
        if (size <= 2 && strspn(part, ".") >= size) /* empty, "." or ".." */
            return false;
        part += size;
        if (!*part)
            return !strchr(name, '\\');
    }
}

static bool refuse_lfs_pointer(const char *path, const char *data, size_t size,
                               ingle_error *error) {
    static const char opening[] = "version https://git-lfs";
    if (size < sizeof opening - 1 || memcmp(data, opening, sizeof opening - 1) != 0)
        return true;
    return error_set(error, INGLE_ERROR_FORMAT,
                     "%s is a Git LFS pointer, not the file itself; run `git lfs pull` in its "
                     "folder, or give the model's Hugging Face id",
                     path);
}

static bool read_all(int file, const char *path, size_t max_bytes, buffer *text,
                     ingle_error *error) {
    for (size_t total = 0;;) {
        char block[16384];
        ssize_t size = read(file, block, sizeof block);
        if (size == 0)
            return true;
        if (size < 0 && errno == EINTR)
            continue;
        if (size < 0)
            return error_errno(error, "read", path);
        if (total == 0 && !refuse_lfs_pointer(path, block, (size_t)size, error))
            return false;
        size_t skipped = total ? 0 : utf8_bom_size(block, (size_t)size);
        total += (size_t)size;
        if (total > max_bytes)
            return error_set(error, INGLE_ERROR_LIMIT, "%s is larger than the limit of %s", path,
                             string_bytes(max_bytes).text);
        buffer_add(text, block + skipped, (size_t)size - skipped);
        if (text->failed)
            return error_memory(error);
    }
}

bool file_read_text(const char *path, size_t max_bytes, buffer *text, ingle_error *error) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return error_errno(error, "open", path);
    bool ok = read_all(file, path, max_bytes, text, error);
    close(file);
    return ok;
}

static bool check_regular(int file, const char *path, ingle_error *error) {
    struct stat status;
    if (fstat(file, &status) != 0)
        return error_errno(error, "read", path);
    if (!S_ISREG(status.st_mode))
        return error_set(error, INGLE_ERROR_IO, "%s is not a regular file", path);
    char start[32];
    ssize_t size = pread(file, start, sizeof start, 0);
    return size < 0 ? error_errno(error, "read", path)
                    : refuse_lfs_pointer(path, start, (size_t)size, error);
}

int file_open_regular(const char *path, ingle_error *error) {
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO must not hang us */
    if (file < 0)
        (void)error_errno(error, "open", path);
    if (file < 0 || check_regular(file, path, error))
        return file;
    close(file);
    return -1;
}

static bool is_same_version(const struct stat *a, const struct stat *b) {
    return a->st_size == b->st_size && a->st_mtim.tv_sec == b->st_mtim.tv_sec &&
           a->st_mtim.tv_nsec == b->st_mtim.tv_nsec;
}

/* Succeeds with `is_whole` false if the file changed meanwhile. */
static bool copy_once(int file, const char *path, file_map *map, bool *is_whole,
                      ingle_error *error) {
    struct stat before, after;
    if (fstat(file, &before) != 0)
        return error_errno(error, "read", path);
    if (before.st_size > FILE_MAP_MAX_BYTES)
        return error_set(error, INGLE_ERROR_LIMIT, "%s is larger than the limit of %s", path,
                         string_bytes(FILE_MAP_MAX_BYTES).text);
    size_t size = (size_t)before.st_size, done = 0;
    char *data = size ? mem_reserve(size, true) : NULL;
    if (size && !data)
        return error_memory(error);
    *map = (file_map){size ? data : "", size};
    for (ssize_t part = 1; done < size && part; done += (size_t)MAX(part, 0))
        if ((part = pread(file, data + done, size - done, (off_t)done)) < 0 && errno != EINTR)
            return error_errno(error, "read", path);
    *is_whole = done == size && fstat(file, &after) == 0 && is_same_version(&before, &after);
    return true;
}

bool file_map_open(const char *path, file_map *map, ingle_error *error) {
    enum { ATTEMPTS = 8 };
    *map = (file_map){"", 0};
    int file = file_open_regular(path, error);
    if (file < 0)
        return false;
    bool ok = true, is_whole = false;
    for (int attempt = 0; ok && !is_whole && attempt < ATTEMPTS; attempt++) {
        ok = copy_once(file, path, map, &is_whole, error);
        if (!is_whole)
            file_map_close(map);
    }
    close(file);
    return ok && (is_whole || error_set(error, INGLE_ERROR_IO,
                                        "%s is being written; try again when that is done", path));
}

void file_map_close(file_map *map) {
    if (map->size)
        mem_release((void *)map->data, map->size);
    *map = (file_map){"", 0};
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

void file_list_sort(file_list *list) {
    if (list->count)
        qsort(list->names, list->count, sizeof *list->names, compare_names);
}

bool file_list_open(const char *folder, file_list *list, ingle_error *error) {
    *list = (file_list){0};
    DIR *stream = opendir(folder);
    if (!stream)
        return error_errno(error, "list", folder);
    size_t capacity = 0;
    bool ok = true;
    for (struct dirent *entry; ok && (entry = readdir(stream));) {
        if (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0)
            continue;
        ok = MEM_GROW(list->names, capacity, list->count + 1) &&
             (list->names[list->count] = mem_string(entry->d_name));
        list->count += ok;
    }
    closedir(stream);
    if (!ok) {
        file_list_close(list);
        return error_memory(error);
    }
    file_list_sort(list);
    return true;
}

void file_list_close(file_list *list) {
    for (size_t i = 0; i < list->count; i++)
        free(list->names[i]);
    free(list->names);
    *list = (file_list){0};
}

bool file_make_folders(const char *path, ingle_error *error) {
    char *partial = mem_string(path);
    if (!partial)
        return error_memory(error);
    bool ok = true;
    for (size_t end = 1, size = strlen(path); ok && end <= size; end++) {
        if (path[end] != '/' && path[end] != '\0')
            continue;
        partial[end] = '\0';
        /* In this order, so that errno is mkdir's; EEXIST may be another process's doing. */
        if (!file_is_folder(partial) && mkdir(partial, 0777) != 0 &&
            !(errno == EEXIST && file_is_folder(partial)))
            ok = error_errno(error, "create", partial);
        partial[end] = path[end];
    }
    free(partial);
    return ok;
}
