/* One file's bytes, from the hub to a blob. */
#pragma once

#include "hub/http.h"
#include "hub/hub.h"
#include "hub/repository.h"

typedef struct hub_file {
    char name[HUB_MAX_NAME_BYTES + 1];
    char hash[HUB_SHA256_DIGITS + 1]; /* SHA-256 of the bytes, or Git's SHA-1 of them as a blob */
    uint64_t size;
    bool is_damaged; /* the cache's blob has the right size, but not the right bytes */
    bool has_all_tensors;
} hub_file;

/* Takes a name and a hash that have been checked. */
hub_file download_describe(const char *name, const char *hash, uint64_t size);

/* Finds whether `path` has the file's bytes. What cannot be read has not. */
bool download_verify(const char *path, const hub_file *file, const hub_options *options,
                     bool *sound, ingle_error *error);

/* Where the hub serves a file, below its endpoint. */
hub_path download_path(const hub_repository *repository, const char *revision, const char *name);

/* How much of the file the cache does not have yet. */
uint64_t download_missing_bytes(const hub_repository *repository, const hub_file *file);

/* Makes sure that the blob is there: waits for any other process that is writing it, goes on from
 * what has already arrived, and verifies it before it gets its name. */
bool download_blob(http_client *client, const hub_repository *repository, const hub_file *file,
                   const hub_options *options, ingle_error *error);
