/* Brings weights to the card. Threads copy rows into one pinned buffer while the card takes the
 * other and repacks it. The parts of a matmul become one matrix, in a format that holds them all.
 */
#include "backend/cuda/device.h"

#include "base/memory.h"
#include "base/thread_pool.h"

enum { STAGING_BYTES = 32 << 20, TASK_ROWS = 16, ALIGNMENT = 256 };

/* What goes into one of an op's matrices. It has no parts if the op has no such matrix. */
typedef struct recipe {
    op_matmul parts;
    int32_t members;
} recipe;

static recipe recipe_of(const cuda *device, const op *source, int index) {
    const matmul_part *experts = source->experts.parts;
    if (source->kind == OP_EXPERTS)
        return (recipe){
            index ? (op_matmul){{experts[EXPERT_DOWN]}, 1}
                  : (op_matmul){{experts[EXPERT_GATE], experts[EXPERT_UP]}, 2, MATMUL_SWIGLU},
            router_experts(&source->experts.router)};
    if (index == 0 && source->kind == OP_MATMUL)
        return (recipe){source->matmul, 1};
    if (index == 0 && source->kind == OP_HEADS)
        return (recipe){{{{source->heads.matrix}}, 1}, source->heads.heads};
    if (index == 0 && source->kind == OP_EMBED && source->embed.table != device->host_table)
        return (recipe){{{{source->embed.table}}, 1}, 1};
    return (recipe){0};
}

/* The op that loads the same matrix earlier, as an embedding does for a tied head; or NULL. */
static const op *earlier_twin(const cuda *device, const op *source, const recipe *wanted) {
    const matmul_part *part = wanted->parts.parts;
    if (wanted->parts.part_count != 1 || wanted->members != 1 || part->bias ||
        part->matrix == device->host_table)
        return NULL;
    for (const op *other = device->code->ops; other < source; other++)
        if (other->kind == OP_EMBED && other->embed.table == part->matrix)
            return other;
    return NULL;
}

/* Small floats can share a matrix with their own kind alone; any other mixture becomes f16. */
static int32_t common_format(const op_matmul *parts) {
    int32_t common = 0;
    for (int32_t i = 0; i < parts->part_count; i++) {
        cuda_format format = cuda_format_of(parts->parts[i].matrix->format);
        int32_t own = format.bits ? format.bits + (format.mode ? FLOAT_CODES : 0) : 16;
        if (common && own != common && MAX(own, common) > FLOAT_CODES)
            return 16;
        common = MAX(common, own);
    }
    return common;
}

static cuda_matrix lay_out(const recipe *wanted) {
    const op_matmul *parts = &wanted->parts;
    cuda_matrix matrix = {.members = wanted->members,
                          .depth = DIV_UP(parts->parts[0].matrix->columns, TILE_COLUMNS),
                          .format = common_format(parts)};
    matrix.bits = matrix.format % FLOAT_CODES;
    int32_t header_columns = matrix.format > FLOAT_CODES ? TILE_COLUMNS / 2 : TILE_COLUMNS;
    for (int32_t i = 0; i < parts->part_count; i++) {
        const weight *part = parts->parts[i].matrix;
        matrix.rows += part->rows / wanted->members;
        matrix.headers = MAX(matrix.headers, part->format.group < header_columns ? 2 : 1);
    }
    if (matrix.bits == 16)
        matrix.headers = 0;
    matrix.tile_bytes =
        TILE_ROWS * TILE_COLUMNS * matrix.bits / 8 + matrix.headers * TILE_HEADER_BYTES;
    return matrix;
}

static size_t padded_rows(const cuda_matrix *matrix) {
    return ROUND_UP((size_t)matrix->rows, (size_t)BLOCK_TILES * TILE_ROWS) *
           (size_t)matrix->members;
}

static size_t tiles_bytes(const cuda_matrix *matrix) {
    return padded_rows(matrix) / TILE_ROWS * (size_t)matrix->depth * (size_t)matrix->tile_bytes;
}

