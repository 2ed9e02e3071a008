/* Brings weights to the card. Threads copy rows into one pinned buffer while the card takes the
 * other and repacks it. */
#include "backend/cuda/device.h"

#include "backend/cuda/sections.h"
#include "base/memory.h"
#include "base/thread_pool.h"

/* A transposed weight is read in runs of as many rows as a task has. */
enum { STAGING_BYTES = 32 << 20, TASK_ROWS = 32 };

static sections_plan plan_of(const cuda *device, const op *source, int index) {
    bool stays = (source->kind == OP_EMBED && source->embed.table == device->host_table) ||
                 (source->kind == OP_EXPERTS && device->base.offloads_experts);
    return stays ? (sections_plan){0} : sections_plan_of(source, index);
}

/* The op that loads the same matrix earlier, as an embedding does for a tied head; or NULL. */
static const op *earlier_twin(const cuda *device, const op *source, const sections_plan *plan) {
    const matmul_part *part = plan->parts.parts;
    if (plan->parts.part_count != 1 || plan->matrix.members != 1 || part->bias ||
        part->matrix == device->host_table)
        return NULL;
    for (const op *other = device->code->ops; other < source; other++) {
        const matmul_part *first = other->matmul.parts;
        bool is_drafters = source->kind == OP_MATMUL && source->part != PART_MODEL;
        if (other->kind == OP_EMBED
                ? other->embed.table == part->matrix
                : is_drafters && other->kind == OP_MATMUL && other->matmul.part_count == 1 &&
                      !first->bias && first->matrix == part->matrix)
            return other;
    }
    return NULL;
}

typedef struct weights_room {
    carver space;
    size_t book_ends[TILE_FORMAT_COUNT]; /* where each format's one codebook does; 0 until carved */
} weights_room;

static uint8_t *carve_book(weights_room *room, const cuda_section *section) {
    size_t *end = &room->book_ends[section->format_number];
    size_t bytes = (size_t)section->book_bytes;
    if (!*end) {
        carve(&room->space, bytes);
        *end = room->space.bytes;
    }
    return room->space.memory ? room->space.memory + *end - bytes : NULL;
}

/* Gives a matrix its arrays. Kernels read a little past the end of the units. */
static void carve_matrix(weights_room *room, const op *source, cuda_matrix *matrix) {
    carver *space = &room->space;
    for (int32_t i = 0; i < matrix->section_count; i++) {
        cuda_section *section = &matrix->sections[i];
        tile_format format = section->format;
        size_t rows =
            (size_t)row_blocks(section->rows) * BLOCK_TILES * TILE_ROWS * (size_t)matrix->members;
        size_t tiles = rows / TILE_ROWS * (size_t)matrix->depth;
        section->tiles = carve(space, tiles * (size_t)section->tile_bytes);
        section->units = carve(space, tiles / SUPER_TILES * (size_t)section->unit_bytes);
        section->factors = carve(space, rows * 2 * sizeof(float));
        section->book = carve_book(room, section);
        if (source->kind == OP_EMBED &&
            (format.scaling == SCALING_BIASED || format.scaling == SCALING_CENTERED))
            matrix->table_biases =
                carve(space, tiles * TILE_ROWS * (size_t)section->headers * sizeof(float));
    }
}

void cuda_carve_matrix(carver *space, const op *source, cuda_matrix *matrix) {
    weights_room room = {*space};
    carve_matrix(&room, source, matrix);
    *space = room.space;
}

/* ---- Rows on their way ----------------------------------------------------------------------- */

static bool is_book(const weight *matrix) {
    return format_table[matrix->format.id].codes == CODES_BOOK;
}

size_t cuda_staged_row_bytes(const weight *matrix) {
    size_t bytes = is_book(matrix) ? (size_t)matrix->columns * sizeof(float)
                                   : weight_bytes(matrix) / (uint64_t)matrix->rows;
    return ROUND_UP(sizeof(float) + bytes, 16);
}

/* Returns where the rest of the row goes. */
static void *stage_bias(matmul_part part, int32_t row, void *target) {
    *(float *)target = part.bias ? part.bias[row] : 0;
    return (float *)target + 1;
}

