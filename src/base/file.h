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

typedef struct file_map {
    const char *data;
    size_t size;
} file_map;

/* Maps a regular file for reading. Refuses a Git LFS pointer. */
bool file_map_open(const char *path, file_map *map, ingle_error *error);
void file_map_close(file_map *map);
/* Gives back the memory behind part of a map. It can still be read, from the file. */
void file_map_forget(const void *data, size_t size);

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
