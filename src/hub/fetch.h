/* Asking the hub what a model consists of, and bringing in the files that the cache lacks. */
#pragma once

#include "hub/hub.h"
#include "hub/repository.h"

/* Completes the repository's commit; or, with `options->refresh` or no commit, finds and fetches
 * the one that its revision is at now. The ref moves only when that snapshot is whole.
 * `tag` may be empty, and `hurried` is as for http_open. *path is a folder, a GGUF or its header.
 */
bool fetch_snapshot(hub_repository *repository, const char *tag, const hub_options *options,
                    bool hurried, hub_path *path, ingle_error *error);
