/* huggingface_hub's store of the files that several repositories may have in common:
 *
 *   blobs/XX/HASH        the bytes, to which a repository's own blob is then a symbolic link
 *   blobs/XX/HASH.refs   the paths of such links, from the cache, one to a line
 *   blobs/XX/HASH.lock   held with flock by whoever adds a link or removes the bytes
 */
#pragma once

#include "hub/repository.h"

/* False unless the repository's blob is a link to a file in the store. */
bool shared_find(const char *blob, hub_path *stored);

/* Deletes the files in the store that no other repository uses: of one blob, or with NULL of all.
 */
bool shared_release(const char *cache, const hub_repository *repository, const char *blob,
                    ingle_error *error);
