/* The files that make up a model, and what is done with each. */
#pragma once

#include "base/file.h"

typedef enum model_role {
    MODEL_TEXT = 1,    /* it is downloaded before any weights, and is part of the version */
    MODEL_WEIGHTS = 2, /* the library may read it as weights or their index: part of the version */
    MODEL_SHARD = 4,   /* weights that count although no index names them */
    MODEL_COPIED = 8,  /* into a checkpoint that is made from this one */
    MODEL_REPLACED = 16, /* it goes when another checkpoint takes the folder */
} model_role;

typedef struct model_file {
    const char *pattern; /* for fnmatch, at most one folder deep */
    unsigned roles;
} model_file;

/* It ends with a NULL pattern. */
extern const model_file model_files[];

/* Whether a name, from the model's folder, has any of the roles. */
bool model_file_has(const char *name, unsigned roles);
/* The files in a folder that do. */
bool model_files_list(const char *folder, unsigned roles, file_list *found, ingle_error *error);
/* Whether a folder has a configuration and weights, whole or not. */
bool model_files_are_in(const char *folder);
