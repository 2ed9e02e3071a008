/* The files that make up a model, and what is done with each. */
#pragma once

#include "base/file.h"

#define MODEL_MTP_FILE "mtp.safetensors" /* beside the shards, where mlx-lm does not look */

typedef enum model_role {
    MODEL_TEXT = 1,    /* it is downloaded before any weights, and is part of the version */
    MODEL_WEIGHTS = 2, /* the library may read it as weights or their index: part of the version */
    MODEL_SHARD = 4,   /* weights that count although no index names them */
    MODEL_COPIED = 8,  /* into a checkpoint that is made from this one */
    MODEL_REPLACED = 16, /* it goes when another checkpoint takes the folder */
    MODEL_TENSORS = 32,  /* it holds weights, and is not their index */
} model_role;

typedef struct model_file {
    const char *pattern; /* for fnmatch, at most one folder deep */
    unsigned roles;
} model_file;

/* It ends with a NULL pattern. */
extern const model_file model_files[];

/* Whether a name, from the model's folder, has any of the roles. */
bool model_file_has(const char *name, unsigned roles);
/* Such as model.fp32.safetensors: the same weights again, if model.safetensors is there too. */
bool model_file_is_variant(const char *name);
/* The files in a folder that do. */
bool model_files_list(const char *folder, unsigned roles, file_list *found, ingle_error *error);
/* Whether a folder has a configuration and weights, whole or not. */
bool model_files_are_in(const char *folder);
/* Whether a name, at any depth, is that of a checkpoint's file of weights. */
bool model_file_holds_tensors(const char *name);

/* From a path that the user gave to a model's (free): a folder of GGUF files gives the one that
 * `tag` chooses, or with "" its only one; a part gives the first. Any other stays as it is. */
char *model_files_find(const char *path, const char *tag, ingle_error *error);
/* Calls `visit` with the path of each file, there or not, that has any of the roles; of a GGUF,
 * with each part's, and for MODEL_WEIGHTS its projector's. */
bool model_files_visit(const char *path, unsigned roles,
                       void (*visit)(void *user, const char *path), void *user);
/* Whether a model is there, with all its parts if it is a GGUF; and the size of what is. */
bool model_files_measure(const char *path, uint64_t *bytes);
