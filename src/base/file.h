/* Files and folders. */
#pragma once

#include "base/buffer.h"

/* These follow symbolic links. */
bool file_exists(const char *path);
bool file_is_folder(const char *path);
/* False if `folder` is NULL. */
bool file_exists_in(const char *folder, const char *name);

/* "folder/name" (free), or NULL. */
char *file_join(const char *folder, const char *name);

/* Whether a name from a file or a server stays inside the folder that it is joined to. */
bool file_name_is_safe(const char *name);

/* Appends a whole file, less any byte-order mark. Refuses one of more than `max_bytes`, and a Git
 * LFS pointer. */
bool file_read_text(const char *path, size_t max_bytes, buffer *text, ingle_error *error);

/* A descriptor for reading, or -1. Refuses all but a regular file, and a Git LFS pointer. */
int file_open_regular(const char *path, ingle_error *error);

typedef struct file_map {
    const char *data;
    size_t size;
} file_map;

enum { FILE_MAP_MAX_BYTES = 256000000 };

/* Copies such a file into pages of its own, where no writer can change it. For weights, see
 * base/ranges.h. */
bool file_map_open(const char *path, file_map *map, ingle_error *error);
void file_map_close(file_map *map);

typedef struct file_list {
    char **names; /* sorted, without "." and ".." */
    size_t count;
} file_list;

bool file_list_open(const char *folder, file_list *list, ingle_error *error);
/* Restores the order after names have been changed. */
void file_list_sort(file_list *list);
void file_list_close(file_list *list);

/* Makes a folder and any missing parents. */
bool file_make_folders(const char *path, ingle_error *error);
