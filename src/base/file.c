#include "base/file.h"

#include "base/memory.h"
#include "base/utf8.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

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

/* Metal reads weights from their map, and a private one might be copied for it. */
#ifdef __APPLE__
#define MAP_SHARING MAP_SHARED
#else
#define MAP_SHARING MAP_PRIVATE
#endif

static bool map_descriptor(int file, const char *path, file_map *map, ingle_error *error) {
    struct stat status;
    if (fstat(file, &status) != 0)
        return error_errno(error, "read", path);
    if (!S_ISREG(status.st_mode))
        return error_set(error, INGLE_ERROR_IO, "%s is not a regular file", path);
    if (status.st_size == 0)
        return true;
    void *data = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_SHARING, file, 0);
    if (data == MAP_FAILED)
        return error_errno(error, "map", path);
    *map = (file_map){data, (size_t)status.st_size};
    return refuse_lfs_pointer(path, map->data, map->size, error);
}

bool file_map_open(const char *path, file_map *map, ingle_error *error) {
    *map = (file_map){"", 0};
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO must not hang us */
    if (file < 0)
        return error_errno(error, "open", path);
    bool ok = map_descriptor(file, path, map, error);
    close(file);
    if (!ok)
        file_map_close(map);
    return ok;
}

void file_map_close(file_map *map) {
    if (map->size)
        munmap((void *)map->data, map->size);
    *map = (file_map){"", 0};
}

void file_map_forget(const void *data, size_t size) {
    size_t into_page = (uintptr_t)data % (size_t)sysconf(_SC_PAGESIZE);
    if (size)
        madvise((char *)data - into_page, size + into_page, MADV_DONTNEED);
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
