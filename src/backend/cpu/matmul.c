/* Matmuls: how tokens are cut into tiles, and how tiles and panels are shared out. */
#include "backend/cpu/cpu.h"

#include "base/memory.h"

#include <assert.h>
#include <stdalign.h>

enum {
    /* Each panel meets a band of tiles in turn, which should stay in the core's own cache. */
    BAND_BYTES = 256 << 10,
    MIN_BAND_TILES = 4,
    TASK_BYTES = 128 << 10, /* of weights times tiles */
};

/* All tiles have `tokens` tokens, but for a last one that may be smaller. */
typedef struct tiling {
    int32_t rows;
    int32_t tokens;
    int32_t count;
} tiling;

typedef struct matmul_job {
    cpu *device;
    const cpu_op *item;
    tiling tiles;
    int32_t band_tiles;
    bool gated;
    int32_t panels; /* of every part */
    /* Panel i goes with panel i + leads, if there is one: a gate with its values, or two distant
     * panels for a lone tile, as a core reads two streams from memory faster than one. */
    int32_t leads;
    int32_t task_leads;
    int32_t band_tasks;
    const uint8_t *inputs[MATMUL_MAX_PARTS];
    size_t tile_bytes[MATMUL_MAX_PARTS];
} matmul_job;

static tiling cut_tiles(const cpu_kernels *kernels, int32_t rows) {
    int32_t count = DIV_UP(rows, kernels->max_tile_tokens);
    int32_t tokens = kernels->tile_tokens(DIV_UP(rows, count));
    return (tiling){rows, tokens, DIV_UP(rows, tokens)};
}

static int32_t tile_rows(tiling tiles, int32_t tile) {
    return MIN(tiles.tokens, tiles.rows - tile * tiles.tokens);
}

/* ---- Inputs ---------------------------------------------------------------------------------- */

static input_form part_form(const cpu *device, const op *source, int32_t part) {
    return device->kernels->form_of(
        cpu_packed_format(device, source, source->matmul.parts[part].matrix));
}

static size_t token_bytes(const cpu *device, const op *source, int32_t part) {
    return input_bytes(part_form(device, source, part), source->input.width);
}

/* The first part that takes its input in the same form. */
static int32_t input_owner(const cpu *device, const op *source, int32_t part) {
    int32_t owner = 0;
    while (owner < part &&
           !input_forms_equal(part_form(device, source, owner), part_form(device, source, part)))
        owner++;
    return owner;
}

/* The bytes of the inputs of the parts before `end`. */
static size_t inputs_bytes(const cpu *device, const op *source, int32_t end, int32_t rows) {
    size_t bytes = 0;
    for (int32_t part = 0; part < end; part++)
        if (input_owner(device, source, part) == part)
            bytes +=
                ROUND_UP(token_bytes(device, source, part) * (size_t)(rows + MAX_TILE_TOKENS), 64);
    return bytes;
}

static uint8_t *part_inputs(const cpu *device, const op *source, int32_t part, int32_t rows) {
    return device->shared_room +
           inputs_bytes(device, source, input_owner(device, source, part), rows);
}

cpu_room cpu_matmul_room(const cpu *device, const op *source) {
    int32_t rows =
        step_most_rows(&device->limits, device->code->buffers[source->output.buffer].rows);
    return (cpu_room){inputs_bytes(device, source, source->matmul.part_count, rows)};
}

void cpu_matmul_pack(const cpu *device, const op *source, int32_t row) {
    const cpu_kernels *kernels = device->kernels;
    tiling tiles = cut_tiles(kernels, cpu_row_count(device, source->output));
    int32_t first = row % tiles.tokens;
    int32_t tokens = kernels->tile_tokens(tile_rows(tiles, row / tiles.tokens));
    /* The last row fills up its tile, as stale bytes could be slow subnormal numbers. */
    int32_t end = row == tiles.rows - 1 ? tokens : first + 1;
    for (int32_t part = 0; part < source->matmul.part_count; part++) {
        if (input_owner(device, source, part) != part)
            continue;
        uint8_t *tile = part_inputs(device, source, part, tiles.rows) +
                        (size_t)(row - first) * token_bytes(device, source, part);
        for (int32_t token = first; token < end; token++)
            kernels->pack_input(cpu_row(device, source->input, row), source->input.width,
                                part_form(device, source, part), tile, token, tokens);
    }
}

