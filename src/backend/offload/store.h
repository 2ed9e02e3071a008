/* A program's experts in main memory, as the panels that the CPU multiplies by. A GPU makes its own
 * layout from the same bytes, so they are held once. An expert's record is one stretch of memory:
 * the panels of each part, and then the biases of each part that has any. */
#pragma once

#include "backend/cpu/pairs.h"

typedef struct store_layer {
    const op *source;
    cpu_matrix matrices[EXPERT_PARTS];
    size_t panels_at[EXPERT_PARTS], biases_at[EXPERT_PARTS]; /* in a record; 0 for no biases */
    size_t record_bytes;
    uint8_t *records; /* NULL if the weights stay in their files */
    size_t bytes;
} store_layer;

typedef struct expert_store {
    const program *code;
    store_layer *layers; /* one for each EXPERTS op */
    int32_t layer_count;
    bool is_mapped;
    int32_t threads; /* that loaded it */
    size_t thread_bytes;
    uint8_t *scratch; /* [thread][thread_bytes] */
} expert_store;

/* Reads no weights. Call expert_store_free even after a failure. */
bool expert_store_plan(expert_store *self, const program *code, bool is_mapped,
                       const cpu_kernels *kernels);
/* Reads every weight unless they are mapped, giving back its file's memory on the way. */
bool expert_store_load(expert_store *self, thread_pool *workers);
void expert_store_free(expert_store *self);

/* If they are mapped, it is written to `room`, by no more threads than loaded the store. One caller
 * at a time. */
const uint8_t *expert_store_record(const expert_store *self, int32_t layer, int32_t expert,
                                   thread_pool *workers, uint8_t *room);
