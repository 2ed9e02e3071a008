/* The disk cache's files, which any number of models and processes may share. Entries appear whole,
 * by renaming, so readers need no lock. Writers take turns by a lock on a ledger, which holds the
 * entries' total size and may overstate it. An entry's time of modification is that of its last
 * use.
 *
 * The folder is opened for each piece of work, so it can be deleted at any time. */
#pragma once

#include "engine/disk/entry.h"

/* Makes the private folder of entries inside the user's, and returns its path (free). A full disk
 * is no failure. */
char *folder_prepare(const char *outer, ingle_error *error);

/* A descriptor, or -1, which the functions below take for an empty folder. */
int folder_open(const char *path);
void folder_close(int folder);

bool folder_has(int folder, const disk_entry *entry);
/* Sets its time of use, in nanoseconds of CLOCK_REALTIME. Returns false if it is not there. */
bool folder_touch(int folder, const disk_entry *entry, int64_t used_at);

typedef enum entry_state { ENTRY_SOUND, ENTRY_ABSENT, ENTRY_DAMAGED } entry_state;

/* Has the system begin to read it, where it can. */
void folder_read_ahead(int folder, const disk_entry *entry);
/* Deletes one that is damaged. */
entry_state folder_read(int folder, const disk_entry *entry, void *bytes, size_t size);

typedef struct folder_writer {
    int folder, ledger;
    uint64_t bytes, most_bytes;
} folder_writer;

/* Waits for its turn, and trims the folder to its cap. With `recounts`, it does not trust the
 * ledger. End it either way. */
bool folder_begin_writing(folder_writer *self, const char *path, uint64_t most_bytes,
                          bool recounts);
/* Makes room by deleting the least recently used. */
bool folder_write(folder_writer *self, const disk_entry *entry, const void *bytes, size_t size,
                  int64_t used_at);
void folder_end_writing(folder_writer *self);
