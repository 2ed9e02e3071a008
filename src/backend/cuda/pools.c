#include "backend/cuda/pools.h"

#include "backend/cuda/sections.h"

_Static_assert((int)UNPACK_PARTS == (int)EXPERT_PARTS &&
                   (int)UNPACK_MOST_RECORDS == (int)MOVER_MOST_MOVES,
               "a launch unpacks a batch");

/* A lane has room for one record, and beyond that for these at most. */
enum { STAGING_BYTES = 24 << 20, STAGING_DIVISOR = 16 /* of all the experts */ };

static bool are_alike(const store_layer *one, const store_layer *other) {
    for (int32_t part = 0; part < EXPERT_PARTS; part++) {
        const cpu_matrix *a = &one->matrices[part], *b = &other->matrices[part];
        if (!formats_equal(a->format, b->format) || a->member_rows != b->member_rows ||
            a->source->columns != b->source->columns ||
            one->biases_at[part] != other->biases_at[part])
            return false;
    }
    return true;
}

bool cuda_pools_plan(cuda_pools *self, const expert_store *store) {
    size_t count = (size_t)store->layer_count;
    *self = (cuda_pools){
        store, mem_array(count, sizeof *self->layers), mem_array(count, sizeof *self->items),
        mem_array(count, sizeof *self->slots), mem_array(count, sizeof *self->records)};
    if (!self->layers || !self->items || !self->slots || !self->records)
        return false;
    for (int32_t layer = 0, first = 0; layer < store->layer_count; layer++) {
        const store_layer *own = &store->layers[layer];
        const op_router *router = &own->source->experts.router;
        int32_t pool = 0;
        while (pool < self->count && !are_alike(&store->layers[self->items[pool].layer], own))
            pool++;
        if (pool == self->count)
            self->items[self->count++].layer = layer;
        self->layers[layer] =
            (cache_layer){router->count, router->shared != SHARED_NONE, pool, first};
        self->items[pool].shared += self->layers[layer].has_shared;
        self->items[pool].routed += router->count;
        first += router_experts(router);
        size_t records = (size_t)MIN(first / STAGING_DIVISOR, MOVER_MOST_MOVES);
        size_t batch = MIN(records * own->record_bytes, STAGING_BYTES);
        self->staging_bytes = MAX(self->staging_bytes, MAX(batch, own->record_bytes));
    }
    return true;
}

void cuda_pools_free(cuda_pools *self) {
    thread_pool_free(self->packers);
    free(self->record);
    free(self->layers);
    free(self->items);
    free(self->slots);
    free(self->records);
}

/* ---- Slots ----------------------------------------------------------------------------------- */

static int32_t routed_count(const cuda_pools *self) {
    int32_t count = 0;
    for (int32_t i = 0; i < self->count; i++)
        count += self->items[i].routed;
    return count;
}

/* Shares about `routed` slots out, so that each pool holds the same part of its experts. But one of
 * few layers, as in a GGUF file of mixed formats, must hold a whole layer for a prompt to stream.
 */
static size_t carve_pools(cuda_pools *self, int32_t routed, uint8_t *memory) {
    carver space = {memory};
    for (int32_t i = 0; i < self->count; i++) {
        cuda_pool *pool = &self->items[i];
        const op *source = self->store->layers[pool->layer].source;
        int64_t part = (int64_t)routed * pool->routed / MAX(routed_count(self), 1);
        part = MAX(part, MIN(self->layers[pool->layer].count, routed / self->count));
        self->slots[i] = pool->shared + (int32_t)MAX(part, 1);
        for (int index = 0; index < 2; index++) {
            pool->matrices[index] = sections_plan_of(source, index).matrix;
            pool->matrices[index].members = self->slots[i];
            cuda_carve_matrix(&space, source, &pool->matrices[index]);
        }
    }
    return space.bytes;
}

uint64_t cuda_pools_least_bytes(cuda_pools *self) {
    return carve_pools(self, 0, NULL);
}

static int32_t routed_that_fit(cuda_pools *self, uint64_t bytes) {
    int32_t fits = 0;
    for (int32_t beyond = routed_count(self) + 1; fits + 1 < beyond;) {
        int32_t middle = (fits + beyond) / 2;
        *(carve_pools(self, middle, NULL) <= bytes ? &fits : &beyond) = middle;
    }
    return fits;
}

static void describe_pool(card *gpu, cuda_pool *pool, const store_layer *layer) {
    pool->job = (cuda_unpacking){.record_bytes = layer->record_bytes};
    for (int32_t part = 0, strips = 0; part < EXPERT_PARTS; part++) {
        bool is_last = part == EXPERT_DOWN;
        const cpu_matrix *matrix = &layer->matrices[part];
        part_place place = sections_plan_of(layer->source, is_last).places[is_last ? 0 : part];
        const cuda_section *section = &pool->matrices[is_last].sections[place.section];
        cuda_repack *repacking = &pool->job.repackings[part];
        *repacking = cuda_repack_of(matrix->source, &pool->matrices[is_last], place);
        pool->job.parts[part] =
            (cuda_panels){repacking->format,        matrix->member_rows,   repacking->columns,
                          cpu_matrix_spans(matrix), matrix->panel_rows,    matrix->panel_bytes,
                          layer->panels_at[part],   layer->biases_at[part]};
        pool->job.first_strips[part] = place.first_row ? 0 : strips;
        strips += place.first_row ? 0 : DIV_UP(section->rows, TILE_ROWS);
        cuda_load_book(gpu, matrix->format.id, section);
    }
}

