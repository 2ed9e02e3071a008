/* The hand-over of experts, with this thread in the GPU's place. Its slots hold records as they
 * are, and it multiplies by them as the CPU does, so its results show any slot that has the wrong
 * expert. They must be the reference's however the threads' timing shares the work out. */
#include "offload.h"

#include "backend/offload/host.h"

#include <sched.h>
#include <stdatomic.h>

enum { LAYERS = 4, EXPERTS = 12, CHOSEN = 3, HIDDEN = 64, INNER = 40, ROWS = 40, TOKENS = 120 };
enum { ENTRIES = LAYERS * (EXPERTS + 1), WIDTH = LAYERS * HIDDEN, ROOM_BYTES = 1 << 20 };

typedef struct gpu {
    program code;
    expert_store store;
    cache_layer layers[LAYERS];
    int32_t slot_count, table[ENTRIES];
    uint8_t *slots, *room;
    thread_pool *workers, *own, *packers;
    expert_host *host;
    uint32_t number;
    int32_t inner; /* for its requests */
    _Atomic int32_t moved;
    _Atomic bool is_stalled, is_broken; /* its carrier */

    expert_request requests[MAIL_REQUESTS];
    mail_pick picks[MAIL_REQUESTS][ROWS * CHOSEN];
    float inputs[ROWS][HIDDEN], sums[ROWS][HIDDEN];
    slot_change changes[ENTRIES];
    uint64_t reply;
    uint32_t gave_up;

    float results[TOKENS][WIDTH];
    uint64_t lacked; /* picks that it has left to the CPU */
} gpu;

static int32_t start_carrying(void *base, int32_t lane, const expert_move *moves, int32_t most) {
    gpu *self = base;
    int32_t count = MIN(most, 2 + lane);
    size_t bytes = self->store.layers->record_bytes;
    for (const expert_move *move = moves; move < moves + count; move++) {
        uint8_t *slot = self->slots + (size_t)move->slot * bytes;
        memmove(slot,
                expert_store_record(&self->store, move->layer, move->expert, self->packers, slot),
                bytes);
    }
    self->moved += count;
    return count;
}

static bool finish_carrying(void *base, __attribute__((unused)) int32_t lane, ingle_error *error) {
    gpu *self = base;
    while (self->is_stalled)
        sched_yield();
    return !self->is_broken || error_set(error, INGLE_ERROR_DEVICE, "a planted fault");
}

static gpu *open_gpu(int32_t routed_slots, bool is_mapped) {
    const weight_format floats = {FLOAT_BF16};
    gpu *self = mem_array(1, sizeof *self);
    self->code = layers_program(TOKENS, (layers_case){HIDDEN,
                                                      INNER,
                                                      LAYERS,
                                                      {EXPERTS, CHOSEN, .shared = SHARED_GATED},
                                                      floats,
                                                      floats,
                                                      true});
    self->workers = thread_pool_new(2, NULL);
    self->own = thread_pool_new(1, NULL);
    self->packers = thread_pool_new(1, NULL);
    assert_true(expert_store_plan(&self->store, &self->code, is_mapped, cpu_kernels_available(0)));
    assert_true(expert_store_load(&self->store, self->workers));
    for (int32_t i = 0; i < LAYERS; i++)
        self->layers[i] = (cache_layer){EXPERTS, true, 0, i * (EXPERTS + 1)};
    self->slot_count = LAYERS + routed_slots;
    self->slots = mem_reserve((size_t)self->slot_count * self->store.layers->record_bytes, false);
    self->room = mem_reserve(ROOM_BYTES, false);
    expert_host_setup setup = {&self->store,
                               self->layers,
                               &self->slot_count,
                               1,
                               ROWS,
                               self->workers,
                               {start_carrying, finish_carrying, self},
                               {self->requests, *self->picks, *self->inputs, &self->gave_up,
                                *self->sums, self->changes, &self->reply, ROWS * CHOSEN, HIDDEN}};
    assert_non_null(self->host = expert_host_new(&setup, self->table, NULL));
    assert_int_equal(self->moved, self->slot_count);
    return self;
}

static void close_gpu(gpu *self) {
    expert_host_free(self->host);
    mem_release(self->slots, (size_t)self->slot_count * self->store.layers->record_bytes);
    mem_release(self->room, ROOM_BYTES);
    expert_store_free(&self->store);
    thread_pool_free(self->workers);
    thread_pool_free(self->own);
    thread_pool_free(self->packers);
    program_free(&self->code);
    free(self);
}

/* Some tokens at one layer. */
typedef struct visit {
    int32_t layer, first, rows;
    float inputs[ROWS][HIDDEN];
    expert_pick picks[ROWS][CHOSEN + 1];
    bool lacks[ROWS];
} visit;

static int32_t slot_of(const gpu *self, const visit *at, int32_t row, int32_t pick) {
    return self->table[self->layers[at->layer].first + at->picks[row][pick].expert];
}

