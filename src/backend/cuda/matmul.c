/* Matmuls: which kernel runs one, and how its work is cut up. */
#include "backend/cuda/device.h"

#include "base/memory.h"

#include <math.h>

enum {
    BLOCK_ROWS = BLOCK_TILES * TILE_ROWS,
    LEAST_TILE_TOKENS = 16,
    MOST_TILE_TOKENS = 256,
    MAX_SPLITS = 16,
    LEAST_STAGES = 3,
    MOST_STAGE_DEPTH = 4, /* deep stages need fewer bulk copies, whose number is the limit */
    PARTIAL_BYTES = TILE_ROWS * STREAM_TOKENS * sizeof(float),
};

/* A kernel that starts early may get two blocks on one multiprocessor, and then takes twice as
 * long. No two fit if each asks for this much shared memory, though another kernel's block does. */
static int32_t spread_out(const card *gpu, int32_t shared_bytes) {
    return MAX(shared_bytes, gpu->shared_bytes / 2);
}

bool cuda_stream_grid(const card *gpu, const cuda_matmul *job, int32_t pairs, card_grid *grid) {
    const cuda_matrix *matrix = &job->matrix;
    int32_t rows = DIV_UP(matrix->rows, TILE_ROWS);
    int32_t ring_tiles = STREAM_RING_BATCHES(matrix->bits) * STREAM_BATCH_TILES(matrix->bits);
    for (int32_t warps = STREAM_MAX_THREADS / 32; warps >= 4; warps /= 2) {
        /* Each pair of a block's rows needs a thread. */
        int32_t most_rows = warps * 32 / (TILE_ROWS / 2);
        int32_t blocks = ROUND_UP(DIV_UP(rows, most_rows) * pairs, gpu->multiprocessors);
        int32_t bytes = warps * ring_tiles * matrix->tile_bytes +
                        matrix->depth * job->tokens * PACKED_ROW_BYTES +
                        (DIV_UP(rows, blocks / pairs) + warps) * PARTIAL_BYTES;
        *grid = (card_grid){blocks, warps * 32, bytes};
        if (bytes <= card_shared_bytes(gpu, 1))
            return true;
    }
    return false;
}

/* A kernel that follows one that is spread out finds one place free on each multiprocessor. So it
 * need not be spread out itself, and can start early. */
void cuda_stream_launch(card *gpu, void *kernel, card_grid grid, const void *job) {
    bool spreads = !gpu->even;
    if (spreads)
        grid.shared_bytes = spread_out(gpu, grid.shared_bytes);
    card_launch(gpu, kernel, grid, job);
    gpu->even = spreads;
}

typedef struct tiling {
    void *kernel;
    int32_t tokens;
    int32_t splits;
    int32_t tasks;
    double cycles;
} tiling;

/* A rough count of the busiest multiprocessor's cycles, good only for comparing. */
static double estimate_cycles(const card *gpu, const cuda_matrix *matrix, tiling cut) {
    double arithmetic = (gpu->hopper ? 4.0 : 8.0) * cut.tokens + 100;
    double column = fmax(arithmetic, BLOCK_TILES * matrix->tile_bytes / 16.0);
    int32_t task_depth = DIV_UP(matrix->depth, cut.splits);
    int32_t turns = DIV_UP(cut.tasks, gpu->multiprocessors);
    double task = task_depth * column + 500 + 10.0 * cut.tokens;
    double join = cut.splits > 1 ? 2500 + 12.0 * cut.tokens * cut.splits : 0;
    return turns * task + join;
}

static void *find_tiled(const card *gpu, const cuda_matrix *matrix, int32_t tokens) {
    return card_find(gpu, "%smatmul_%d_%d", gpu->hopper ? "hopper_" : "", matrix->format, tokens);
}

static tiling choose_tiling(const card *gpu, const cuda_matmul *job) {
    const cuda_matrix *matrix = &job->matrix;
    tiling best = {.cycles = INFINITY};
    for (tiling cut = {.tokens = LEAST_TILE_TOKENS}; cut.tokens <= MOST_TILE_TOKENS;
         cut.tokens *= 2) {
        cut.kernel = find_tiled(gpu, matrix, cut.tokens);
        int32_t places = DIV_UP(matrix->rows, BLOCK_ROWS) * DIV_UP(job->tokens, cut.tokens);
        size_t split_bytes = (size_t)places * BLOCK_ROWS * (size_t)cut.tokens * sizeof(float);
        int32_t most = MIN(MIN(matrix->depth, MAX_SPLITS), (int32_t)(PARTIALS_BYTES / split_bytes));
        for (cut.splits = 1; cut.kernel && cut.splits <= MAX(most, 1); cut.splits++) {
            cut.tasks = places * cut.splits;
            cut.cycles = estimate_cycles(gpu, matrix, cut);
            if (cut.cycles < best.cycles)
                best = cut;
        }
    }
    return best;
}