static void open_lane(card *gpu, cuda_lane *lane, size_t staging_bytes) {
    void *stream = NULL;
    CARD_CALL(gpu, cuStreamCreate, &stream, DRIVER_STREAM_NON_BLOCKING);
    card_hold(gpu, stream, gpu->driver.cuStreamDestroy);
    CARD_CALL(gpu, cuEventCreate, &lane->done, DRIVER_EVENT_UNTIMED | DRIVER_EVENT_BLOCKING);
    card_hold(gpu, lane->done, gpu->driver.cuEventDestroy);
    lane->staged = card_memory(gpu, staging_bytes, "staging");
    lane->card = *gpu;
    lane->card.stream = stream;
    lane->card.overlapping = false;
}

/* Whatever the system will not pin is copied all the same, only more slowly. */
static void pin_records(cuda_pools *self, card *gpu) {
    const expert_store *store = self->store;
    for (int32_t i = 0; !store->is_mapped && i < store->layer_count && card_ok(gpu); i++) {
        const store_layer *layer = &store->layers[i];
        if (gpu->driver.cuMemHostRegister(layer->records, layer->bytes, 0))
            break;
        card_hold(gpu, layer->records, gpu->driver.cuMemHostUnregister);
        if (gpu->driver.cuMemHostGetDevicePointer(&self->records[i], layer->records, 0))
            self->records[i] = NULL;
    }
}

void cuda_pools_take(cuda_pools *self, cuda *device) {
    card *gpu = &device->card;
    const expert_store *store = self->store;
    int32_t routed = routed_that_fit(self, device->base.expert_cache_bytes);
    size_t bytes = device->base.expert_cache_bytes = carve_pools(self, routed, NULL);
    carve_pools(self, routed, card_zeros(gpu, bytes, "experts"));
    for (int32_t i = 0; i < self->count; i++)
        describe_pool(gpu, &self->items[i], &store->layers[self->items[i].layer]);
    for (int32_t layer = 0; layer < store->layer_count; layer++)
        for (int index = 0; index < 2; index++) {
            const op *source = store->layers[layer].source;
            cuda_matrix *matrix = &device->constants[source - device->code->ops].matrices[index];
            *matrix = self->items[self->layers[layer].pool].matrices[index];
            matrix->members = router_experts(&source->experts.router);
        }
    pin_records(self, gpu);
    for (int32_t lane = 0; lane < MOVER_LANES; lane++)
        open_lane(gpu, &self->lanes[lane], self->staging_bytes);
    CARD_CALL(gpu, cuStreamSynchronize, gpu->stream);
    if (!store->is_mapped || !card_ok(gpu))
        return;
    if ((self->record = mem_array(self->staging_bytes, 1)) || error_memory(&gpu->failure))
        self->packers = thread_pool_new(DIV_UP(store->threads, 2), &gpu->failure);
}

/* ---- Carrying -------------------------------------------------------------------------------- */

/* A copy from memory that is not pinned has read it by the time that the call returns. */
static int32_t start_carrying(void *base, int32_t number, const expert_move *moves, int32_t most) {
    cuda_pools *self = base;
    cuda_lane *lane = &self->lanes[number];
    card *gpu = &lane->card;
    int32_t pool = self->layers[moves->layer].pool, count = 0;
    cuda_unpacking job = self->items[pool].job;
    job.records = lane->staged;
    most = MIN(most, (int32_t)MIN(self->staging_bytes / job.record_bytes, MOVER_MOST_MOVES));
    card_enter(gpu);
    for (; count < most && self->layers[moves[count].layer].pool == pool; count++) {
        const uint8_t *record = expert_store_record(
            self->store, moves[count].layer, moves[count].expert, self->packers, self->record);
        CARD_CALL(gpu, cuMemcpyHtoDAsync, lane->staged + (size_t)count * job.record_bytes, record,
                  job.record_bytes, gpu->stream);
        job.slots[count] = moves[count].slot;
    }
    int32_t strips =
        job.first_strips[EXPERT_DOWN] + DIV_UP(job.parts[EXPERT_DOWN].member_rows, TILE_ROWS);
    card_launch(gpu, card_find(gpu, "unpack_experts"),
                (card_grid){strips, UNPACK_THREADS, .rows = count}, &job);
    CARD_CALL(gpu, cuEventRecord, lane->done, gpu->stream);
    card_leave(gpu, NULL);
    return count;
}

static bool finish_carrying(void *base, int32_t number, ingle_error *error) {
    cuda_lane *lane = &((cuda_pools *)base)->lanes[number];
    card_enter(&lane->card);
    CARD_CALL(&lane->card, cuEventSynchronize, lane->done);
    return card_leave(&lane->card, error);
}

expert_carrier cuda_pools_carrier(cuda_pools *self) {
    return (expert_carrier){start_carrying, finish_carrying, self};
}
