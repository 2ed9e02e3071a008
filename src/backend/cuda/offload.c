#include "backend/cuda/offload.h"

#include "backend/cuda/kernels/offload_arguments.h"
#include "backend/cuda/pools.h"
#include "backend/offload/host.h"
#include "base/system.h"
#include "program/cost.h"

/* An op asks for a plan if it has more rows than decoding does, and its experts this many each. */
enum { PLAN_TOKENS = 4 };
enum { CORES_FOR_A_SPARE = 8 };
enum { PINNED_DIVISOR = 512 }; /* the card maps each pinned page of 4 KiB with 8 bytes */

typedef struct cuda_offload {
    expert_store store;
    cuda_pools pools;
    thread_pool *workers;
    expert_host *host;
    expert_mail mail; /* pinned */
    int32_t entries;

    int32_t *table;
    cuda_outbox *outbox;
    bool *lacking;
    cuda_fetching fetching; /* only its arrays */
} cuda_offload;

static size_t carve_mail(cuda_offload *self, int32_t rows, uint8_t *memory) {
    carver space = {memory};
    expert_mail *mail = &self->mail;
    for (int32_t i = 0; i < self->store.layer_count; i++) {
        const op *source = self->store.layers[i].source;
        mail->picks_each =
            MAX(mail->picks_each, ROUND_UP(rows * source->experts.router.chosen, 16));
        mail->pitch =
            MAX(mail->pitch, ROUND_UP(MAX(source->input.width, source->output.width), 32) + 16);
    }
    size_t row_bytes = (size_t)mail->pitch * sizeof(float);
    mail->requests = carve(&space, MAIL_REQUESTS * sizeof *mail->requests);
    mail->picks = carve(&space, MAIL_REQUESTS * (size_t)mail->picks_each * sizeof *mail->picks);
    mail->inputs = carve(&space, (size_t)rows * row_bytes);
    mail->gave_up = carve(&space, sizeof *mail->gave_up);
    mail->sums = carve(&space, (size_t)rows * row_bytes);
    mail->changes = carve(&space, (size_t)self->entries * sizeof *mail->changes);
    mail->reply = carve(&space, sizeof *mail->reply);
    return space.bytes;
}

static size_t carve_tables(cuda_offload *self, int32_t rows, uint8_t *memory) {
    carver space = {memory};
    self->table = carve(&space, (size_t)self->entries * sizeof *self->table);
    self->outbox = carve(&space, sizeof *self->outbox);
    self->lacking = carve(&space, (size_t)rows * sizeof *self->lacking);
    size_t pairs = 0, inner = 0;
    for (const store_layer *at = self->store.layers;
         at < self->store.layers + self->store.layer_count; at++) {
        pairs =
            MAX(pairs, (size_t)MIN(MIN(rows, MAX_SHORT_TOKENS) * at->source->experts.router.chosen,
                                   FETCH_MOST_PAIRS));
        inner = MAX(inner, (size_t)at->matrices[EXPERT_GATE].member_rows);
    }
    cuda_fetching *arrays = &self->fetching;
    arrays->picks = carve(&space, pairs * sizeof *arrays->picks);
    arrays->inputs =
        carve(&space, (size_t)(MIN(rows, MAX_SHORT_TOKENS) * self->mail.pitch) * sizeof(float));
    arrays->ungated = carve(&space, pairs * 2 * inner * sizeof(float));
    return space.bytes;
}

static bool has_experts(const program *code) {
    for (size_t i = 0; i < code->op_count; i++)
        if (code->ops[i].kind == OP_EXPERTS)
            return true;
    return false;
}

bool cuda_offload_plan(cuda *device, backend_needs *needs, ingle_error *error) {
    cuda_offload_free(device);
    if (!device->base.offloads_experts || !has_experts(device->code))
        return true;
    cuda_offload *self = device->offload = mem_array(1, sizeof *self);
    if (!self ||
        !expert_store_plan(&self->store, device->code, device->base.maps_experts,
                           cpu_kernels_available(device->host_kernels)) ||
        !cuda_pools_plan(&self->pools, &self->store))
        return error_memory(error);
    for (int32_t i = 0; i < self->store.layer_count; i++)
        self->entries += router_experts(&self->store.layers[i].source->experts.router);
    int32_t rows = device->limits.tokens;
    needs->host_bytes +=
        carve_mail(self, rows, NULL) + expert_host_bytes(&self->store, rows, device->threads);
    uint64_t packed = 0; /* panels take up to 8% more than a file's blocks */
    for (int32_t i = 0; i < self->store.layer_count; i++)
        packed += self->store.layers[i].bytes;
    needs->host_bytes += packed - MIN(packed, program_expert_bytes(device->code));
    needs->scratch_bytes +=
        carve_tables(self, rows, NULL) + MOVER_LANES * self->pools.staging_bytes;
    for (int32_t i = 0; i < self->store.layer_count; i++)
        needs->scratch_bytes += self->store.layers[i].bytes / PINNED_DIVISOR;
    needs->least_expert_cache_bytes = cuda_pools_least_bytes(&self->pools);
    return true;
}