void cuda_stage_row(matmul_part part, int32_t row, void *scratch, uint8_t *target) {
    const weight *matrix = part.matrix;
    target = stage_bias(part, row, target);
    if (is_book(matrix)) {
        weight_read_floats(matrix, row, scratch, (void *)target);
        return;
    }
    row_sizes sizes = weight_row_sizes(matrix);
    weight_row found = weight_read_row(matrix, row, scratch);
    if (sizes.scales)
        memcpy(target, found.scales, sizes.scales);
    if (sizes.biases)
        memcpy(target + sizes.scales, found.biases, sizes.biases);
    memcpy(target + sizes.scales + sizes.biases, found.values, sizes.values);
}

/* A section that keeps a codebook takes its rows so. */
static void stage_fields(matmul_part part, int32_t row, void *scratch, uint8_t *target) {
    format_id id = part.matrix->format.id;
    codebook_fields *fields = stage_bias(part, row, target);
    const uint8_t *block = weight_read_row(part.matrix, row, scratch).values;
    for (int32_t i = 0; i < part.matrix->columns / SUPER_COLUMNS;
         i++, block += format_table[id].block_bytes)
        codebook_split(id, block, &fields[i]);
}

/* ---- Sizes ----------------------------------------------------------------------------------- */

typedef struct weights_size {
    uint64_t stored;
    weights_room loaded;
    size_t widest; /* a row in staging, or the scratch for reading one */
} weights_size;

static void measure_matrix(const op *source, sections_plan *plan, weights_size *size) {
    carve_matrix(&size->loaded, source, &plan->matrix);
    for (int32_t i = 0; i < plan->parts.part_count; i++) {
        const weight *part = plan->parts.parts[i].matrix;
        size->stored += weight_bytes(part);
        size->widest =
            MAX(size->widest, MAX(cuda_staged_row_bytes(part), weight_scratch_bytes(part)));
    }
}

static weights_size measure(const cuda *device) {
    const program *code = device->code;
    weights_size size = {0};
    for (const op *source = code->ops; source < code->ops + code->op_count; source++)
        for (int index = 0; index < 2; index++) {
            sections_plan plan = plan_of(device, source, index);
            if (!earlier_twin(device, source, &plan))
                measure_matrix(source, &plan, &size);
        }
    return size;
}

uint64_t cuda_weights_overhead(const cuda *device) {
    weights_size size = measure(device);
    return size.loaded.space.bytes > size.stored ? size.loaded.space.bytes - size.stored : 0;
}

/* ---- Loading --------------------------------------------------------------------------------- */

typedef struct loader {
    card *card;
    thread_pool *workers;
    uint8_t *scratch; /* the host's: [thread][scratch_bytes] */
    size_t scratch_bytes;
    size_t staging_bytes;
    uint8_t *pinned[2];
    void *taken[2]; /* events: the card has read the buffer */
    int32_t turn;
    uint8_t *staged;

    /* The rows being copied */
    matmul_part part;
    cuda_repack job;
} loader;

/* The pinned buffer to fill next, once the card has read it. */
static void *take_turn(loader *self) {
    self->turn ^= 1;
    CARD_CALL(self->card, cuEventSynchronize, self->taken[self->turn]);
    return self->pinned[self->turn];
}

static void send(loader *self, void *target, size_t bytes) {
    card *gpu = self->card;
    CARD_CALL(gpu, cuMemcpyHtoDAsync, target, self->pinned[self->turn], bytes, gpu->stream);
    CARD_CALL(gpu, cuEventRecord, self->taken[self->turn], gpu->stream);
}

static void stage_rows(void *context, int32_t task, int32_t thread) {
    const loader *self = context;
    const cuda_repack *job = &self->job;
    for (int32_t i = task * TASK_ROWS; i < MIN((task + 1) * TASK_ROWS, job->count); i++)
        (job->format.codes == CODES_BOOK ? stage_fields : cuda_stage_row)(
            self->part, job->first_row + i, self->scratch + (size_t)thread * self->scratch_bytes,
            self->pinned[self->turn] + (size_t)i * (size_t)job->row_bytes);
}

void cuda_load_book(card *gpu, format_id id, const cuda_section *section) {
    uint16_t levels[8 << 11]; /* IQ1's, the largest. The copy reads them before it returns */
    size_t bytes = (size_t)section->book_bytes;
    if (!bytes)
        return;
    const int8_t *entries = codebook_entries(id);
    for (size_t i = 0; i < bytes / sizeof *levels; i++)
        levels[i] = float_to_f16((float)entries[i] / BOOK_LEVEL_UNITS);
    CARD_CALL(gpu, cuMemcpyHtoDAsync, section->book, levels, bytes, gpu->stream);
}