/* Returns the stamp. */
static uint32_t post(gpu *self, visit *at, bool is_plan) {
    uint32_t place = ++self->number % MAIL_REQUESTS;
    bool awaits = is_plan || place == 0;
    for (int32_t i = 0; i < at->rows * CHOSEN; i++) {
        expert_pick pick = at->picks[i / CHOSEN][i % CHOSEN];
        bool lacks = slot_of(self, at, i / CHOSEN, i % CHOSEN) < 0;
        self->picks[place][i] = (mail_pick){lacks ? pick.expert : ~pick.expert, pick.weight};
        if (!lacks || is_plan)
            continue;
        memcpy(self->inputs[i / CHOSEN], at->inputs[i / CHOSEN], sizeof *at->inputs);
        awaits = at->lacks[i / CHOSEN] = true;
        self->lacked++;
    }
    expert_request *request = &self->requests[place];
    request->layer = at->layer, request->rows = at->rows, request->is_plan = is_plan;
    request->inner = self->inner;
    __atomic_store_n(&request->stamp, MAIL_STAMP(self->number, awaits), __ATOMIC_RELEASE);
    return MAIL_STAMP(self->number, awaits);
}

static void take_reply(gpu *self, uint32_t stamp) {
    uint64_t reply = 0;
    while (stamp & 1 &&
           (uint32_t)(reply = __atomic_load_n(&self->reply, __ATOMIC_ACQUIRE)) != stamp)
        sched_yield();
    for (int32_t i = 0; i < MAIL_REPLY_CHANGES(reply); i++)
        self->table[self->changes[i].entry] = self->changes[i].slot;
}

static void multiply_held(gpu *self, visit *at, int32_t row, int32_t pick) {
    const store_layer *layer = &self->store.layers[at->layer];
    const uint8_t *record =
        self->slots + (size_t)slot_of(self, at, row, pick) * layer->record_bytes;
    op alone = *layer->source;
    cpu_matrix matrices[EXPERT_PARTS];
    for (int32_t part = 0; part < EXPERT_PARTS; part++) {
        matrices[part] = layer->matrices[part];
        matrices[part].mapped = false;
        matrices[part].panels = (uint8_t *)record + layer->panels_at[part];
        alone.experts.parts[part].bias = (const float *)(record + layer->biases_at[part]);
    }
    cpu_pairs_run(&(cpu_pairs){&alone,
                               {matrices, matrices + 1, matrices + 2},
                               1,
                               1,
                               &(expert_pick){0, at->picks[row][pick].weight},
                               NULL,
                               {at->inputs[row]},
                               {self->results[at->first + row] + at->layer * HIDDEN},
                               self->own,
                               self->room,
                               self->room});
}

static void run_layer(gpu *self, visit *at) {
    const op *source = self->store.layers[at->layer].source;
    for (int32_t row = 0; row < at->rows; row++) {
        float scores[EXPERTS + 1];
        weight_read_floats(self->code.ops->embed.table, at->first + row, NULL, at->inputs[row]);
        weight_read_floats(source[-1].embed.table, at->first + row, NULL, scores);
        routing_choose(&source->experts.router, scores, at->picks[row]);
    }
    if (at->rows == ROWS)
        take_reply(self, post(self, at, true));
    uint32_t stamp = post(self, at, false);
    for (int32_t i = 0; i < at->rows * (CHOSEN + 1); i++)
        if (slot_of(self, at, i % at->rows, i / at->rows) >= 0)
            multiply_held(self, at, i % at->rows, i / at->rows);
    take_reply(self, stamp);
    for (int32_t i = 0; i < at->rows * HIDDEN; i++)
        if (at->lacks[i / HIDDEN])
            self->results[at->first + i / HIDDEN][at->layer * HIDDEN + i % HIDDEN] +=
                self->sums[i / HIDDEN][i % HIDDEN];
}

static void run_layers(gpu *self, int32_t first, int32_t rows) {
    for (int32_t layer = 0; layer < LAYERS; layer++)
        run_layer(self, &(visit){layer, first, rows});
}

/* Each step begins before the last has ended. `sizes` repeat, and end with 0. */
static bool run_steps(gpu *self, const int32_t *sizes, step *counts, ingle_error *error) {
    bool ok = true;
    memset(self->results, 0, sizeof self->results);
    for (int32_t first = 0, i = 0, rows; first < TOKENS;
         first += rows, i = sizes[i + 1] ? i + 1 : 0) {
        rows = MIN(sizes[i], TOKENS - first);
        expert_host_begin(self->host);
        ok = (first == 0 || expert_host_end(self->host, counts, error)) && ok;
        run_layers(self, first, rows);
    }
    ok = expert_host_end(self->host, counts, error) && ok;
    float *expected = run_tokens(&self->code, (run_plan){"reference", {1}, TOKENS, TOKENS});
    assert_near("results", *self->results, expected, TOKENS * WIDTH, 2e-5f);
    free(expected);
    return ok;
}