static void multiply_tiles(card *gpu, cuda_matmul job, tiling cut) {
    int32_t column_bytes = cut.tokens * PACKED_ROW_BYTES + BLOCK_TILES * job.matrix.tile_bytes;
    card_grid grid = {cut.tasks, PORTABLE_THREADS, PORTABLE_STAGES * column_bytes};
    job.splits = cut.splits;
    if (gpu->hopper) {
        int32_t blocks = HOPPER_BLOCKS(cut.tokens);
        int32_t columns = (card_shared_bytes(gpu, blocks) - SWIZZLE_BYTES) / column_bytes;
        job.stage_depth = MAX(MIN(columns / LEAST_STAGES, MOST_STAGE_DEPTH), 1);
        job.stages = MIN(columns / job.stage_depth, HOPPER_MAX_STAGES);
        grid =
            (card_grid){MIN(cut.tasks, blocks * gpu->multiprocessors), HOPPER_THREADS(cut.tokens),
                        job.stages * job.stage_depth * column_bytes + SWIZZLE_BYTES};
        if (cut.tasks <= gpu->multiprocessors)
            grid.shared_bytes = spread_out(gpu, grid.shared_bytes);
    }
    card_launch(gpu, cut.kernel, grid, &job);
}

int32_t cuda_run_tokens(const card *gpu, const cuda_matrix *first, const cuda_matrix *second,
                        int32_t tokens) {
    int32_t best = LEAST_TILE_TOKENS;
    /* Members' counts vary, so up to half the widest size a run has room for more than the mean. */
    for (int32_t size = 2 * best; size <= MOST_TILE_TOKENS; size *= 2)
        if (find_tiled(gpu, first, size) && find_tiled(gpu, second, size) &&
            (size == MOST_TILE_TOKENS ? tokens >= 2 * size : 4 * best < 5 * tokens))
            best = size;
    return best;
}

void cuda_multiply_runs(card *gpu, cuda_matmul job, int32_t run_tokens, int32_t most_runs) {
    multiply_tiles(gpu, job,
                   (tiling){find_tiled(gpu, &job.matrix, run_tokens), run_tokens, 1,
                            most_runs * DIV_UP(job.matrix.rows, BLOCK_ROWS)});
}

void cuda_matmul_encode(cuda *device, const stage *matmul, const cuda_shape *shape) {
    static const cuda_epilogue epilogues[] = {[MATMUL_STORE] = EPILOGUE_STORE,
                                              [MATMUL_ADD] = EPILOGUE_ADD,
                                              [MATMUL_SWIGLU] = EPILOGUE_SWIGLU};
    card *gpu = &device->card;
    const op *source = matmul->source;
    cuda_matmul job = {
        .matrix = cuda_constants_of(device, source).matrices[0],
        .input = cuda_view(device, stage_input(matmul), shape, matmul->packed_input),
        .norm = cuda_constants_of(device, matmul->norm).norm,
        .output = cuda_view(device, source->output, shape, matmul->packs_output),
        .epilogue = epilogues[source->matmul.epilogue],
        .gate = gpu_gate_of(source->matmul.gate),
        .tokens = cuda_row_count(device, source->output, shape),
        .partials = device->partials,
        .arrivals = device->arrivals,
    };
    card_grid grid;
    if (!job.tokens)
        return;
    if (job.tokens <= STREAM_TOKENS && cuda_stream_grid(gpu, &job, 1, &grid)) {
        cuda_stream_launch(gpu, card_find(gpu, "stream_%d", job.matrix.format), grid, &job);
        return;
    }
    if (!job.input.packed) {
        cuda_rows packed = {device->packed, ROUND_UP(job.tokens, 8), job.input.width, true};
        cuda_row_job pack = {.input = job.input, .output = packed, .norm = job.norm};
        card_launch(gpu, card_find(gpu, "pack"), (card_grid){job.tokens, ROW_THREADS}, &pack);
        job.input = packed;
    }
    multiply_tiles(gpu, job, choose_tiling(gpu, &job));
}
