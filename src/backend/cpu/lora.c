/* LORA, in two passes: down to each row's rank, and then up. A task is a band of rows and a share
 * of one piece's ranks or outputs. */
#include "backend/cpu/cpu.h"

#include "base/memory.h"

enum {
    BAND_ROWS = 8 * LORA_TOKENS,
    RANK_UNIT = 8,
    OUTPUT_UNIT = 128,
    SWEEP_BYTES = 32 << 10, /* of `up`, which a band's tiles then find in the nearest cache */
};

typedef struct lora_job {
    const cpu *device;
    const op *source;
    const int32_t *adapters; /* [row] */
    int32_t rows;
    int32_t shares; /* of each piece */
    bool expands;
} lora_job;

cpu_room cpu_lora_room(const cpu *device, const op *source) {
    return (cpu_room){(size_t)device->limits.tokens * lora_inner_floats(&source->lora) *
                      sizeof(float)};
}

static void look_up(const cpu_lora *tile, const int32_t *tokens) {
    for (size_t i = 0; i < (size_t)tile->tokens; i++)
        for (size_t k = (size_t)tile->first; k < (size_t)tile->end; k++)
            tile->inner[i * tile->inner_stride + k] =
                tile->term->down[k * (size_t)tile->piece.inputs + (size_t)tokens[i]];
}

/* Rows `row` to `end` - 1, which have one adapter. */
static void run_tiles(const lora_job *job, cpu_lora tile, int32_t piece, int32_t row, int32_t end) {
    const cpu *device = job->device;
    const op *source = job->source;
    view part = job->expands ? source->output : source->input;
    tile.row_stride = device->places[part.buffer].stride;
    tile.inner_stride = lora_inner_floats(&source->lora);
    for (; row < end; row += LORA_TOKENS) {
        tile.tokens = MIN(end - row, LORA_TOKENS);
        tile.inner = (float *)device->shared_room + (size_t)row * tile.inner_stride +
                     (size_t)piece * (size_t)source->lora.max_rank;
        if (!part.width) {
            look_up(&tile, device->batch->tokens + row);
            continue;
        }
        tile.rows =
            cpu_row(device, part, row) + (job->expands ? tile.piece.output : tile.piece.input);
        (job->expands ? device->kernels->expand : device->kernels->shrink)(&tile);
    }
}

static void run_share(const lora_job *job, int32_t piece, int32_t share, int32_t row, int32_t end) {
    const op_lora *lora = &job->source->lora;
    cpu_lora tile = {lora_term_of(lora, job->adapters[row], piece), lora->pieces[piece]};
    int32_t rank = tile.term->rank, unit = job->expands ? OUTPUT_UNIT : RANK_UNIT;
    if (!rank)
        return;
    int32_t count = job->expands ? tile.piece.outputs : rank;
    int32_t each = ROUND_UP(DIV_UP(count, job->shares), unit),
            stop = MIN((share + 1) * each, count);
    int32_t sweep =
        job->expands ? ROUND_UP(SWEEP_BYTES / (int32_t)sizeof(float) / rank, unit) : each;
    for (tile.first = share * each; tile.first < stop; tile.first = tile.end) {
        tile.end = MIN(tile.first + sweep, stop);
        run_tiles(job, tile, piece, row, end);
    }
}

static void run_task(void *context, int32_t task, __attribute__((unused)) int32_t thread) {
    const lora_job *job = context;
    int32_t band_tasks = job->source->lora.piece_count * job->shares, own = task % band_tasks;
    int32_t row = task / band_tasks * BAND_ROWS, stop = MIN(row + BAND_ROWS, job->rows);
    for (int32_t end = row; row < stop; row = end) {
        while (end < stop && job->adapters[end] == job->adapters[row])
            end++;
        run_share(job, own / job->shares, own % job->shares, row, end);
    }
}

static bool has_work(const lora_job *job) {
    const op_lora *lora = &job->source->lora;
    for (int32_t row = 0; row < job->rows; row++)
        for (int32_t piece = 0; piece < lora->piece_count; piece++)
            if (lora_term_of(lora, job->adapters[row], piece)->rank)
                return true;
    return false;
}

void cpu_lora_run(cpu *device, const op *source) {
    row_kind rows = device->code->buffers[source->output.buffer].rows;
    lora_job job = {device, source, device->row_loras + step_loras_start(device->batch, rows),
                    step_row_count(device->batch, rows)};
    if (!has_work(&job))
        return;
    int32_t bands = DIV_UP(job.rows, BAND_ROWS);
    job.shares = DIV_UP(2 * device->threads, bands);
    int32_t tasks = bands * source->lora.piece_count * job.shares;
    thread_pool_for(device->workers, tasks, run_task, &job);
    job.expands = true;
    thread_pool_for(device->workers, tasks, run_task, &job);
}
