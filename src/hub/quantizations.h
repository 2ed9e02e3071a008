/* The GGUF models that the cache holds of one repository.
 *
 * A tag cannot be read against the cache alone, since the hub may have a file that fits it better.
 * And each quantization stays at its own commit, while the ref follows the latest. So ingle notes
 * what each tag has stood for, in a folder of the repository that other programs ignore:
 *
 *   .ingle/COMMIT/KEY.json       {"version": 1, "revision", "tag", "file", "blobs": [HASH, ...]}
 *   .ingle/COMMIT/FILE.header    the first bytes of a file that has not been downloaded
 *
 * "blobs" are those that had yet to arrive. Without the notes, the hub is asked once more.
 */
#pragma once

#include "base/gguf_names.h"
#include "base/json.h"
#include "hub/download.h"

enum { SNAPSHOT_DEPTH = 8 }; /* of the folders in which files are looked for */

/* One model at one commit, as a note or a snapshot shows it. */
typedef struct quantization {
    char commit[HUB_SHA1_DIGITS + 1];
    char file[HUB_MAX_NAME_BYTES + 1]; /* the first part */
    json_object *note;                 /* may be NULL */
    bool is_of_revision;               /* the repository's; known from the note or the ref */
    int64_t nanoseconds;               /* when that became known */
    bool is_whole, has_headers;
    uint64_t bytes; /* that have arrived */
} quantization;

typedef struct quantization_list {
    quantization *items; /* the whole first, then those of the revision, then the newest */
    size_t count, capacity;
    file_list files; /* each of theirs, once */
} quantization_list;

/* Close it, whether this succeeds or not. */
bool quantizations_open(const hub_repository *repository, quantization_list *list,
                        ingle_error *error);
void quantizations_close(quantization_list *list);

/* The best copy of one of `files`. */
const quantization *quantizations_of_file(const quantization_list *list, const char *file);
/* The one that a tag stands for, of those that are whole or, if that is enough, have their headers;
 * or NULL. Unless *is_sure, the hub may have another. */
const quantization *quantizations_find(const quantization_list *list, const char *tag,
                                       bool headers_suffice, bool *is_sure);
/* As gguf_names_refuse. */
bool quantizations_refuse(const quantization_list *list, const char *tag, const char *holder,
                          ingle_error *error);
/* NULL without a note. */
const char *quantization_noted_tag(const quantization *self);
/* The first part, if it is whole; otherwise its header, which need not exist. */
hub_path quantization_path(const hub_repository *repository, const quantization *self);

/* These are for the repository's own commit. */
hub_path quantizations_folder(const hub_repository *repository);
hub_path quantizations_header(const hub_repository *repository, const char *file);
hub_path quantizations_note_path(const hub_repository *repository, const char *revision,
                                 const char *tag);
bool quantizations_note(const hub_repository *repository, const char *tag, const char *file,
                        const hub_file *awaited, size_t count, ingle_error *error);

/* The name of a part, from 1. Empty if memory runs out. */
hub_path quantizations_part(const char *file, int part);
int quantizations_part_count(const char *file);
