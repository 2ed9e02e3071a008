#include "backend/offload/host.h"

#include "base/mapping.h"
#include "base/memory.h"
#include "base/system.h"
#include "base/thread.h"

#include <stdatomic.h>

_Static_assert(sizeof(mail_pick) == sizeof(expert_pick), "the CPU reads the mail's picks");

enum {
    MOST_ADMITTED = 64, /* experts on their way at once; a longer queue would only grow stale */
    FLUSHES_A_STEP = 4, /* at least; waking the mover for each expert would disturb the workers */
    TOKENS_A_READ = 4,  /* for which the CPU's arithmetic takes as long as reading the expert */
};
static const double STREAM_ALL_SHARE = 0.75; /* above this, the rest is not worth its rows' trip */
static const double PATIENCE_SECONDS = 0.25; /* for a plan's next expert to land */
static const double RATE_MEMORY = 0.98;      /* of the requests before, at each new one */
static const double GUESSED_BYTE_SECONDS = 1 / 40e9;

/* Of late. */
typedef struct pace {
    double bytes, seconds;
} pace;

static void pace_add(pace *self, double bytes, double seconds) {
    *self = (pace){self->bytes * RATE_MEMORY + bytes, self->seconds * RATE_MEMORY + seconds};
}

static double byte_seconds(pace self) {
    return self.seconds / self.bytes;
}

struct expert_host {
    expert_host_setup setup;
    expert_cache cache;
    expert_mover *mover;
    cpu_room room;
    uint8_t *scratch;
    size_t scratch_bytes;

    pthread_t thread;
    bool has_thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    _Atomic int32_t steps; /* that have begun and not ended */
    bool is_resting, is_closing;
    _Atomic uint64_t hits, misses;

    /* The thread's own */
    uint32_t number;                   /* of the next request */
    int32_t tally[ROUTER_MAX_EXPERTS]; /* of its picks */
    bool follows_plan;
    uint64_t flushed_at;      /* a turn */
    pace computing, fetching; /* of the CPU and of the GPU, in main memory */
    double fetched_bytes;     /* for the last request */
};

static cpu_pairs pairs_of(const store_layer *layer, int32_t rows) {
    return (cpu_pairs){layer->source,
                       {&layer->matrices[0], &layer->matrices[1], &layer->matrices[2]},
                       rows,
                       layer->source->experts.router.chosen};
}

static cpu_room room_of(const expert_store *store, int32_t most_rows) {
    cpu_room most = {0};
    for (int32_t i = 0; i < store->layer_count; i++) {
        cpu_pairs work = pairs_of(&store->layers[i], most_rows);
        cpu_room room = cpu_pairs_room(&work);
        most = (cpu_room){MAX(most.shared_bytes, ROUND_UP(room.shared_bytes, 128)),
                          MAX(most.thread_bytes, ROUND_UP(room.thread_bytes, 128))};
    }
    return most;
}

size_t expert_host_bytes(const expert_store *store, int32_t most_rows, int32_t threads) {
    cpu_room room = room_of(store, most_rows);
    return room.shared_bytes + (size_t)threads * room.thread_bytes;
}

/* ---- Requests -------------------------------------------------------------------------------- */

typedef struct errand {
    int32_t layer, rows, inner;
    const op_router *router;
    const mail_pick *picks;
    int32_t misses;
} errand;

static errand open_request(expert_host *self, const expert_request *request) {
    const expert_mail *mail = &self->setup.mail;
    errand task = {request->layer, request->rows, request->inner,
                   &self->setup.store->layers[request->layer].source->experts.router,
                   mail->picks + (request - mail->requests) * mail->picks_each};
    memset(self->tally, 0, (size_t)task.router->count * sizeof *self->tally);
    for (int32_t i = 0; i < task.rows * task.router->chosen; i++) {
        int32_t expert = task.picks[i].expert;
        self->tally[expert < 0 ? ~expert : expert]++;
        task.misses += expert >= 0;
    }
    return task;
}

static void count_picks(expert_host *self, const errand *task, int32_t misses) {
    self->hits += (uint64_t)(task->rows * task->router->chosen - misses);
    self->misses += (uint64_t)misses;
}

