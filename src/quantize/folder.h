/* The folder of a new checkpoint, and its files other than the weights. It is filled under another
 * name, and takes its own only when it is whole. */
#pragma once

#include "checkpoint/checkpoint.h"

typedef struct new_folder {
    char *path;  /* in the end */
    char *draft; /* meanwhile */
    bool overwrite;
    int mark; /* if there is a draft: the descriptor whose lock shows that it is in use */
} new_folder;

/* Refuses a path that is taken, unless by an empty folder or, with `overwrite`, by a checkpoint.
 * Call folder_discard whatever happens. */
bool folder_choose(new_folder *self, const char *path, bool overwrite, ingle_error *error);
/* Removes the drafts that killed runs have left beside the path, and gives notice of each. */
void folder_sweep(const new_folder *self, const char *source, const ingle_model_options *options);
/* Makes the draft. Refuses a path that is the source's folder, or holds it or its files. */
bool folder_begin(new_folder *self, const char *source, ingle_error *error);
/* Of a checkpoint that is there, it replaces the files and leaves any others. */
bool folder_commit(new_folder *self, ingle_error *error);
/* Removes the draft, unless it has been committed. */
void folder_discard(new_folder *self);

/* The tokenizer, the templates, the generation and pooling settings, and any licence. */
bool folder_copy_text(const new_folder *self, const char *source, ingle_error *error);
bool folder_write_json(const char *folder, const char *name, json_object *value,
                       ingle_error *error);
/* Adds the entries' formats to the source's config.json, and writes that. */
bool folder_write_config(const new_folder *self, checkpoint *source, weight_format usual,
                         bool is_tied, ingle_error *error);
/* The same, for the entries of mirror.h. */
bool folder_write_mirror_config(const new_folder *self, checkpoint *source, ingle_error *error);
/* The config.json of a float checkpoint whose head is not tied. */
bool folder_write_untied_floats(const char *folder, checkpoint *source, ingle_error *error);
