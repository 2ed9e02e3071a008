/* Paths as people type them, and as terminals write a file that is dragged in: bare, in quotes,
 * with backslashes, after ~/, or as a file:// URL. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct typed_path {
    char text[4096];
} typed_path;

bool typed_path_has_media_name(const char *path);
bool typed_path_has_audio_name(const char *path);

/* Reads a command's argument, and returns the size that it takes: the longest beginning that names
 * a file, even with bare spaces; or else the first word. */
size_t typed_path_read(const char *text, typed_path *path);
/* The same for a file that need not exist, where all of the text is its name. */
void typed_path_read_all(const char *text, typed_path *path);

/* The size of a path at `text + at` that `is_wanted`; or 0. It begins a word, with /, ~/, ./, ../
 * or file://, and may have punctuation after it. */
size_t typed_path_find(const char *text, size_t at, bool (*is_wanted)(const char *path),
                       typed_path *path);
