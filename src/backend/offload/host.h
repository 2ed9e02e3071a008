/* The host's side of a cache of experts: a thread that answers a GPU's requests. It computes the
 * experts that the GPU lacks, and decides which to bring there. */
#pragma once

#include "backend/offload/mover.h"

typedef struct expert_host expert_host;

/* All but the mail's pointers must outlive the host, and those its last step. */
typedef struct expert_host_setup {
    const expert_store *store;
    const cache_layer *layers;
    const int32_t *pool_slots;
    int32_t pool_count;
    int32_t most_rows;
    thread_pool *workers; /* which nothing else may use during a step */
    expert_carrier carrier;
    expert_mail mail;
} expert_host_setup;

/* The working memory that it takes, besides the mail. */
size_t expert_host_bytes(const expert_store *store, int32_t most_rows, int32_t threads);

/* Fills every slot, and writes the GPU's first table. */
expert_host *expert_host_new(const expert_host_setup *setup, int32_t *table, ingle_error *error);
/* The GPU must be at rest. */
void expert_host_free(expert_host *self);

/* These bracket the time in which a step may post requests, and steps may overlap. The second adds
 * the hits and misses so far to the step; the last to end gets all that are left. It fails if
 * experts cannot be moved, or if the GPU gave up waiting. */
void expert_host_begin(expert_host *self);
bool expert_host_end(expert_host *self, step *batch, ingle_error *error);