/* ---- Matmuls --------------------------------------------------------------------------------- */

typedef struct band {
    int32_t first;
    int32_t count;
} band;

/* One panel, on its way through a band. */
typedef struct pass {
    cpu_matmul matmul;
    size_t tile_bytes;
    size_t ahead_bytes; /* that each tile fetches */
    const float *bias;  /* that comes before a gate; any other is the target's */
    cpu_target target;
    float *ready; /* the results of the tiles to come, if the band was multiplied at once */
} pass;

/* `panel` counts across the parts. Copying a whole pass would show in the time of a lone token. */
static void begin_pass(const matmul_job *job, int32_t panel, band tiles, pass *at) {
    const op *source = job->item->source;
    int32_t part = 0, column = 0;
    for (; panel >= job->item->matrices[part]->panel_count; part++) {
        panel -= job->item->matrices[part]->panel_count;
        column += job->gated ? 0 : job->item->matrices[part]->source->rows;
    }
    const cpu_matrix *matrix = job->item->matrices[part];
    const uint8_t *weights = matrix->panels + (size_t)panel * matrix->panel_bytes;
    const float *bias = source->matmul.parts[part].bias;
    int32_t row = panel * matrix->panel_rows;
    at->matmul = (cpu_matmul){
        .panel = weights,
        .input = job->inputs[part] + (size_t)tiles.first * job->tile_bytes[part],
        .format = matrix->format,
        .columns = source->input.width,
        /* A lone tile fetches just ahead of itself. Several share out the next panel. */
        .ahead = weights + (tiles.count == 1 ? STREAM_AHEAD_BYTES : matrix->panel_bytes),
        .ahead_step = DIV_UP(64, tiles.count),
    };
    at->target = (cpu_target){
        .output =
            cpu_row(job->device, source->output, tiles.first * job->tiles.tokens) + column + row,
        .stride = job->device->places[source->output.buffer].stride,
        .rows = MIN(matrix->panel_rows, matrix->source->rows - row),
        .add = source->matmul.epilogue == MATMUL_ADD,
    };
    at->tile_bytes = job->tile_bytes[part];
    at->ahead_bytes = matrix->panel_bytes / (size_t)tiles.count;
    at->bias = NULL;
    if (bias)
        *(job->gated ? &at->bias : &at->target.bias) = bias + row;
    at->ready = NULL;
}

static void add_bias(const pass *at, float *results, int32_t panel_rows) {
    typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));
    const int32_t rows = at->bias ? at->target.rows : 0, tokens = at->target.tokens;
    int32_t i = 0;
    for (; i + 4 <= rows; i += 4) {
        const quad bias = *(const quad *)(at->bias + i);
        for (int32_t token = 0; token < tokens; token++)
            *(quad *)&results[token * panel_rows + i] += bias;
    }
    for (; i < rows; i++)
        for (int32_t token = 0; token < tokens; token++)
            results[token * panel_rows + i] += at->bias[i];
}

/* Takes one or two passes through their next tile. */
static void run_tile(const matmul_job *job, pass *passes, int32_t count, int32_t tokens) {
    const cpu_kernels *kernels = job->device->kernels;
    const int32_t padded = kernels->tile_tokens(tokens), size = padded * kernels->panel_rows;
    alignas(64) float room[2 * MAX_TILE_TOKENS * MAX_PANEL_ROWS];
    float *results[2] = {room, room + size};
    for (int32_t token = 0; token < tokens; token++)
        for (int32_t i = 0; i < passes->target.rows; i += 64 / sizeof(float))
            __builtin_prefetch(passes->target.output + token * passes->target.stride + i, 1);
    for (int32_t i = 0; i < count; i++) {
        passes[i].matmul.tokens = padded;
        passes[i].target.tokens = tokens;
        if (passes[i].ready) {
            results[i] = passes[i].ready;
            passes[i].ready += size;
        } else if (i == 0 || !passes->matmul.twin) {
            kernels->multiply(&passes[i].matmul, results[i]);
        }
        add_bias(&passes[i], results[i], kernels->panel_rows);
        passes[i].matmul.input += passes[i].tile_bytes;
        passes[i].matmul.ahead += passes[i].ahead_bytes;
    }
    if (job->gated)
        kernels->gate(job->item->source->matmul.gate, results[0], results[1],
                      tokens * kernels->panel_rows, results[0]);
    for (int32_t i = 0; i < (job->gated ? 1 : count); i++) {
        kernels->deliver(results[i], &passes[i].target);
        passes[i].target.output += tokens * passes[i].target.stride;
    }
}