static void start_host(cuda *device, int32_t *table) {
    cuda_offload *self = device->offload;
    card *gpu = &device->card;
    expert_host_setup setup = {&self->store,
                               self->pools.layers,
                               self->pools.slots,
                               self->pools.count,
                               device->limits.tokens,
                               self->workers,
                               cuda_pools_carrier(&self->pools),
                               self->mail};
    self->host = expert_host_new(&setup, table, &gpu->failure);
    CARD_CALL(gpu, cuMemcpyHtoDAsync, self->table, table, (size_t)self->entries * sizeof *table,
              gpu->stream);
    for (int32_t i = 0; i < self->store.layer_count; i++)
        device->constants[self->store.layers[i].source - device->code->ops].slots =
            self->table + self->pools.layers[i].first;
}

/* A worker that the engine or the mover puts off its core holds up the card. */
static int32_t worker_count(int32_t threads) {
    int32_t cores = system_core_count();
    return threads == cores ? cores - cores / CORES_FOR_A_SPARE : threads;
}

/* From here on, a step's kernels go before those that unpack experts. */
static void raise_priority(card *gpu) {
    void *stream = NULL;
    CARD_CALL(gpu, cuStreamSynchronize, gpu->stream);
    CARD_CALL(gpu, cuStreamCreateWithPriority, &stream, DRIVER_STREAM_NON_BLOCKING, -2);
    if (card_hold(gpu, stream, gpu->driver.cuStreamDestroy))
        gpu->stream = stream;
}

void cuda_offload_load(cuda *device) {
    cuda_offload *self = device->offload;
    card *gpu = &device->card;
    if (!self || !card_ok(gpu) ||
        !(self->workers = thread_pool_new(worker_count(device->threads), &gpu->failure)))
        return;
    int32_t *table = mem_array((size_t)self->entries, sizeof *table), rows = device->limits.tokens;
    if (!table || !expert_store_load(&self->store, self->workers))
        (void)error_memory(&gpu->failure);
    size_t mail_bytes = carve_mail(self, rows, NULL);
    uint8_t *mail = card_pinned(gpu, mail_bytes);
    if (mail)
        memset(mail, 0, carve_mail(self, rows, mail));
    carve_tables(self, rows, card_zeros(gpu, carve_tables(self, rows, NULL), "scratch space"));
    raise_priority(gpu);
    cuda_pools_take(&self->pools, device);
    if (card_ok(gpu))
        start_host(device, table);
    free(table);
}

void cuda_offload_stop(cuda *device) {
    card *gpu = &device->card;
    if (!device->offload || !device->offload->host)
        return;
    card_enter(gpu);
    gpu->driver.cuStreamSynchronize(gpu->stream);
    card_leave(gpu, NULL);
    expert_host_free(device->offload->host);
}

void cuda_offload_free(cuda *device) {
    cuda_offload *self = device->offload;
    if (!self)
        return;
    thread_pool_free(self->workers);
    cuda_pools_free(&self->pools);
    expert_store_free(&self->store);
    free(self);
    device->offload = NULL;
}

/* ---- Steps ----------------------------------------------------------------------------------- */

void cuda_offload_begin(cuda *device, const step *batch) {
    card *gpu = &device->card;
    if (device->offload)
        expert_host_begin(device->offload->host);
    if (device->simulated_clock)
        CARD_CALL(gpu, cuMemcpyHtoDAsync, device->simulated_clock, &device->clock,
                  sizeof device->clock, gpu->stream);
    device->clock += routing_ticks(batch);
}

void cuda_offload_end(cuda *device, step *batch) {
    card *gpu = &device->card;
    if (device->offload)
        expert_host_end(device->offload->host, batch, card_ok(gpu) ? &gpu->failure : NULL);
}

