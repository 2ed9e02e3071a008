#include "backend/offload/mover.h"

#include "base/mapping.h"
#include "base/memory.h"
#include "base/system.h"
#include "base/thread.h"

#include <stdatomic.h>

static const double RATE_MEMORY = 0.95; /* of the batches before, at each new one */
static const double GUESSED_BYTE_SECONDS = 1 / 20e9;

typedef struct mover_batch {
    int32_t count;
    double bytes, start;
} mover_batch;

struct expert_mover {
    const expert_store *store;
    expert_carrier carrier;
    expert_move *moves; /* a ring */
    uint64_t capacity;
    uint64_t added, taken;
    _Atomic uint64_t flushed, landed;
    _Atomic double byte_seconds;
    _Atomic bool has_failed;
    ingle_error failure;

    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed; /* something was flushed, or all has landed, or the end has come */
    _Atomic bool is_closing;

    /* The thread's own */
    uint64_t started;
    mover_batch batches[MOVER_LANES];
    double bytes, seconds, last_end;
};

static void announce(expert_mover *self) {
    pthread_mutex_lock(&self->lock);
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
}

static void start_batch(expert_mover *self, int32_t lane) {
    uint64_t at = self->started % self->capacity;
    uint64_t count = MIN(MIN(self->flushed - self->started, self->capacity - at), MOVER_MOST_MOVES);
    if (!count || self->has_failed || self->is_closing)
        return;
    mover_batch *batch = &self->batches[lane];
    *batch = (mover_batch){.start = system_seconds()};
    batch->count = self->carrier.start(self->carrier.self, lane, self->moves + at, (int32_t)count);
    for (int32_t i = 0; i < batch->count; i++)
        batch->bytes += (double)self->store->layers[self->moves[at + (size_t)i].layer].record_bytes;
    self->started += (uint64_t)batch->count;
}

static void finish_batch(expert_mover *self, int32_t lane) {
    mover_batch batch = self->batches[lane];
    self->batches[lane].count = 0;
    ingle_error error;
    if (!batch.count)
        return;
    if (!self->carrier.finish(self->carrier.self, lane, &error) && !self->has_failed) {
        self->failure = error;
        self->has_failed = true;
    }
    double now = system_seconds();
    if (batch.start < self->last_end) { /* a batch on its own would show the latency instead */
        self->seconds = self->seconds * RATE_MEMORY + now - self->last_end;
        self->bytes = self->bytes * RATE_MEMORY + batch.bytes;
        self->byte_seconds = self->seconds / self->bytes;
    }
    self->last_end = now;
    if (!self->has_failed)
        self->landed += (uint64_t)batch.count;
}

/* Returns false once the mover is closing. */
static bool await_moves(expert_mover *self) {
    pthread_mutex_lock(&self->lock);
    pthread_cond_broadcast(&self->changed);
    while (!self->is_closing && (self->flushed == self->started || self->has_failed))
        pthread_cond_wait(&self->changed, &self->lock);
    pthread_mutex_unlock(&self->lock);
    return !self->is_closing;
}

static void *move_experts(void *argument) {
    expert_mover *self = argument;
    mapping_prepare_thread();
    while (await_moves(self))
        for (int32_t lane = 0, idle = 0; idle < MOVER_LANES; lane = (lane + 1) % MOVER_LANES) {
            finish_batch(self, lane);
            start_batch(self, lane);
            idle = self->batches[lane].count ? 0 : idle + 1;
        }
    return NULL;
}

expert_mover *expert_mover_new(const expert_store *store, expert_carrier carrier, int32_t capacity,
                               ingle_error *error) {
    expert_mover *self = mem_array(1, sizeof *self);
    expert_move *moves = mem_array((size_t)capacity, sizeof *moves);
    if (self && moves) {
        *self = (expert_mover){store,
                               carrier,
                               moves,
                               (uint64_t)capacity,
                               .byte_seconds = GUESSED_BYTE_SECONDS,
                               .lock = PTHREAD_MUTEX_INITIALIZER,
                               .changed = PTHREAD_COND_INITIALIZER};
        int failure = thread_start(&self->thread, move_experts, self);
        if (!failure)
            return self;
        error_write(error, INGLE_ERROR_LIMIT, "cannot start a thread: %s", strerror(failure));
    } else {
        (void)error_memory(error);
    }
    free(moves);
    free(self);
    return NULL;
}

void expert_mover_free(expert_mover *self) {
    if (!self)
        return;
    self->is_closing = true;
    announce(self);
    pthread_join(self->thread, NULL);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
    free(self->moves);
    free(self);
}

void expert_mover_add(expert_mover *self, expert_move move) {
    self->moves[self->added++ % self->capacity] = move;
}

void expert_mover_flush(expert_mover *self) {
    if (self->flushed == self->added)
        return;
    self->flushed = self->added;
    announce(self);
}

int32_t expert_mover_unflushed(const expert_mover *self) {
    return (int32_t)(self->added - self->flushed);
}

int32_t expert_mover_untaken(const expert_mover *self) {
    return (int32_t)(self->added - self->taken);
}

bool expert_mover_take(expert_mover *self, expert_move *move) {
    if (self->taken == self->landed)
        return false;
    *move = self->moves[self->taken++ % self->capacity];
    return true;
}

bool expert_mover_drain(expert_mover *self, ingle_error *error) {
    expert_mover_flush(self);
    pthread_mutex_lock(&self->lock);
    while (self->landed < self->added && !self->has_failed)
        pthread_cond_wait(&self->changed, &self->lock);
    pthread_mutex_unlock(&self->lock);
    return expert_mover_check(self, error);
}

double expert_mover_byte_seconds(const expert_mover *self) {
    return self->byte_seconds;
}

bool expert_mover_check(const expert_mover *self, ingle_error *error) {
    return !self->has_failed || error_pass(&self->failure, error);
}