cuda_repack cuda_repack_of(const weight *matrix, const cuda_matrix *target, part_place place) {
    cuda_repack job = {.target = *target,
                       .section = place.section,
                       .format = cuda_format_of(matrix->format),
                       .row_bytes = (int32_t)cuda_staged_row_bytes(matrix),
                       .columns = matrix->columns,
                       .member_rows = matrix->rows / target->members,
                       .target_row = place.first_row,
                       .row_step = place.row_step};
    if (has_book(target->sections[place.section].format)) {
        size_t bytes = (size_t)matrix->columns / SUPER_COLUMNS * sizeof(codebook_fields);
        job.row_bytes = (int32_t)ROUND_UP(sizeof(float) + bytes, 16);
        job.format = (cuda_format){.group = matrix->format.group,
                                   .codes = CODES_BOOK,
                                   .book_factor = codebook_factor(matrix->format.id)};
    }
    return job;
}

static void load_part(loader *self, matmul_part part, const cuda_matrix *target, part_place place) {
    card *gpu = self->card;
    const weight *matrix = part.matrix;
    cuda_repack *job = &self->job;
    self->part = part;
    *job = cuda_repack_of(matrix, target, place);
    job->rows = self->staged;
    cuda_load_book(gpu, matrix->format.id, &target->sections[place.section]);
    int32_t most = (int32_t)(self->staging_bytes / (size_t)job->row_bytes);
    most -= most > TASK_ROWS ? most % TASK_ROWS : 0;
    for (; job->first_row < matrix->rows && card_ok(gpu); job->first_row += job->count) {
        job->count = MIN(matrix->rows - job->first_row, most);
        take_turn(self);
        thread_pool_for(self->workers, DIV_UP(job->count, TASK_ROWS), stage_rows, self);
        send(self, self->staged, (size_t)job->count * (size_t)job->row_bytes);
        card_grid grid = {DIV_UP(job->count, ROW_THREADS / 32), ROW_THREADS};
        card_order_next(gpu);
        card_launch(gpu, card_find(gpu, "repack"), grid, job);
        weight_forget_rows(matrix, job->first_row, job->count);
    }
}

static void load_all(cuda *device, loader *self, weights_room room) {
    const program *code = device->code;
    for (size_t i = 0; i < code->op_count && card_ok(self->card); i++)
        for (int index = 0; index < 2; index++) {
            sections_plan plan = plan_of(device, &code->ops[i], index);
            const op *twin = earlier_twin(device, &code->ops[i], &plan);
            cuda_matrix *matrix = &device->constants[i].matrices[index];
            *matrix = twin ? cuda_constants_of(device, twin).matrices[0] : plan.matrix;
            if (twin)
                continue;
            carve_matrix(&room, &code->ops[i], matrix);
            for (int32_t part = 0; part < plan.parts.part_count; part++)
                load_part(self, plan.parts.parts[part], matrix, plan.places[part]);
        }
}

void cuda_weights_load(cuda *device) {
    card *gpu = &device->card;
    weights_size size = measure(device);
    uint8_t *memory = card_zeros(gpu, size.loaded.space.bytes, "weights");
    loader self = {.card = gpu,
                   .scratch_bytes = ROUND_UP(size.widest, CARD_ALIGNMENT),
                   .staging_bytes = MAX(MIN(size.stored, STAGING_BYTES), size.widest)};
    self.staged = card_memory(gpu, self.staging_bytes, "staging");
    for (int i = 0; i < 2; i++) {
        self.pinned[i] = card_pinned(gpu, self.staging_bytes);
        self.taken[i] = card_event(gpu);
    }
    self.scratch = mem_array((size_t)device->threads, self.scratch_bytes);
    if (card_ok(gpu) && (self.scratch || error_memory(&gpu->failure)) &&
        (self.workers = thread_pool_new(device->threads, &gpu->failure)))
        load_all(device, &self, (weights_room){{memory}});
    CARD_CALL(gpu, cuStreamSynchronize, gpu->stream);
    thread_pool_free(self.workers);
    free(self.scratch);
    void *held[] = {self.staged, self.pinned[0], self.pinned[1], self.taken[0], self.taken[1]};
    for (size_t i = 0; i < COUNT_OF(held); i++)
        card_release(gpu, held[i]);
}
