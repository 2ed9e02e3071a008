/* Matrix products: how tokens are cut into tiles, and how tiles and panels are shared out. */
#include "backend/cpu/cpu.h"

#include "base/memory.h"

#include <assert.h>
#include <stdalign.h>

enum {
    /* Each panel meets a band of tiles in turn, which should stay in the core's own cache. */
    BAND_BYTES = 384 << 10,
    MIN_BAND_TILES = 4,
    TASK_BYTES = 64 << 10, /* of weights times tiles */
    STREAM_AHEAD_BYTES = 2048,
};

/* All tiles have `tokens` tokens, but for a last one that may be smaller. */
typedef struct tiling {
    int32_t rows;
    int32_t tokens;
    int32_t count;
} tiling;

typedef struct product_job {
    cpu *device;
    const cpu_op *item;
    tiling tiles;
    int32_t band_tiles;
    int32_t panels; /* of every part, or of the first when the two are gated */
    int32_t task_panels;
    int32_t band_tasks;
    const uint8_t *inputs[MATMUL_MAX_PARTS];
} product_job;

static tiling cut_tiles(const cpu_kernels *kernels, int32_t rows) {
    int32_t count = DIV_UP(rows, kernels->max_tile_tokens);
    int32_t tokens = kernels->tile_tokens(DIV_UP(rows, count));
    return (tiling){rows, tokens, DIV_UP(rows, tokens)};
}

static int32_t tile_rows(tiling tiles, int32_t tile) {
    return MIN(tiles.tokens, tiles.rows - tile * tiles.tokens);
}

/* ---- Inputs ---------------------------------------------------------------------------------- */

static int32_t part_span(const op *source, int32_t part) {
    return input_span(source->matmul.parts[part].matrix->format);
}

static size_t token_bytes(const op *source, int32_t part) {
    size_t columns = (size_t)source->input.width, span = (size_t)part_span(source, part);
    return span ? columns + columns / span * sizeof(cpu_span)
                : ROUND_UP(columns, BLOCK_COLUMNS) * sizeof(float);
}

/* The first part that takes its input in the same form. */
static int32_t input_owner(const op *source, int32_t part) {
    int32_t owner = 0;
    while (part_span(source, owner) != part_span(source, part))
        owner++;
    return owner;
}

/* The bytes of the inputs of the parts before `end`. */
static size_t inputs_bytes(const op *source, int32_t end, int32_t rows) {
    size_t bytes = 0;
    for (int32_t part = 0; part < end; part++)
        if (input_owner(source, part) == part)
            bytes += ROUND_UP(token_bytes(source, part) * (size_t)(rows + MAX_TILE_TOKENS), 64);
    return bytes;
}

static uint8_t *part_inputs(const cpu *device, const op *source, int32_t part, int32_t rows) {
    return device->shared_room + inputs_bytes(source, input_owner(source, part), rows);
}

cpu_room cpu_matmul_room(const cpu *device, const op *source) {
    return (cpu_room){inputs_bytes(source, source->matmul.part_count, device->limits.tokens)};
}

void cpu_matmul_pack(const cpu *device, const op *source, int32_t row) {
    const cpu_kernels *kernels = device->kernels;
    tiling tiles = cut_tiles(kernels, cpu_row_count(device, source->output));
    int32_t first = row % tiles.tokens;
    int32_t tokens = kernels->tile_tokens(tile_rows(tiles, row / tiles.tokens));
    /* The last row fills up its tile, as stale bytes could be slow subnormal numbers. */
    int32_t end = row == tiles.rows - 1 ? tokens : first + 1;
    for (int32_t part = 0; part < source->matmul.part_count; part++) {
        if (input_owner(source, part) != part)
            continue;
        uint8_t *tile = part_inputs(device, source, part, tiles.rows) +
                        (size_t)(row - first) * token_bytes(source, part);
        for (int32_t token = first; token < end; token++)
            kernels->pack_input(cpu_row(device, source->input, row), source->input.width,
                                part_span(source, part), tile, token, tokens);
    }
}

/* ---- Products -------------------------------------------------------------------------------- */

typedef struct band {
    int32_t first;
    int32_t count;
} band;

