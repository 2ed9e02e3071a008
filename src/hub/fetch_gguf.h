/* Bringing in the one GGUF model of a repository that a tag stands for. */
#pragma once

#include "hub/listing.h"

/* *path is its first part; or, with `text_only` and unless it is whole, that part's header. */
bool fetch_gguf(fetch *job, hub_path *path, ingle_error *error);

/* The name under which the cache notes that a commit has no projector. */
#define FETCH_ANY_PROJECTOR "mmproj.gguf"

/* Brings the projector of a cached file, from that file's commit, if there is one. */
bool fetch_projector(hub_repository *repository, const char *file, const hub_options *options,
                     ingle_error *error);