/* A multiple of ALIGNMENT. */
static size_t matrix_bytes(const cuda_matrix *matrix) {
    return tiles_bytes(matrix) + padded_rows(matrix) * 2 * sizeof(float);
}

/* Also one. */
static size_t table_bytes(const op *source, const cuda_matrix *matrix) {
    size_t count = padded_rows(matrix) * (size_t)(matrix->depth * matrix->headers);
    return source->kind == OP_EMBED && matrix->format < FLOAT_CODES
               ? count * sizeof *matrix->table_biases
               : 0;
}

typedef struct weights_size {
    uint64_t stored, loaded;
    size_t widest_row; /* in staging, or as scratch for reading it */
} weights_size;

size_t cuda_staged_row_bytes(const weight *matrix) {
    return ROUND_UP(sizeof(float) + weight_bytes(matrix) / (uint64_t)matrix->rows, 16);
}

void cuda_stage_row(matmul_part part, int32_t row, void *scratch, uint8_t *target) {
    const weight *matrix = part.matrix;
    row_sizes sizes = weight_row_sizes(matrix);
    weight_row found = weight_read_row(matrix, row, scratch);
    memcpy(target, &(float){part.bias ? part.bias[row] : 0}, sizeof(float));
    target += sizeof(float);
    if (sizes.scales)
        memcpy(target, found.scales, sizes.scales);
    if (sizes.biases)
        memcpy(target + sizes.scales, found.biases, sizes.biases);
    memcpy(target + sizes.scales + sizes.biases, found.values, sizes.values);
}

static void measure_matrix(const op *source, const recipe *wanted, weights_size *size) {
    cuda_matrix matrix = lay_out(wanted);
    size->loaded += matrix_bytes(&matrix) + table_bytes(source, &matrix);
    for (int32_t i = 0; i < wanted->parts.part_count; i++) {
        const weight *part = wanted->parts.parts[i].matrix;
        size->stored += weight_bytes(part);
        size->widest_row =
            MAX(size->widest_row, MAX(cuda_staged_row_bytes(part), weight_scratch_bytes(part)));
    }
}

static weights_size measure(const cuda *device) {
    const program *code = device->code;
    weights_size size = {0};
    for (const op *source = code->ops; source < code->ops + code->op_count; source++)
        for (int index = 0; index < 2; index++) {
            recipe wanted = recipe_of(device, source, index);
            if (wanted.parts.part_count && !earlier_twin(device, source, &wanted))
                measure_matrix(source, &wanted, &size);
        }
    return size;
}

uint64_t cuda_weights_overhead(const cuda *device) {
    weights_size size = measure(device);
    return size.loaded > size.stored ? size.loaded - size.stored : 0;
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
    int32_t first_row;
    int32_t row_count;
} loader;

static void stage_rows(void *context, int32_t task, int32_t thread) {
    const loader *self = context;
    size_t row_bytes = cuda_staged_row_bytes(self->part.matrix);
    for (int32_t i = task * TASK_ROWS; i < MIN((task + 1) * TASK_ROWS, self->row_count); i++)
        cuda_stage_row(self->part, self->first_row + i,
                       self->scratch + (size_t)thread * self->scratch_bytes,
                       self->pinned[self->turn] + (size_t)i * row_bytes);
}

static void load_part(loader *self, matmul_part part, cuda_repack job) {
    card *gpu = self->card;
    const weight *matrix = part.matrix;
    size_t row_bytes = cuda_staged_row_bytes(matrix);
    self->part = part;
    for (int32_t row = 0; row < matrix->rows && card_ok(gpu); row += job.count) {
        job.count = MIN(matrix->rows - row, (int32_t)(self->staging_bytes / row_bytes));
        self->first_row = job.first_row = row;
        self->row_count = job.count;
        self->turn ^= 1;
        CARD_CALL(gpu, cuEventSynchronize, self->taken[self->turn]);
        thread_pool_for(self->workers, DIV_UP(job.count, TASK_ROWS), stage_rows, self);
        CARD_CALL(gpu, cuMemcpyHtoDAsync, self->staged, self->pinned[self->turn],
                  (size_t)job.count * row_bytes, gpu->stream);
        CARD_CALL(gpu, cuEventRecord, self->taken[self->turn], gpu->stream);
        card_grid grid = {DIV_UP(job.count, ROW_THREADS / 32), ROW_THREADS};
        card_order_next(gpu);
        card_launch(gpu, card_find(gpu, "repack"), grid, &job);
        weight_forget_rows(matrix, row, job.count);
    }
}

