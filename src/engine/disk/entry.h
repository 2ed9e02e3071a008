/* One page, SWA page or snapshot as a file of the disk cache: its key, its name and its format. */
#pragma once

#include "kv_cache/spans.h"
#include "program/step.h"

/* A SHA-256: of a model, and then of a scope and all the tokens and images up to a page's end. */
typedef struct disk_key {
    uint8_t bytes[32];
} disk_key;

/* These fail only if memory runs out. */
bool entry_hash(const void *bytes, size_t size, disk_key *key);
/* Sets keys[first] to keys[end - 1], from those before or from the model's. */
bool entry_make_keys(const disk_key *model, uint64_t scope, const int32_t *tokens,
                     const kv_spans *spans, int32_t page_size, int32_t first, int32_t end,
                     disk_key *keys);

typedef struct disk_entry {
    disk_key key;
    pool_kind pool;
} disk_entry;

typedef struct entry_name {
    char text[72];
} entry_name;

entry_name entry_name_of(const disk_entry *entry);
bool entry_name_is_ours(const char *name);

/* A file is this and then the device's bytes, all in the host's byte order. */
typedef struct entry_header {
    char magic[8];
    uint32_t version, pool;
    disk_key key;
    uint64_t size, checksum;
} entry_header;

entry_header entry_header_of(const disk_entry *entry, const void *bytes, size_t size);

/* Whether a file holds that entry, of that size, whole and with nothing after it. */
bool entry_read(int file, const disk_entry *entry, void *bytes, size_t size);
bool entry_write(int file, const disk_entry *entry, const void *bytes, size_t size);