static bool take_landed(expert_host *self) {
    bool any = false;
    for (expert_move move; expert_mover_take(self->mover, &move); any = true)
        expert_cache_land(&self->cache, move);
    return any;
}

/* How many times an expert's bytes could be read in the time that the CPU takes for its tokens. */
static double reads_for(double tokens) {
    return MAX(1, tokens / TOKENS_A_READ);
}

static void compute_misses(expert_host *self, const errand *task) {
    const expert_mail *mail = &self->setup.mail;
    const store_layer *layer = &self->setup.store->layers[task->layer];
    double start = system_seconds(), reads = 0, experts = 0;
    cpu_pairs work = pairs_of(layer, task->rows);
    work.choices = (const expert_pick *)task->picks;
    work.input = (cpu_floats){mail->inputs, (size_t)mail->pitch};
    work.output = (cpu_floats){mail->sums, (size_t)mail->pitch};
    work.workers = self->setup.workers;
    work.shared_room = self->scratch;
    work.thread_rooms = self->scratch + self->room.shared_bytes;
    work.thread_bytes = self->room.thread_bytes;
    work.inner = task->inner;
    work.clears = true;
    cpu_pairs_run(&work);
    for (int32_t i = 0; i < task->router->count; i++)
        if (self->tally[i] &&
            expert_cache_entry(&self->cache, task->layer, i)->state != EXPERT_HELD) {
            reads += reads_for(self->tally[i]);
            experts++;
        }
    double bytes = (double)layer->record_bytes;
    double own =
        task->inner ? bytes * task->inner / layer->matrices[EXPERT_GATE].member_rows : bytes;
    pace_add(&self->computing, reads * own, system_seconds() - start);
    self->fetched_bytes = experts * (bytes - own);
    if (!task->inner) /* so that a GPU that was slow for a while gets another try */
        pace_add(&self->fetching, bytes / 16, bytes / 16 * expert_mover_byte_seconds(self->mover));
}

/* The GPU's part of the experts that it lacks, such that it ends when the CPU does. */
static int32_t fetched_share(const expert_host *self) {
    double computing = byte_seconds(self->computing);
    return (int32_t)((MAIL_SHARE_UNITS - 1) * computing /
                     (computing + byte_seconds(self->fetching)));
}

/* The experts that a small step lacks are brought for the steps after it. */
static void follow_picks(expert_host *self, const errand *task) {
    expert_cache *cache = &self->cache;
    count_picks(self, task, task->misses);
    expert_cache_visit(cache, task->layer, self->tally);
    if (!expert_cache_pays(cache))
        return;
    for (int32_t i = 0; task->misses && i < task->router->count; i++) {
        expert_move move;
        if (self->tally[i] && expert_cache_entry(cache, task->layer, i)->state == EXPERT_ABSENT &&
            expert_mover_untaken(self->mover) < MOST_ADMITTED &&
            expert_cache_admit(cache, task->layer, i, &move))
            expert_mover_add(self->mover, move);
    }
}

/* ---- Plans ----------------------------------------------------------------------------------- */

/* Of the experts that a large step lacks, the part to move while the CPU computes the others. */
static double streamed_share(const expert_host *self, const errand *task) {
    double tokens = (double)task->rows * task->router->chosen / task->router->count;
    double computing = reads_for(tokens) * byte_seconds(self->computing);
    double share = computing / (computing + expert_mover_byte_seconds(self->mover));
    return share > STREAM_ALL_SHARE ? 1 : share;
}

/* `tally` is NULL for a layer that has yet to choose. */
static void stream_layer(expert_host *self, const errand *task, int32_t layer,
                         const int32_t *tally) {
    expert_cache *cache = &self->cache;
    int32_t count = cache->layers[layer].count, absent = 0, streamed = 0;
    for (int32_t i = 0; i < count; i++) {
        const cache_entry *entry = expert_cache_entry(cache, layer, i);
        absent += entry->state == EXPERT_ABSENT && (!tally || tally[i]);
        streamed += entry->state != EXPERT_ABSENT && entry->is_streamed;
    }
    int32_t wanted = (int32_t)(streamed_share(self, task) * (absent + streamed)) - streamed;
    for (int32_t i = 0; i < count && wanted > 0; i++) {
        expert_move move;
        if (expert_cache_entry(cache, layer, i)->state != EXPERT_ABSENT || (tally && !tally[i]))
            continue;
        if (!expert_cache_stream(cache, layer, i, task->layer, &move))
            break;
        expert_mover_add(self->mover, move);
        wanted--;
    }
    expert_mover_flush(self->mover);
}

