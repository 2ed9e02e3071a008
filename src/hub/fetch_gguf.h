/* Bringing in the one GGUF model of a repository that a tag stands for. */
#pragma once

#include "hub/listing.h"

/* *path is its first part; or, with `text_only` and unless it is whole, that part's header. */
bool fetch_gguf(fetch *job, hub_path *path, ingle_error *error);
