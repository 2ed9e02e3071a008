/* Which files of a folder make up a checkpoint, and what to say when none do. */
#pragma once

#include "checkpoint/safetensors.h"

/* Release the config with json_object_put. */
bool folder_read_config(const char *folder, json_object **settings, ingle_error *error);
/* Close the set, after a failure too. */
bool folder_map_tensors(const char *folder, tensor_set *set, ingle_error *error);