/* Steps of many rows stream whole experts instead. Codebooks are left to the CPU. */
static cuda_fetching fetching_of(const cuda_offload *self, int32_t layer, int32_t rows) {
    const op_experts *experts = &self->store.layers[layer].source->experts;
    const cuda_unpacking *pool = &self->pools.items[self->pools.layers[layer].pool].job;
    cuda_fetching job = self->fetching;
    job.records = rows <= MAX_SHORT_TOKENS && rows * experts->router.chosen <= FETCH_MOST_PAIRS
                      ? self->pools.records[layer]
                      : NULL;
    job.record_bytes = pool->record_bytes;
    job.inner_step = MAX(pool->parts[EXPERT_DOWN].spans.columns, BLOCK_COLUMNS);
    job.gate = gpu_gate_of(experts->gate);
    for (int32_t part = 0; part < EXPERT_PARTS; part++)
        if ((job.parts[part] = pool->parts[part]).format.codes == CODES_BOOK)
            job.records = NULL;
    return job;
}

static cuda_handover handover_of(const cuda *device, const stage *experts,
                                 const cuda_shape *shape) {
    const op *source = experts->source;
    simulated_routing simulated = source->experts.router.simulated;
    cuda_handover job = {
        device->step,
        device->code->buffers[source->output.buffer].rows != ROWS_TOKENS,
        .router = cuda_router_of(device, source, shape),
        .simulation = {simulated ? device->simulated_clock : NULL, source->layer,
                       simulated == ROUTING_STICKY},
        .input = cuda_view(device, stage_input(experts), shape, false),
        .output = cuda_view(device, source->output, shape, false),
        .norm = cuda_constants_of(device, experts->norm).norm,
        .slots = cuda_constants_of(device, source).slots,
    };
    job.router.slots = NULL;
    const cuda_offload *self = device->offload;
    if (self) {
        while (self->store.layers[job.layer].source != source)
            job.layer++;
        job.table = self->table;
        job.outbox = self->outbox;
        job.lacking = self->lacking;
        job.mail = self->mail;
        job.fetching = fetching_of(self, job.layer, cuda_row_count(device, source->output, shape));
    }
    return job;
}

static void post_request(card *gpu, const cuda_handover *job, int32_t rows) {
    card_launch(gpu, card_find(gpu, "post_request"),
                (card_grid){rows, POST_THREADS, 8 * job->router.count}, job);
}

static size_t piece_bytes(const cuda_panels *part) {
    cpu_spans spans = part->spans;
    size_t row = spans.columns
                     ? (size_t)(FETCH_COLUMNS / spans.columns * (spans.header + spans.body))
                     : FETCH_COLUMNS * float_bytes(part->format.type);
    return ROUND_UP(row * (size_t)part->panel_rows, 64) + 64; /* a panel may end in padding */
}

static void take_reply(card *gpu, const cuda_handover *job, int32_t rows) {
    card_grid grid = {MIN(rows, REPLY_MOST_BLOCKS), REPLY_THREADS};
    for (int32_t part = 0; rows && job->fetching.records && part < EXPERT_PARTS; part++) {
        grid.blocks = MAX(grid.blocks, gpu->multiprocessors);
        grid.shared_bytes =
            MAX(grid.shared_bytes, (int32_t)piece_bytes(&job->fetching.parts[part]));
    }
    card_launch(gpu, card_find(gpu, "take_reply"), grid, job);
}

void cuda_experts_encode(cuda *device, const stage *experts, const cuda_shape *shape) {
    card *gpu = &device->card;
    const op_router *router = &experts->source->experts.router;
    int32_t rows = cuda_row_count(device, experts->source->output, shape);
    cuda_handover job = handover_of(device, experts, shape);
    if (!device->offload) {
        if (router->simulated)
            card_launch(gpu, card_find(gpu, "simulate_scores"), (card_grid){rows, 32}, &job);
        cuda_moe_encode(device, experts, shape);
        return;
    }
    bool plans = rows > MAX_SHORT_TOKENS && rows * router->chosen >= PLAN_TOKENS * router->count;
    for (int turn = !plans; turn < 2; turn++) {
        job.is_plan = turn == 0;
        post_request(gpu, &job, rows);
        if (!job.is_plan)
            cuda_moe_encode(device, experts, shape);
        take_reply(gpu, &job, job.is_plan ? 1 : rows);
        if (plans) /* or the next kernels would wait in the room that unpacking needs */
            card_order_next(gpu);
    }
}
