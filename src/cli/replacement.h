/* A file that takes its name only when it is whole. */
#pragma once

#include "base/error.h"

#include <stdio.h>

typedef struct replacement {
    FILE *file; /* to write to, beside the target */
    char *draft, *target;
} replacement;

/* It gets the mode of the file that it replaces, or else is private. A symbolic link is followed.
 * Close it either way. */
bool replacement_open(replacement *self, const char *path, ingle_error *error);
/* Notices any write that has failed. */
bool replacement_commit(replacement *self, ingle_error *error);
/* Deletes it, unless it was committed. */
void replacement_close(replacement *self);