static void load_matrix(loader *self, const op_matmul *parts, cuda_matrix matrix) {
    bool gated = parts->epilogue == MATMUL_SWIGLU;
    for (int32_t i = 0, first_row = 0; i < parts->part_count; i++) {
        const weight *part = parts->parts[i].matrix;
        load_part(self, parts->parts[i],
                  (cuda_repack){.target = matrix,
                                .rows = self->staged,
                                .format = cuda_format_of(part->format),
                                .row_bytes = (int32_t)cuda_staged_row_bytes(part),
                                .columns = part->columns,
                                .member_rows = part->rows / matrix.members,
                                .target_row = first_row,
                                .row_step = gated ? 2 : 1});
        first_row += gated ? 1 : part->rows;
    }
}

/* Returns where the next matrix goes. */
static uint8_t *place_matrix(const op *source, const recipe *wanted, cuda_matrix *matrix,
                             uint8_t *memory) {
    *matrix = lay_out(wanted);
    matrix->tiles = memory;
    matrix->factors = (float *)(memory + tiles_bytes(matrix));
    memory += matrix_bytes(matrix);
    matrix->table_biases = table_bytes(source, matrix) ? (float *)memory : NULL;
    return memory + table_bytes(source, matrix);
}

static void load_all(cuda *device, loader *self, uint8_t *memory) {
    const program *code = device->code;
    for (size_t i = 0; i < code->op_count && card_ok(self->card); i++)
        for (int index = 0; index < 2; index++) {
            recipe wanted = recipe_of(device, &code->ops[i], index);
            const op *twin = earlier_twin(device, &code->ops[i], &wanted);
            cuda_matrix *matrix = &device->constants[i].matrices[index];
            if (twin) {
                *matrix = cuda_constants_of(device, twin).matrices[0];
            } else if (wanted.parts.part_count) {
                memory = place_matrix(&code->ops[i], &wanted, matrix, memory);
                load_matrix(self, &wanted.parts, *matrix);
            }
        }
}

void cuda_weights_load(cuda *device) {
    card *gpu = &device->card;
    weights_size size = measure(device);
    uint8_t *memory = card_zeros(gpu, size.loaded, "weights");
    loader self = {.card = gpu,
                   .scratch_bytes = ROUND_UP(size.widest_row, ALIGNMENT),
                   .staging_bytes = MAX(MIN(size.stored, STAGING_BYTES), size.widest_row)};
    self.staged = card_memory(gpu, self.staging_bytes, "staging");
    for (int i = 0; i < 2; i++) {
        self.pinned[i] = card_pinned(gpu, self.staging_bytes);
        self.taken[i] = card_event(gpu);
    }
    self.scratch = mem_array((size_t)device->threads, self.scratch_bytes);
    if (card_ok(gpu) && (self.scratch || error_memory(&gpu->failure)) &&
        (self.workers = thread_pool_new(device->threads, &gpu->failure)))
        load_all(device, &self, memory);
    CARD_CALL(gpu, cuStreamSynchronize, gpu->stream);
    thread_pool_free(self.workers);
    free(self.scratch);
    void *held[] = {self.staged, self.pinned[0], self.pinned[1], self.taken[0], self.taken[1]};
    for (size_t i = 0; i < COUNT_OF(held); i++)
        card_release(gpu, held[i]);
}
