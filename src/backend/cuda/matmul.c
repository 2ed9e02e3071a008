/* Matmuls: which kernel runs one, and how its work is cut up. */
#include "backend/cuda/device.h"

#include "backend/cuda/fp8.h"
#include "base/memory.h"

#include <math.h>
#include <stdio.h>

enum {
    BLOCK_ROWS = BLOCK_TILES * TILE_ROWS,
    LEAST_TILE_TOKENS = 16,
    MOST_TILE_TOKENS = 256,
    MAX_SPLITS = 16,
    LEAST_STAGES = 3,
    MOST_STAGE_DEPTH = 4, /* deep stages need fewer bulk copies, whose number is the limit */
};

void *cuda_find_kernel(const card *gpu, const char *name, const cuda_matrix *matrix) {
#define SET_ROW(set) {#set, SET_##set},
    static const struct {
        const char *name;
        uint32_t formats;
    } sets[] = {FOR_EACH_SMALL_SET(SET_ROW) SET_ROW(all)};
    uint32_t formats = 0;
    for (int32_t i = 0; i < matrix->section_count; i++)
        formats |= 1u << matrix->sections[i].format_number;
    void *kernel = NULL;
    for (size_t i = 0; i < COUNT_OF(sets) && !kernel; i++)
        if (!(formats & ~sets[i].formats))
            kernel = card_find(gpu, "%s_%s", name, sets[i].name);
    return kernel;
}

/* A kernel that starts early may get two blocks on one multiprocessor, and then takes twice as
 * long. No two fit if each asks for this much shared memory, though another kernel's block does. */
int32_t cuda_spread_out(const card *gpu, int32_t shared_bytes) {
    return MAX(shared_bytes, gpu->shared_bytes / 2);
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
    double column = fmax(arithmetic, BLOCK_TILES * matrix->sections[0].tile_bytes / 16.0);
    int32_t task_depth = DIV_UP(matrix->depth, cut.splits);
    int32_t turns = DIV_UP(cut.tasks, gpu->multiprocessors);
    double task = task_depth * column + 500 + 10.0 * cut.tokens;
    double join = cut.splits > 1 ? 2500 + 12.0 * cut.tokens * cut.splits : 0;
    return turns * task + join;
}

static void *find_tiled(const card *gpu, const cuda_matrix *matrix, int32_t tokens) {
    char name[32];
    snprintf(name, sizeof name, "%smatmul_%d", gpu->hopper ? "hopper_" : "", tokens);
    return cuda_find_kernel(gpu, name, matrix);
}

static tiling choose_tiling(const card *gpu, const cuda_matmul *job) {
    const cuda_matrix *matrix = &job->matrix;
    tiling best = {.cycles = INFINITY};
    for (tiling cut = {.tokens = LEAST_TILE_TOKENS}; cut.tokens <= MOST_TILE_TOKENS;
         cut.tokens *= 2) {
        cut.kernel = find_tiled(gpu, matrix, cut.tokens);
        int32_t places = matrix->blocks * DIV_UP(job->tokens, cut.tokens);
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
    int32_t input_bytes = cut.tokens * PACKED_ROW_BYTES, most_book_bytes = 0;
    card_grid grid = {cut.tasks, PORTABLE_THREADS};
    for (int32_t i = 0; i < job.matrix.section_count; i++) {
        const cuda_section *section = &job.matrix.sections[i];
        int32_t stage_bytes = input_bytes + BLOCK_TILES * section->tile_bytes;
        grid.shared_bytes =
            MAX(grid.shared_bytes, PORTABLE_STAGES * stage_bytes + section->book_bytes);
        most_book_bytes = MAX(most_book_bytes, section->book_bytes);
        job.most_tile_bytes = MAX(job.most_tile_bytes, section->tile_bytes);
    }
    job.splits = cut.splits;
    if (gpu->hopper) {
        int32_t blocks = HOPPER_BLOCKS(cut.tokens), other_bytes = SWIZZLE_BYTES + most_book_bytes;
        int32_t column_bytes = input_bytes + BLOCK_TILES * job.most_tile_bytes;
        int32_t columns = (card_shared_bytes(gpu, blocks) - other_bytes) / column_bytes;
        job.stage_depth = MAX(MIN(columns / LEAST_STAGES, MOST_STAGE_DEPTH), 1);
        job.stages = MIN(columns / job.stage_depth, HOPPER_MAX_STAGES);
        grid =
            (card_grid){MIN(cut.tasks, blocks * gpu->multiprocessors), HOPPER_THREADS(cut.tokens),
                        job.stages * job.stage_depth * column_bytes + other_bytes};
        if (cut.tasks <= gpu->multiprocessors)
            grid.shared_bytes = cuda_spread_out(gpu, grid.shared_bytes);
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
                            most_runs * job.matrix.blocks});
}

cuda_gating cuda_defer_gates(cuda_matmul *job, float *room) {
    if (job->epilogue != EPILOGUE_SWIGLU || job->matrix.section_count == 1)
        return (cuda_gating){0};
    const cuda_section *values = &job->matrix.sections[1];
    int32_t pitch = 2 * values->first_row;
    cuda_gating rest = {
        {room, pitch, values->rows}, room + values->first_row, job->output, 1, job->gate};
    job->epilogue = EPILOGUE_STORE;
    job->output = (cuda_rows){room, pitch, pitch};
    return rest;
}

void cuda_apply_gates(card *gpu, cuda_gating job, int32_t rows) {
    if (job.values)
        card_launch(
            gpu, card_find(gpu, "gate_apart"),
            (card_grid){rows, ROW_THREADS, .rows = DIV_UP(job.output.width, 4 * ROW_THREADS)},
            &job);
}

static void multiply(cuda *device, cuda_matmul job) {
    card *gpu = &device->card;
    if (!job.input.packed) {
        cuda_rows packed = {device->packed, ROUND_UP(job.tokens, 8), job.input.width, true};
        cuda_row_job pack = {.input = job.input, .output = packed, .norm = job.norm};
        card_launch(gpu, card_find(gpu, "pack"), (card_grid){job.tokens, ROW_THREADS}, &pack);
        job.input = packed;
    }
    multiply_tiles(gpu, job, choose_tiling(gpu, &job));
}

void cuda_matmul_encode(cuda *device, const stage *matmul, const cuda_shape *shape) {
    static const cuda_epilogue epilogues[] = {[MATMUL_STORE] = EPILOGUE_STORE,
                                              [MATMUL_ADD] = EPILOGUE_ADD,
                                              [MATMUL_SWIGLU] = EPILOGUE_SWIGLU};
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
    int32_t gated = source->matmul.epilogue == MATMUL_SWIGLU ? 2 : 1;
    double flops = 2.0 * job.tokens * source->input.width * source->output.width * gated;
    if (!job.tokens || !cuda_make_way(device, flops))
        return;
    cuda_gating rest = cuda_defer_gates(&job, device->prepared);
    if (!cuda_stream_matmul(device, &job))
        if (!cuda_fp8_multiply(device, source, job))
            multiply(device, job);
    cuda_apply_gates(&device->card, rest, job.tokens);
}