static void multiply_tile(const product_job *job, int32_t part, int32_t panel, band tiles,
                          int32_t tile, float *results) {
    const cpu_kernels *kernels = job->device->kernels;
    const op *source = job->item->source;
    const cpu_matrix *matrix = job->item->matrices[part];
    cpu_product product = {
        .panel = matrix->panels + (size_t)panel * matrix->panel_bytes,
        .input = job->inputs[part] + (size_t)tile * job->tiles.tokens * token_bytes(source, part),
        .format = matrix->source->format,
        .columns = source->input.width,
        .tokens = kernels->tile_tokens(tile_rows(job->tiles, tile)),
        .ahead_step = DIV_UP(64, tiles.count),
    };
    /* A lone tile fetches just ahead of itself. Several share out the fetching of the next panel.
     */
    size_t share = matrix->panel_bytes / (size_t)tiles.count;
    product.ahead = product.panel +
                    (tiles.count == 1 ? STREAM_AHEAD_BYTES
                                      : matrix->panel_bytes + share * (size_t)(tile - tiles.first));
    kernels->multiply(&product, results);

    const float *bias = source->matmul.parts[part].bias;
    int32_t first = panel * matrix->panel_rows;
    for (int32_t token = 0; bias && token < product.tokens; token++, results += matrix->panel_rows)
        for (int32_t i = 0; i < MIN(matrix->panel_rows, matrix->source->rows - first); i++)
            results[i] += bias[first + i];
}

/* `panel` counts across the parts. */
static void run_panel(const product_job *job, int32_t panel, band tiles) {
    const cpu *device = job->device;
    const op *source = job->item->source;
    const cpu_matrix *const *matrices = job->item->matrices;
    int32_t part = 0, column = 0, panel_rows = device->kernels->panel_rows;
    for (; panel >= matrices[part]->panel_count; part++) {
        panel -= matrices[part]->panel_count;
        column += matrices[part]->source->rows;
    }
    cpu_target target = {
        .stride = device->places[source->output.buffer].stride,
        .rows = MIN(panel_rows, matrices[part]->source->rows - panel * panel_rows),
        .add = source->matmul.epilogue == MATMUL_ADD,
    };
    column += panel * panel_rows;
    for (int32_t tile = tiles.first; tile < tiles.first + tiles.count; tile++) {
        alignas(64) float results[2][MAX_TILE_TOKENS * MAX_PANEL_ROWS];
        target.output = cpu_row(device, source->output, tile * job->tiles.tokens) + column;
        target.tokens = tile_rows(job->tiles, tile);
        multiply_tile(job, part, panel, tiles, tile, results[0]);
        if (source->matmul.epilogue == MATMUL_SWIGLU) {
            multiply_tile(job, 1, panel, tiles, tile, results[1]);
            device->kernels->swiglu(results[0], results[1], target.tokens * panel_rows);
        }
        device->kernels->deliver(results[0], &target);
    }
}

static void run_task(void *context, int32_t task, __attribute__((unused)) int32_t thread) {
    const product_job *job = context;
    band tiles = {.first = task / job->band_tasks * job->band_tiles};
    tiles.count = MIN(job->band_tiles, job->tiles.count - tiles.first);
    int32_t first = task % job->band_tasks * job->task_panels;
    for (int32_t panel = first; panel < MIN(first + job->task_panels, job->panels); panel++)
        run_panel(job, panel, tiles);
}

void cpu_matmul_run(cpu *device, const cpu_op *product) {
    const op *source = product->source;
    int32_t rows = cpu_row_count(device, source->output);
    if (!rows)
        return;
    product_job job = {device, product, cut_tiles(device->kernels, rows)};
    for (int32_t part = 0; part < source->matmul.part_count; part++) {
        job.inputs[part] = part_inputs(device, source, part, rows);
        if (part == 0 || source->matmul.epilogue != MATMUL_SWIGLU)
            job.panels += product->matrices[part]->panel_count;
    }
    assert(job.panels > 0);
    int32_t wanted_tasks = 8 * device->threads;
    size_t tile_bytes = token_bytes(source, 0) * (size_t)job.tiles.tokens;
    int32_t bands = DIV_UP(job.tiles.count, (int32_t)MAX(BAND_BYTES / tile_bytes, MIN_BAND_TILES));
    bands = MAX(bands, MIN(wanted_tasks / job.panels, job.tiles.count));
    job.band_tiles = DIV_UP(job.tiles.count, bands);
    bands = DIV_UP(job.tiles.count, job.band_tiles);

    size_t panel_work = product->matrices[0]->panel_bytes * (size_t)job.band_tiles;
    job.task_panels = MAX(MIN((int32_t)(TASK_BYTES / panel_work), job.panels / wanted_tasks), 1);
    job.band_tasks = DIV_UP(job.panels, job.task_panels);
    team_for(device->workers, bands * job.band_tasks, run_task, &job);
}
