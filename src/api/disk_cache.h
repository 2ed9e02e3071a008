/* What ties a model to the entries of a disk cache. */
#pragma once

#include "api/loras.h"
#include "backend/backend.h"
#include "engine/disk/disk.h"
#include "models/model.h"

/* Zeroed, there is none. */
typedef struct model_disk {
    char *folder;
    disk_key *models; /* as in disk_options */
} model_disk;

/* Before the weights are opened: makes the folder, and notes the state of the files. `path` is NULL
 * for a shape. Free it either way. */
bool disk_cache_begin(model_disk *self, const ingle_model_options *options, const char *path,
                      const lora_list *loras, ingle_error *error);

/* What a model has come to once it is loaded. */
typedef struct disk_subject {
    const char *name, *path;
    const ingle_model_options *options;
    const lora_list *loras;
    backend *device;
    const model_network *network;
    const step_limits *limits;
    const backend_needs *needs;
} disk_subject;

bool disk_cache_describe(model_disk *self, disk_subject subject, disk_options *result,
                         ingle_error *error);