static const int32_t DECODING[] = {1, 1, 3, 0}, MIXED[] = {ROWS, 1, 1, 5, 1, 0};

TEST(caches_of_any_size_give_the_reference_s_results) {
    static const int32_t slots[] = {1, 3, 20, LAYERS * EXPERTS};
    for (size_t i = 0; i < 2 * COUNT_OF(slots); i++) {
        gpu *self = open_gpu(slots[i / 2], i % 2);
        step counts = {0};
        assert_true(run_steps(self, DECODING, &counts, NULL));
        assert_int_equal(counts.expert_misses, self->lacked);
        assert_int_equal(counts.expert_hits + counts.expert_misses, TOKENS * LAYERS * CHOSEN);
        assert_true(run_steps(self, MIXED, &counts, NULL));
        assert_int_equal(counts.expert_hits + counts.expert_misses, 2 * TOKENS * LAYERS * CHOSEN);
        assert_int_equal(counts.expert_misses == 0, slots[i / 2] == LAYERS * EXPERTS);
        close_gpu(self);
    }
}

/* The test would hang if they never were. */
TEST(experts_that_are_picked_again_and_again_are_brought) {
    gpu *self = open_gpu(LAYERS * CHOSEN + 2, false);
    for (step counts = {.expert_misses = 1}; counts.expert_misses;) {
        counts = (step){0};
        expert_host_begin(self->host);
        run_layers(self, 7, 1);
        assert_true(expert_host_end(self->host, &counts, NULL));
    }
    assert_true(self->moved > self->slot_count);
    close_gpu(self);
}

/* A GPU that fetches the last inner values itself is played by weights that ignore them. */
TEST(the_cpu_leaves_out_the_inner_values_that_the_gpu_takes) {
    gpu *self = open_gpu(1, false);
    self->inner = BLOCK_COLUMNS;
    visit at = {LAYERS - 1, 0, 2}; /* the one slot is the first layer's */
    expert_host_begin(self->host);
    run_layer(self, &at);
    assert_true(expert_host_end(self->host, &(step){0}, NULL));
    op *source = (op *)self->store.layers[at.layer].source;
    const weight *last = source->experts.parts[EXPERT_DOWN].matrix;
    float *values = constants(&self->code, (size_t)last->rows * INNER, sizeof *values);
    for (int32_t row = 0; row < last->rows; row++) {
        float *own = values + (size_t)row * INNER, scratch[2 * INNER];
        weight_read_floats(last, row, scratch, own);
        if (row < EXPERTS * HIDDEN)
            memset(own + self->inner, 0, (size_t)(INNER - self->inner) * sizeof *own);
    }
    weight narrowed = {"last", last->rows, INNER, .data.values = (const uint8_t *)values};
    source->experts.parts[EXPERT_DOWN].matrix = &narrowed;
    float *expected = run_tokens(&self->code, (run_plan){"reference", {1}, at.rows, at.rows});
    for (size_t row = 0, first = WIDTH - HIDDEN; row < (size_t)at.rows; row++)
        assert_near("narrowed", self->results[row] + first, expected + row * WIDTH + first, HIDDEN,
                    2e-5f);
    free(expected);
    close_gpu(self);
}

TEST(the_cpu_takes_over_from_a_carrier_that_stalls) {
    gpu *self = open_gpu(20, false);
    self->is_stalled = true;
    assert_true(run_steps(self, (const int32_t[]){1, 1, ROWS, 39, 39, 0}, &(step){0}, NULL));
    self->is_stalled = false;
    assert_true(run_steps(self, DECODING, &(step){0}, NULL));
    close_gpu(self);
}

TEST(a_carrier_s_failure_is_reported_and_holds_up_no_step) {
    gpu *self = open_gpu(20, false);
    ingle_error error;
    self->is_broken = true;
    while (run_steps(self, MIXED, &(step){0}, &error))
        continue;
    assert_string_equal(error.message, "a planted fault");
    assert_false(run_steps(self, MIXED, &(step){0}, NULL));
    close_gpu(self);
}

TEST(a_gpu_that_gave_up_fails_the_step) {
    gpu *self = open_gpu(1, false);
    ingle_error error;
    expert_host_begin(self->host);
    self->gave_up = 1;
    assert_false(expert_host_end(self->host, &(step){0}, &error));
    assert_non_null(strstr(error.message, "waited over 600 seconds"));
    close_gpu(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(caches_of_any_size_give_the_reference_s_results),
        cmocka_unit_test(experts_that_are_picked_again_and_again_are_brought),
        cmocka_unit_test(the_cpu_leaves_out_the_inner_values_that_the_gpu_takes),
        cmocka_unit_test(the_cpu_takes_over_from_a_carrier_that_stalls),
        cmocka_unit_test(a_carrier_s_failure_is_reported_and_holds_up_no_step),
        cmocka_unit_test(a_gpu_that_gave_up_fails_the_step),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