static void multiply_band(const matmul_job *job, pass *at, band tiles, float *results) {
    const cpu_kernels *kernels = job->device->kernels;
    const cpu_matmul *first = &at->matmul;
    int32_t last = kernels->tile_tokens(tile_rows(job->tiles, tiles.first + tiles.count - 1));
    kernels->multiply_band(&(cpu_band){first->panel, first->input, first->format, first->columns,
                                       (tiles.count - 1) * job->tiles.tokens + last,
                                       job->tiles.tokens},
                           results);
    at->ready = results;
}

static void run_lead(const matmul_job *job, int32_t lead, band tiles) {
    int32_t count = lead + job->leads < job->panels ? 2 : 1;
    alignas(64) float results[2][MAX_BAND_TOKENS * MAX_PANEL_ROWS];
    pass passes[2];
    for (int32_t i = 0; i < count; i++) {
        begin_pass(job, lead + i * job->leads, tiles, &passes[i]);
        if (tiles.count > 1 && format_has_runs(passes[i].matmul.format))
            multiply_band(job, &passes[i], tiles, results[i]);
    }
    if (count == 2 && tiles.count == 1 &&
        formats_equal(passes[0].matmul.format, passes[1].matmul.format))
        passes[0].matmul.twin = passes[1].matmul.panel - passes[0].matmul.panel;
    for (int32_t tile = tiles.first; tile < tiles.first + tiles.count; tile++)
        run_tile(job, passes, count, tile_rows(job->tiles, tile));
}

static void run_task(void *context, int32_t task, __attribute__((unused)) int32_t thread) {
    const matmul_job *job = context;
    band tiles = {.first = task / job->band_tasks * job->band_tiles};
    tiles.count = MIN(job->band_tiles, job->tiles.count - tiles.first);
    int32_t first = task % job->band_tasks * job->task_leads;
    for (int32_t lead = first; lead < MIN(first + job->task_leads, job->leads); lead++)
        run_lead(job, lead, tiles);
}

void cpu_matmul_run(cpu *device, const cpu_op *matmul) {
    const op *source = matmul->source;
    int32_t rows = cpu_row_count(device, source->output);
    if (!rows)
        return;
    matmul_job job = {device, matmul, cut_tiles(device->kernels, rows)};
    bool has_runs = false;
    for (int32_t part = 0; part < source->matmul.part_count; part++) {
        has_runs |= format_has_runs(matmul->matrices[part]->format);
        job.inputs[part] = part_inputs(device, source, part, rows);
        job.tile_bytes[part] = token_bytes(device, source, part) * (size_t)job.tiles.tokens;
        job.panels += matmul->matrices[part]->panel_count;
    }
    int32_t wanted_tasks = 8 * device->threads;
    job.gated = source->matmul.epilogue == MATMUL_SWIGLU;
    bool paired = job.gated || (job.tiles.count == 1 && job.panels >= wanted_tasks);
    job.leads = paired ? DIV_UP(job.panels, 2) : job.panels;
    assert(job.leads > 0);
    int32_t band_tiles = (int32_t)MAX(BAND_BYTES / job.tile_bytes[0], MIN_BAND_TILES);
    if (has_runs) /* opening them again would cost more than fetching inputs from further away */
        band_tiles = MAX_BAND_TOKENS / job.tiles.tokens;
    int32_t bands = DIV_UP(job.tiles.count, band_tiles);
    bands = MAX(bands, MIN(wanted_tasks / job.leads, job.tiles.count));
    job.band_tiles = DIV_UP(job.tiles.count, bands);
    bands = DIV_UP(job.tiles.count, job.band_tiles);

    size_t lead_work = matmul->matrices[0]->panel_bytes * (size_t)job.band_tiles * (1 + paired);
    job.task_leads = MAX(MIN((int32_t)(TASK_BYTES / lead_work), job.leads / wanted_tasks), 1);
    job.band_tasks = DIV_UP(job.leads, job.task_leads);
    cpu_share_out(device, bands * job.band_tasks, run_task, &job);
}
