/* Writes a checkpoint's entries as safetensors files in MLX's layout, or as mirror.h has them. Rows
 * may come in any order, from any thread. */
#pragma once

#include "base/thread_pool.h"
#include "checkpoint/checkpoint.h"
#include "quantize/corpus.h"

#include <stdatomic.h>

typedef struct shard_writer {
    const checkpoint *source;
    bool is_mirror;
    const char *sole_name; /* NULL, or that of its one file, which no index names */
    struct entry_place *places;
    int *files;
    size_t file_count;
    uint64_t bytes;     /* of all tensors */
    atomic_int failure; /* the first errno */
} shard_writer;

/* The entry's matrix in its final format, by MLX's rule. */
weight shards_rounded(const checkpoint_entry *entry);

/* Writes the headers and the index. Close it even if this fails. */
bool shards_open(shard_writer *self, const checkpoint *source, bool is_mirror, const char *folder,
                 ingle_error *error);
/* The same, for one file beside a checkpoint's own. */
bool shards_open_beside(shard_writer *self, const checkpoint *source, const char *folder,
                        const char *name, ingle_error *error);
void shards_close(shard_writer *self);

void shards_put_row(shard_writer *self, const checkpoint_entry *entry, int32_t row,
                    weight_row codes);
/* Fails if any write has. */
bool shards_check(const shard_writer *self, ingle_error *error);

/* Writes each entry that has had no row, by MLX's rule, and waits for the disk. */
bool shards_finish(shard_writer *self, thread_pool *workers, reporter progress, ingle_error *error);
