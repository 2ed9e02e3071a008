/* A repository's model in the cache: used as it is, completed, or brought up to date. */
#pragma once

#include "hub/hub.h"
#include "hub/repository.h"

/* `tag` is a GGUF's, or "". */
bool cached_is_whole(const hub_repository *repository, const char *tag);

/* Asks the hub only for what the cache cannot settle. */
bool cached_complete(hub_repository *repository, const char *tag, const hub_options *options,
                     hub_path *path, ingle_error *error);
