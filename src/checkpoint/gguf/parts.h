/* The files of a GGUF model, which is one file or a split set, and the tensors of them all. */
#pragma once

#include "base/gguf.h"

enum { GGUF_MAX_PARTS = 1024 };

typedef struct gguf_entry {
    const gguf_tensor *tensor;
    gguf_file *file;
    uint64_t taken; /* items that have been handed out */
} gguf_entry;

typedef struct gguf_parts {
    gguf_file *files;    /* the first has the metadata */
    gguf_entry *entries; /* sorted by name */
    size_t file_count, entry_count;
} gguf_parts;

/* Close the parts, after a failure too. */
bool gguf_parts_open(const char *first, gguf_parts *parts, ingle_error *error);
void gguf_parts_close(gguf_parts *parts);
/* ranges_check, on every file. */
bool gguf_parts_check(const gguf_parts *parts, ingle_error *error);

/* A layer's tensor, or with -1 the one that has the name itself. NULL if there is none. */
gguf_entry *gguf_parts_find(const gguf_parts *parts, int32_t layer, const char *name);

static inline uint64_t gguf_entry_items(const gguf_entry *entry) {
    const uint64_t *shape = entry->tensor->shape;
    return shape[0] * shape[1] * shape[2] * shape[3];
}

/* Of a tensor of floats; false for any other. */
bool gguf_entry_read_floats(const gguf_entry *entry, size_t count, float *values);