/* Whatever has not landed when patience runs out is left to the CPU. */
static void await_layer(expert_host *self, const errand *task) {
    double deadline = system_seconds() + PATIENCE_SECONDS;
    for (int32_t i = 0; i < task->router->count; i++) {
        const cache_entry *entry = expert_cache_entry(&self->cache, task->layer, i);
        for (unsigned spins = 1; self->tally[i] && entry->state == EXPERT_LOADING; spins++) {
            if (take_landed(self))
                deadline = system_seconds() + PATIENCE_SECONDS;
            else if (system_seconds() > deadline || !expert_mover_check(self->mover, NULL))
                return;
            thread_pool_relax(spins);
        }
    }
}

static bool has_same_rows(const expert_store *store, int32_t layer, int32_t other) {
    const program_buffer *buffers = store->code->buffers;
    return other < store->layer_count &&
           buffers[store->layers[layer].source->output.buffer].rows ==
               buffers[store->layers[other].source->output.buffer].rows;
}

/* A large step uses most experts, which says nothing of the steps to come. So those that it lacks
 * pass through a few slots, a layer ahead, and the rest of the cache stays as it is. */
static void plan(expert_host *self, const errand *task) {
    int32_t misses = 0;
    take_landed(self);
    stream_layer(self, task, task->layer, self->tally);
    if (has_same_rows(self->setup.store, task->layer, task->layer + 1))
        stream_layer(self, task, task->layer + 1, NULL);
    await_layer(self, task);
    for (int32_t i = 0; i < task->router->count; i++) {
        cache_entry *entry = expert_cache_entry(&self->cache, task->layer, i);
        misses += entry->state != EXPERT_HELD || entry->is_streamed ? self->tally[i] : 0;
        entry->is_streamed = false;
    }
    count_picks(self, task, misses);
}

/* ---- The thread ------------------------------------------------------------------------------ */

/* NULL until it has come. */
static const expert_request *next_request(const expert_host *self) {
    const expert_request *request = &self->setup.mail.requests[self->number % MAIL_REQUESTS];
    uint32_t stamp = __atomic_load_n(&request->stamp, __ATOMIC_ACQUIRE);
    return (stamp | 1) == MAIL_STAMP(self->number, 1) ? request : NULL;
}

static void serve(expert_host *self, const expert_request *request) {
    const expert_mail *mail = &self->setup.mail;
    errand task = open_request(self, request);
    if (self->fetched_bytes > 0)
        pace_add(&self->fetching, self->fetched_bytes, request->last_fetch * 1e-9);
    self->fetched_bytes = 0;
    if (request->is_plan)
        plan(self, &task);
    else if (task.misses)
        compute_misses(self, &task);
    if (!request->is_plan && !self->follows_plan)
        follow_picks(self, &task);
    self->follows_plan = request->is_plan;
    if (request->stamp & 1) {
        take_landed(self);
        int32_t changes = expert_cache_take_changes(&self->cache, mail->changes);
        __atomic_store_n(mail->reply, MAIL_REPLY(request->stamp, fetched_share(self), changes),
                         __ATOMIC_RELEASE);
    }
    self->number++;
    uint64_t turns = self->cache.turn - self->flushed_at;
    if (expert_mover_unflushed(self->mover) >= MOVER_MOST_MOVES ||
        turns * FLUSHES_A_STEP >= (uint64_t)self->cache.layer_count) {
        expert_mover_flush(self->mover);
        self->flushed_at = self->cache.turn;
    }
}

/* Returns false once the host is closing. */
static bool rest(expert_host *self) {
    pthread_mutex_lock(&self->lock);
    self->is_resting = !self->steps && !next_request(self);
    pthread_cond_broadcast(&self->changed);
    while (self->is_resting && !self->is_closing)
        pthread_cond_wait(&self->changed, &self->lock);
    bool goes_on = !self->is_closing;
    pthread_mutex_unlock(&self->lock);
    return goes_on;
}

