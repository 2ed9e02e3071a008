/* A thread that brings experts to a GPU, in the order in which they were asked for.
 *
 * A call to a driver can wait for the GPU, or for a lock that another thread holds while it does.
 * So the thread that the GPU waits for makes none, and never counts on this one's progress. */
#pragma once

#include "backend/offload/cache.h"
#include "backend/offload/store.h"

enum { MOVER_LANES = 2, MOVER_MOST_MOVES = 8 };

/* The GPU's side, which that thread alone calls. Each lane carries a batch at a time. */
typedef struct expert_carrier {
    /* Takes at least the first of up to MOVER_MOST_MOVES moves, and returns how many. */
    int32_t (*start)(void *self, int32_t lane, const expert_move *moves, int32_t count);
    /* Waits until they have landed. After a failure, nothing more does. */
    bool (*finish)(void *self, int32_t lane, ingle_error *error);
    void *self;
} expert_carrier;

typedef struct expert_mover expert_mover;

/* Up to `capacity` moves may have been added and not yet taken. */
expert_mover *expert_mover_new(const expert_store *store, expert_carrier carrier, int32_t capacity,
                               ingle_error *error);
/* Waits for the batches that have started. */
void expert_mover_free(expert_mover *self);

/* These are for one thread at a time. Moves start only once they have been flushed. */
void expert_mover_add(expert_mover *self, expert_move move);
void expert_mover_flush(expert_mover *self);
int32_t expert_mover_unflushed(const expert_mover *self);
int32_t expert_mover_untaken(const expert_mover *self);
/* The next move that has landed, if any. */
bool expert_mover_take(expert_mover *self, expert_move *move);
/* Flushes, and waits until all have landed or one has failed. */
bool expert_mover_drain(expert_mover *self, ingle_error *error);

/* These are for any thread. */
double expert_mover_byte_seconds(const expert_mover *self); /* of late */
bool expert_mover_check(const expert_mover *self, ingle_error *error);
