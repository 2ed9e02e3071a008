#include "backend/offload/cache.h"

#include "base/memory.h"

static const double MEMORY = 0.998; /* of the visits before, at each new one */
static const double LEAST_RECURRENCE = 1.5;

bool expert_cache_init(expert_cache *self, const cache_layer *layers, int32_t layer_count) {
    const cache_layer *last = &layers[layer_count - 1];
    int32_t count = last->first + last->count + last->has_shared;
    *self = (expert_cache){layers, layer_count, count, .turn = (uint64_t)layer_count};
    self->entries = mem_array((size_t)count + (size_t)layer_count, sizeof *self->entries);
    self->changed = mem_array((size_t)count, sizeof *self->changed);
    if (!self->entries || !self->changed)
        return false;
    for (int32_t layer = 0; layer < layer_count; layer++) {
        self->entries[count + layer].older = self->entries[count + layer].newer = count + layer;
        for (int32_t i = 0; i < layers[layer].count + layers[layer].has_shared; i++)
            expert_cache_entry(self, layer, i)->layer = layer;
    }
    return true;
}

void expert_cache_free(expert_cache *self) {
    free(self->entries);
    free(self->changed);
}

/* The oldest expert of a layer's pool is newer than this entry, and the newest is older. */
static int32_t ring_of(const expert_cache *self, int32_t layer) {
    return self->entry_count + self->layers[layer].pool;
}

static void unlink_entry(expert_cache *self, const cache_entry *entry) {
    self->entries[entry->older].newer = entry->newer;
    self->entries[entry->newer].older = entry->older;
}

static void link_after(expert_cache *self, cache_entry *entry, int32_t older) {
    entry->older = older;
    entry->newer = self->entries[older].newer;
    self->entries[entry->newer].older = self->entries[older].newer =
        (int32_t)(entry - self->entries);
}

static void link_newest(expert_cache *self, cache_entry *entry) {
    link_after(self, entry, self->entries[ring_of(self, entry->layer)].older);
}

static void change(expert_cache *self, cache_entry *entry, expert_state state) {
    if (!entry->is_changed)
        self->changed[self->changed_count++] = (int32_t)(entry - self->entries);
    entry->is_changed = true;
    entry->state = state;
}

static cache_entry *assign(expert_cache *self, expert_move move) {
    cache_entry *entry = expert_cache_entry(self, move.layer, move.expert);
    entry->state = EXPERT_LOADING;
    entry->slot = move.slot;
    entry->used = 0;
    entry->is_streamed = false;
    return entry;
}

void expert_cache_fill(expert_cache *self, int32_t pool, int32_t slots, expert_move *moves) {
    const cache_layer *layers = self->layers;
    int32_t slot = 0;
    for (int32_t layer = 0; layer < self->layer_count; layer++)
        if (layers[layer].pool == pool && layers[layer].has_shared) {
            assign(self, moves[slot] = (expert_move){layer, layers[layer].count, slot});
            slot++;
        }
    for (int32_t expert = 0; slot < slots; expert++)
        for (int32_t layer = 0; layer < self->layer_count && slot < slots; layer++)
            if (layers[layer].pool == pool && expert < layers[layer].count) {
                link_newest(self, assign(self, moves[slot] = (expert_move){layer, expert, slot}));
                slot++;
            }
}

static void use(expert_cache *self, cache_entry *entry) {
    entry->used = self->turn;
    entry->is_streamed = false;
    unlink_entry(self, entry);
    link_newest(self, entry);
}

void expert_cache_visit(expert_cache *self, int32_t layer, const int32_t *tally) {
    int32_t counts[2] = {0}, picked[2] = {0}; /* of those not missed but absent, and those missed */
    self->turn++;
    for (int32_t i = 0; i < self->layers[layer].count; i++) {
        cache_entry *entry = expert_cache_entry(self, layer, i);
        if (entry->was_missed || entry->state == EXPERT_ABSENT) {
            counts[entry->was_missed]++;
            picked[entry->was_missed] += tally[i] > 0;
        }
        entry->was_missed = tally[i] && entry->state == EXPERT_ABSENT;
        if (tally[i] && entry->state != EXPERT_ABSENT)
            use(self, entry);
    }
    if (!counts[1])
        return;
    self->recurred = self->recurred * MEMORY + picked[1];
    self->by_chance = self->by_chance * MEMORY + (double)counts[1] * picked[0] / MAX(counts[0], 1);
}

bool expert_cache_pays(const expert_cache *self) {
    return self->recurred + 1 >= LEAST_RECURRENCE * self->by_chance;
}

/* The oldest that is held, outside two layers; or NULL. */
static cache_entry *find_victim(expert_cache *self, int32_t ring, int32_t spared, int32_t also) {
    for (int32_t at = self->entries[ring].newer; at != ring; at = self->entries[at].newer) {
        cache_entry *entry = &self->entries[at];
        if (entry->state == EXPERT_HELD && entry->layer != spared && entry->layer != also)
            return entry;
    }
    return NULL;
}

static cache_entry *displace(expert_cache *self, cache_entry *victim, int32_t layer, int32_t expert,
                             expert_move *move) {
    unlink_entry(self, victim);
    change(self, victim, EXPERT_ABSENT);
    return assign(self, *move = (expert_move){layer, expert, victim->slot});
}

bool expert_cache_admit(expert_cache *self, int32_t layer, int32_t expert, expert_move *move) {
    cache_entry *victim = find_victim(self, ring_of(self, layer), -1, -1);
    if (!victim || victim->used + (uint64_t)self->layer_count > self->turn)
        return false;
    cache_entry *entry = displace(self, victim, layer, expert, move);
    entry->used = self->turn;
    link_newest(self, entry);
    return true;
}

bool expert_cache_stream(expert_cache *self, int32_t layer, int32_t expert, int32_t running,
                         expert_move *move) {
    cache_entry *victim = find_victim(self, ring_of(self, layer), layer, running);
    if (!victim)
        return false;
    cache_entry *entry = displace(self, victim, layer, expert, move);
    entry->is_streamed = true;
    link_after(self, entry, ring_of(self, layer));
    return true;
}

void expert_cache_land(expert_cache *self, expert_move move) {
    change(self, expert_cache_entry(self, move.layer, move.expert), EXPERT_HELD);
}

int32_t expert_cache_take_changes(expert_cache *self, slot_change *changes) {
    int32_t count = self->changed_count;
    for (int32_t i = 0; i < count; i++) {
        cache_entry *entry = &self->entries[self->changed[i]];
        changes[i] =
            (slot_change){self->changed[i], entry->state == EXPERT_HELD ? entry->slot : -1};
        entry->is_changed = false;
    }
    self->changed_count = 0;
    return count;
}
