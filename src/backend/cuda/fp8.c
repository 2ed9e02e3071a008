#include "backend/cuda/fp8.h"

#include "backend/cuda/kernels/fp8_arguments.h"

#include <math.h>

/* With fewer tokens, reading the weights is the limit, and with shorter rows, launching. */
enum { LEAST_TOKENS = 65, LEAST_COLUMNS = 1024, BLOCK_ROWS = BLOCK_TILES * TILE_ROWS };

/* Marks a model that is not a dense decoder whose layers all attend. Whisper and text encoders
 * look tokens up, so is_encoder misses them. */
static bool is_unmeasured(const op *source) {
    return source->kind == OP_EXPERTS || source->kind == OP_DELTA_NET ||
           source->kind == OP_LAYER_NORM ||
           (source->kind == OP_ATTEND && source->attend.mask == MASK_SEQUENCE);
}

/* Rounding is known to keep within the limit of docs/reference/accuracy.md in the layers of dense
 * decoders that all attend. Rounding for the head too would pass it. */
static bool tolerates_rounding(const cuda *device, const op *source) {
    const program *code = device->code;
    for (size_t i = 0; i < code->op_count; i++)
        if (is_unmeasured(&code->ops[i]) ||
            (code->ops[i].kind == OP_SAMPLE && code->ops[i].input.buffer == source->output.buffer))
            return false;
    return !device->is_encoder;
}

static bool is_suitable(const cuda *device, const op *source, const cuda_matmul *job) {
    if (!device->card.hopper || job->tokens < LEAST_TOKENS || job->input.width < LEAST_COLUMNS ||
        (job->epilogue == EPILOGUE_SWIGLU && !job->output.packed))
        return false;
    for (int32_t i = 0; i < source->matmul.part_count; i++) {
        weight_format format = source->matmul.parts[i].matrix->format;
        if (format.id != FORMAT_FP8 || format.group != SLAB_COLUMNS)
            return false;
    }
    for (int32_t i = 0; i < job->matrix.section_count; i++)
        if (job->matrix.sections[i].tile_bytes != FP8_TILE_BYTES)
            return false;
    return tolerates_rounding(device, source);
}

static cuda_fp8_rows round_inputs(cuda *device, const cuda_matmul *job) {
    int32_t width = job->input.width, spans = DIV_UP(width, SPAN_COLUMNS);
    cuda_fp8_rows rows = {device->packed, .pitch = ROUND_UP(job->tokens, 16)};
    rows.scales = (void *)(rows.codes + (size_t)rows.pitch * (size_t)width);
    rows.ratios = rows.scales + (size_t)rows.pitch * (size_t)spans;
    int32_t most = job->tokens > 2 * device->card.multiprocessors ? ROW_THREADS : FP8_MOST_ROUNDERS;
    card_launch(&device->card, card_find(&device->card, "hopper_round_fp8"),
                (card_grid){job->tokens, MIN(32 * spans, most), 2 * spans * (int32_t)sizeof(float)},
                &(cuda_fp8_rounding){job->input, job->norm, rows});
    return rows;
}

typedef struct tiling {
    int32_t tokens, splits, tasks;
} tiling;

/* A rough count of the busiest multiprocessor's cycles, good only for comparing. */
static double estimate_cycles(const card *gpu, const cuda_matrix *matrix, tiling cut) {
    int32_t slabs = DIV_UP(matrix->depth / SLAB_TILES, cut.splits);
    int32_t turns = DIV_UP(cut.tasks, gpu->multiprocessors);
    double task = slabs * (2.6 * cut.tokens + 470);
    double exchange = cut.splits > 1 ? 3000 + 10.0 * cut.tokens : 0;
    return turns * (task + 16.0 * cut.tokens / cut.splits) + exchange;
}

static tiling choose_tiling(const card *gpu, const cuda_matmul *job) {
    tiling best = {0};
    double least = INFINITY;
    for (tiling cut = {128}; cut.tokens <= 256; cut.tokens *= 2)
        for (cut.splits = 1; cut.splits <= FP8_MOST_SPLITS; cut.splits++) {
            cut.tasks = ROUND_UP(job->matrix.blocks, FP8_CLUSTER) *
                        DIV_UP(job->tokens, cut.tokens) * cut.splits;
            size_t bytes = (size_t)cut.tasks * BLOCK_ROWS * (size_t)cut.tokens * sizeof(uint16_t);
            if (cut.splits > 1 && (cut.tasks > gpu->multiprocessors || bytes > PARTIALS_BYTES))
                break;
            double cycles = estimate_cycles(gpu, &job->matrix, cut);
            if (cycles < least)
                best = cut, least = cycles;
        }
    return best;
}

bool cuda_fp8_multiply(cuda *device, const op *source, cuda_matmul job) {
    card *gpu = &device->card;
    if (!is_suitable(device, source, &job))
        return false;
    tiling cut = choose_tiling(gpu, &job);
    job.splits = cut.splits;
    card_grid grid = {MIN(cut.tasks, ROUND_UP(gpu->multiprocessors, FP8_CLUSTER)), FP8_THREADS,
                      FP8_STAGES(cut.tokens) * FP8_STAGE_BYTES(cut.tokens) + SWIZZLE_BYTES};
    cuda_fp8_matmul whole = {round_inputs(device, &job), job,
                             source->matmul.gate.kind == GATE_SILU};
    card_launch(gpu, card_find(gpu, "hopper_fp8_%d", cut.tokens), grid, &whole);
    return true;
}
