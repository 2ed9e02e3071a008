/* One model in the cache, laid out as huggingface_hub lays it out:
 *
 *   models--OWNER--NAME/blobs/HASH               a file's bytes; HASH.incomplete while they arrive
 *                       snapshots/COMMIT/FILE    a relative link to a blob
 *                       refs/REVISION            the commit that a branch or a tag was last seen at
 *                       .no_exist/COMMIT/FILE    says that the commit has no such file
 *                       trees/COMMIT.json        the commit's files; only huggingface_hub writes it
 *                       .ingle/                  see hub/quantizations.h
 *   .locks/models--OWNER--NAME/HASH.lock         held with flock by whoever writes that blob
 */
#pragma once

#include "base/file.h"
#include "hub/settings.h"

enum {
    HUB_MAX_ID_BYTES = 200,
    HUB_MAX_NAME_BYTES = 255, /* of a revision, or a file with its folders */
    HUB_SHA1_DIGITS = 40,
    HUB_SHA256_DIGITS = 64,
};

#define HUB_FOLDER_PREFIX "models--"

typedef struct hub_repository {
    char id[HUB_MAX_ID_BYTES + 1];
    char revision[HUB_MAX_NAME_BYTES + 1];
    char commit[HUB_SHA1_DIGITS + 1]; /* empty until it is known */
    hub_path folder;
    hub_path locks;
} hub_repository;

/* Everything from a user or a server passes one of these before it becomes part of a path. */
bool hub_is_hash(const char *text, size_t digits);
bool hub_is_blob_hash(const char *text);
bool hub_is_file_name(const char *name);

/* Reads "id" or "id@revision", and the commit that the cache has for it. False if malformed. */
bool repository_open(hub_repository *repository, const char *cache, const char *name);
/* The id of each folder in the cache; "" for one that is no model's. */
bool repository_list(const char *cache, file_list *ids, ingle_error *error);
/* False if `commit` is not a commit's hash. */
bool repository_set_commit(hub_repository *repository, const char *commit);
/* Takes the commit that the revision was last seen at. False if there is none. */
bool repository_read_ref(hub_repository *repository);
/* Records that the revision is at the commit. */
bool repository_write_ref(const hub_repository *repository, ingle_error *error);

hub_path repository_ref(const hub_repository *repository);
hub_path repository_snapshot(const hub_repository *repository);
hub_path repository_file(const hub_repository *repository, const char *name);
hub_path repository_blob(const hub_repository *repository, const char *hash);

bool repository_has(const hub_repository *repository, const char *name);
/* Whether the commit is known to have no such file. */
bool repository_lacks(const hub_repository *repository, const char *name);
void repository_note_lack(const hub_repository *repository, const char *name);

/* Replaces a small file in the repository's folder, atomically. */
bool repository_write_file(const hub_repository *repository, const char *path, const char *text,
                           ingle_error *error);
/* Makes a blob appear in the snapshot, atomically. */
bool repository_link(const hub_repository *repository, const char *name, const char *hash,
                     ingle_error *error);

/* Removes the unfinished files that nobody has written to for a day. */
void repository_sweep(const hub_repository *repository);

/* As error_errno, with the remedy for a cache that is full or read-only. */
bool repository_write_error(const char *action, const char *path, ingle_error *error);
bool repository_make_parent(const char *path, ingle_error *error);