static void *answer_requests(void *argument) {
    expert_host *self = argument;
    mapping_prepare_thread();
    for (unsigned spins = 1;; spins++) {
        const expert_request *request = next_request(self);
        if (request) {
            serve(self, request);
            spins = 0;
        } else if (self->steps) {
            thread_pool_relax(spins);
        } else if (!rest(self)) {
            return NULL;
        }
    }
}

static bool fill_slots(expert_host *self, int32_t *table, ingle_error *error) {
    expert_cache *cache = &self->cache;
    expert_move *moves = mem_array((size_t)cache->entry_count, sizeof *moves);
    if (!moves)
        return error_memory(error);
    for (int32_t pool = 0; pool < self->setup.pool_count; pool++) {
        expert_cache_fill(cache, pool, self->setup.pool_slots[pool], moves);
        for (int32_t slot = 0; slot < self->setup.pool_slots[pool]; slot++)
            expert_mover_add(self->mover, moves[slot]);
    }
    free(moves);
    if (!expert_mover_drain(self->mover, error))
        return false;
    take_landed(self);
    expert_cache_take_changes(cache, self->setup.mail.changes);
    for (int32_t i = 0; i < cache->entry_count; i++)
        table[i] = cache->entries[i].state == EXPERT_HELD ? cache->entries[i].slot : -1;
    return true;
}

static bool start(expert_host *self, int32_t *table, ingle_error *error) {
    const expert_host_setup *setup = &self->setup;
    self->room = room_of(setup->store, setup->most_rows);
    self->scratch_bytes =
        expert_host_bytes(setup->store, setup->most_rows, thread_pool_size(setup->workers));
    if (!expert_cache_init(&self->cache, setup->layers, setup->store->layer_count) ||
        !(self->scratch = mem_reserve(self->scratch_bytes, true)))
        return error_memory(error);
    self->mover = expert_mover_new(setup->store, setup->carrier, self->cache.entry_count, error);
    if (!self->mover || !fill_slots(self, table, error))
        return false;
    int failure = thread_start(&self->thread, answer_requests, self);
    return (self->has_thread = !failure) ||
           error_set(error, INGLE_ERROR_LIMIT, "cannot start a thread: %s", strerror(failure));
}

expert_host *expert_host_new(const expert_host_setup *setup, int32_t *table, ingle_error *error) {
    expert_host *self = mem_array(1, sizeof *self);
    if (!self) {
        (void)error_memory(error);
        return NULL;
    }
    *self = (expert_host){
        *setup,      .lock = PTHREAD_MUTEX_INITIALIZER,      .changed = PTHREAD_COND_INITIALIZER,
        .number = 1, .computing = {1, GUESSED_BYTE_SECONDS}, .fetching = {1, GUESSED_BYTE_SECONDS}};
    if (start(self, table, error))
        return self;
    expert_host_free(self);
    return NULL;
}

void expert_host_free(expert_host *self) {
    if (!self)
        return;
    pthread_mutex_lock(&self->lock);
    self->steps = 0;
    self->is_closing = true;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
    if (self->has_thread)
        pthread_join(self->thread, NULL);
    expert_mover_free(self->mover);
    expert_cache_free(&self->cache);
    mem_release(self->scratch, self->scratch_bytes);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

void expert_host_begin(expert_host *self) {
    pthread_mutex_lock(&self->lock);
    self->steps++;
    self->is_resting = false;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
}

bool expert_host_end(expert_host *self, step *batch, ingle_error *error) {
    bool gave_up = __atomic_load_n(self->setup.mail.gave_up, __ATOMIC_ACQUIRE);
    pthread_mutex_lock(&self->lock);
    if (--self->steps == 0)
        while (!self->is_resting && !gave_up)
            pthread_cond_wait(&self->changed, &self->lock);
    pthread_mutex_unlock(&self->lock);
    batch->expert_hits += atomic_exchange(&self->hits, 0);
    batch->expert_misses += atomic_exchange(&self->misses, 0);
    if (gave_up)
        return error_set(error, INGLE_ERROR_DEVICE,
                         "the GPU waited over %d seconds for the CPU to compute experts",
                         MAIL_PATIENCE_SECONDS);
    return expert_mover_check(self->mover, error);
}
