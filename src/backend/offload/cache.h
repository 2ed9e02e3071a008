/* Which experts a GPU's slots hold. This handles integers only.
 *
 * Layers whose experts are alike in size and format share a pool of slots, in which the expert that
 * was used longest ago makes way. An expert is loading from then until its move has landed. */
#pragma once

#include "backend/offload/mail.h"

typedef struct cache_layer {
    int32_t count;   /* of routed experts */
    bool has_shared; /* one more, which never leaves */
    int32_t pool;
    int32_t first; /* of its entries */
} cache_layer;

typedef struct expert_move {
    int32_t layer, expert, slot;
} expert_move;

typedef enum expert_state { EXPERT_ABSENT, EXPERT_LOADING, EXPERT_HELD } expert_state;

typedef struct cache_entry {
    expert_state state;
    int32_t layer, slot;
    int32_t older, newer;
    uint64_t used;    /* the turn */
    bool was_missed;  /* at its layer's last visit */
    bool is_changed;  /* since the last reply */
    bool is_streamed; /* for a plan that has yet to come */
} cache_entry;

typedef struct expert_cache {
    const cache_layer *layers;
    int32_t layer_count, entry_count;
    cache_entry *entries; /* and then one for each pool, which closes the ring of its experts */
    int32_t *changed, changed_count;
    uint64_t turn;              /* counts visits */
    double recurred, by_chance; /* misses that were picked at the next visit; as many others */
} expert_cache;

/* `layers` must outlive it. */
bool expert_cache_init(expert_cache *self, const cache_layer *layers, int32_t layer_count);
void expert_cache_free(expert_cache *self);

/* Gives every slot of a pool an expert: the shared ones, and then an even part of each layer's.
 * There must be room for the first and no more than for all. Writes a move for each slot. */
void expert_cache_fill(expert_cache *self, int32_t pool, int32_t slots, expert_move *moves);

static inline cache_entry *expert_cache_entry(const expert_cache *self, int32_t layer,
                                              int32_t expert) {
    return &self->entries[self->layers[layer].first + expert];
}

/* Takes the next turn, in which a layer's experts are picked so many times each. */
void expert_cache_visit(expert_cache *self, int32_t layer, const int32_t *tally);
/* Whether experts that were lacking have of late been picked again much more often than the other
 * absent ones. If not, admitting them would only keep the bus busy. */
bool expert_cache_pays(const expert_cache *self);
/* Finds an absent expert a slot, unless all were used since this layer last ran: a cache that is
 * smaller than a step's experts would otherwise lose each just before it is needed again. */
bool expert_cache_admit(expert_cache *self, int32_t layer, int32_t expert, expert_move *move);
/* The same for one use alone, after which it is the first to leave. It displaces no expert of its
 * own layer, or of the layer that is `running`. */
bool expert_cache_stream(expert_cache *self, int32_t layer, int32_t expert, int32_t running,
                         expert_move *move);
void expert_cache_land(expert_cache *self, expert_move move);

/* Writes what has changed since the last call, at most one for each entry. Returns how many. */
int32_t expert_cache_take_changes(expert_cache *self, slot_change *changes);
