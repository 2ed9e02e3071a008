/* Which of a model's files ingle needs, and whether the cache has them. */
#pragma once

#include "base/json.h"
#include "hub/repository.h"

#define SNAPSHOT_WEIGHTS "model.safetensors"
#define SNAPSHOT_INDEX "model.safetensors.index.json"
#define SNAPSHOT_ADAPTER "adapter_config.json"

/* These take a name from a server. See base/model_files.h. */
bool snapshot_is_text_file(const char *name);
bool snapshot_is_weights_file(const char *name);

/* The shards that a folder's index names, as the keys of an object (json_object_put). */
bool snapshot_read_shards(const char *folder, json_object **shards, ingle_error *error);
/* Whether a folder has all its shards. */
bool snapshot_has_weights(const char *folder);

typedef enum snapshot_state {
    SNAPSHOT_PARTIAL,
    SNAPSHOT_USABLE, /* it would load, but the hub may have more, such as a chat template */
    SNAPSHOT_WHOLE,
} snapshot_state;

snapshot_state snapshot_examine(const hub_repository *repository, bool text_only);

/* PEFT's and mlx-lm's, and then NULL. An adapter has one of them. */
extern const char *const snapshot_adapter_weights[];
bool snapshot_has_adapter(const hub_repository *repository);
