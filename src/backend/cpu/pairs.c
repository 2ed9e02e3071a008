/* Pairs are sorted by member and cut into tiles, so that a step reads each member once. A task adds
 * all the experts to its own columns, in their order, so no sum depends on the rest of the batch.
 *
 * Experts that stay in their files are packed a panel at a time, for the same kernels. */
#include "backend/cpu/pairs.h"

#include "base/memory.h"

#include <assert.h>
#include <stdalign.h>

enum { LONE_PAIRS = 3 }; /* that one thread packs sooner than it could share them out */

typedef struct moe_pair {
    int32_t row;
    float weight;
} moe_pair;

typedef struct moe_tile {
    int32_t member;
    int32_t first, count; /* of the sorted pairs */
    int32_t place;        /* of its packed inputs, in tokens */
} moe_tile;

typedef struct moe_job {
    const cpu_pairs *work;
    const op *source;
    const cpu_kernels *kernels;

    /* In the shared room */
    int32_t *ends; /* [member]: of its pairs */
    moe_pair *pairs;
    moe_tile *tiles;
    int32_t *groups; /* the first tile of each member that has any, and then the count of tiles */
    uint8_t *inputs[EXPERT_PARTS];
    float *gated;   /* [pair][inner] */
    float *reduced; /* [pair][part][rank]: the inputs, times their adapters' `down` */
    size_t room_bytes;
    size_t token_bytes[EXPERT_PARTS]; /* of those inputs */

    int32_t pair_count, group_count, tile_count;
    int32_t part;   /* whose inputs are being packed, or whose panels are shared out */
    int32_t shares; /* of those panels */
} moe_job;

int32_t cpu_moe_members(const op *source) {
    return source->kind == OP_HEADS     ? source->heads.heads
           : source->kind == OP_EXPERTS ? router_experts(&source->experts.router)
                                        : 1;
}

static int32_t parts_of(const op *source) {
    return source->kind == OP_EXPERTS ? EXPERT_PARTS : 1;
}

static void *carve(moe_job *job, uint8_t *room, size_t bytes) {
    void *part = room ? room + job->room_bytes : NULL;
    job->room_bytes += ROUND_UP(bytes, 64);
    return part;
}

/* Without `room`, it only counts. Padding at most doubles a tile. */
static moe_job lay_out(const cpu_pairs *work, uint8_t *room) {
    const op *source = work->source;
    bool experts = source->kind == OP_EXPERTS;
    moe_job job = {work, source, work->matrices[0]->kernels};
    size_t pairs = (size_t)work->rows * (size_t)work->picks;
    size_t members = (size_t)cpu_moe_members(source);
    job.ends = carve(&job, room, members * sizeof *job.ends);
    job.pairs = carve(&job, room, pairs * sizeof *job.pairs);
    job.tiles = carve(&job, room, pairs * sizeof *job.tiles);
    job.groups = carve(&job, room, (members + 1) * sizeof *job.groups);
    for (int32_t part = 0; part < parts_of(source); part++) {
        const cpu_matrix *matrix = work->matrices[part];
        bool shares = part == EXPERT_UP && input_forms_equal(matrix->form, work->matrices[0]->form);
        job.inputs[part] =
            shares ? job.inputs[0] : carve(&job, room, 2 * pairs * matrix->input_bytes);
    }
    if (experts && source->experts.adapters.piece_count)
        job.reduced =
            carve(&job, room, pairs * lora_inner_floats(&source->experts.adapters) * sizeof(float));
    if (experts)
        job.gated = carve(&job, room,
                          pairs * (size_t)work->matrices[EXPERT_GATE]->member_rows * sizeof(float));
    return job;
}

/* A thread's room holds a panel of each mapped part, and then what packing needs. */
cpu_room cpu_pairs_room(const cpu_pairs *work) {
    size_t panel_bytes = 0, scratch_bytes = 0;
    for (int32_t part = 0; part < parts_of(work->source); part++) {
        const cpu_matrix *matrix = work->matrices[part];
        if (matrix->mapped) {
            panel_bytes += matrix->panel_bytes;
            scratch_bytes = MAX(scratch_bytes, cpu_matrix_scratch_bytes(matrix));
        }
    }
    return (cpu_room){lay_out(work, NULL).room_bytes, panel_bytes + scratch_bytes};
}

/* ---- Sorting --------------------------------------------------------------------------------- */

static void sort_pairs(moe_job *job) {
    int32_t members = cpu_moe_members(job->source), count = job->work->rows * job->work->picks;
    const expert_pick *choices = job->work->choices;
    memset(job->ends, 0, (size_t)members * sizeof *job->ends);
    for (int32_t i = 0; i < count; i++)
        if (choices[i].expert >= 0)
            job->ends[choices[i].expert]++;
    for (int32_t member = 0, end = 0; member < members; member++) {
        end += job->ends[member];
        job->ends[member] = end - job->ends[member]; /* its start, until its pairs are placed */
    }
    for (int32_t i = 0; i < count; i++)
        if (choices[i].expert >= 0)
            job->pairs[job->ends[choices[i].expert]++] =
                (moe_pair){i / job->work->picks, choices[i].weight};
    job->pair_count = job->ends[members - 1];
}

static void cut_tiles(moe_job *job) {
    const cpu_kernels *kernels = job->kernels;
    for (int32_t member = 0, first = 0, place = 0; member < cpu_moe_members(job->source);
         member++) {
        if (first < job->ends[member])
            job->groups[job->group_count++] = job->tile_count;
        for (int32_t count; (count = MIN(job->ends[member] - first, kernels->max_tile_tokens));
             first += count) {
            job->tiles[job->tile_count++] = (moe_tile){member, first, count, place};
            place += kernels->tile_tokens(count);
        }
    }
    job->groups[job->group_count] = job->tile_count;
}

/* ---- Matmuls --------------------------------------------------------------------------------- */

/* Where a head's columns start, after those that are kept. */
static size_t head_column(const op *source, view heads, int32_t member) {
    if (source->kind != OP_HEADS)
        return 0;
    return (size_t)(heads.width / source->heads.heads) * (size_t)member +
           (size_t)source->heads.kept;
}

static int32_t columns_of(const moe_job *job, int32_t part) {
    return part == EXPERT_DOWN && job->work->inner ? job->work->inner
                                                   : job->work->matrices[part]->source->columns;
}

static int32_t panels_of(const moe_job *job, int32_t part) {
    const cpu_matrix *matrix = job->work->matrices[part];
    return part != EXPERT_DOWN && job->work->inner ? job->work->inner / matrix->panel_rows
                                                   : matrix->member_panels;
}

static float *row_of(cpu_floats rows, int32_t row) {
    return rows.first + (size_t)row * rows.stride;
}

static uint8_t *tile_inputs(const moe_job *job, int32_t part, const moe_tile *tile) {
    return job->inputs[part] + (size_t)tile->place * job->token_bytes[part];
}

static float *gated_row(const moe_job *job, int32_t index) {
    return job->gated + (size_t)index * (size_t)job->work->matrices[EXPERT_GATE]->member_rows;
}

static float *pair_input(const moe_job *job, int32_t member, int32_t index) {
    view input = job->source->input;
    return job->part == EXPERT_DOWN ? gated_row(job, index)
                                    : row_of(job->work->input, job->pairs[index].row) +
                                          head_column(job->source, input, member);
}

/* A pair meets its adapter alone, with no rows yet. */
static cpu_lora pair_lora(const moe_job *job, int32_t part, int32_t member, int32_t index,
                          lora_term *term) {
    const op_experts *experts = &job->source->experts;
    const op_lora *lora = &experts->adapters;
    *term = expert_term(experts, job->work->adapters[job->pairs[index].row], part, member);
    return (cpu_lora){term, lora->pieces[part], 1,
                      .inner = job->reduced + (size_t)index * lora_inner_floats(lora) +
                               (size_t)part * (size_t)lora->max_rank};
}

static void shrink_tile(const moe_job *job, int32_t part, const moe_tile *tile) {
    for (int32_t index = tile->first; index < tile->first + tile->count; index++) {
        lora_term term;
        cpu_lora half = pair_lora(job, part, tile->member, index, &term);
        half.end = term.rank;
        half.rows = pair_input(job, tile->member, index);
        job->kernels->shrink(&half);
    }
}

static void pack_tile(void *context, int32_t index, __attribute__((unused)) int32_t thread) {
    const moe_job *job = context;
    const cpu_kernels *kernels = job->kernels;
    const cpu_matrix *matrix = job->work->matrices[job->part];
    const moe_tile *tile = &job->tiles[index];
    for (int32_t token = 0, tokens = kernels->tile_tokens(tile->count); token < tokens; token++) {
        int32_t at = tile->first + MIN(token, tile->count - 1);
        kernels->pack_input(pair_input(job, tile->member, at), columns_of(job, job->part),
                            matrix->form, tile_inputs(job, job->part, tile), token, tokens);
    }
    if (job->reduced && job->part != EXPERT_UP) /* which may not be packed on its own */
        shrink_tile(job, job->part, tile);
    if (job->reduced && job->part == EXPERT_GATE)
        shrink_tile(job, EXPERT_UP, tile);
}

static void pack_inputs(moe_job *job, int32_t part) {
    job->part = part;
    if (job->pair_count > LONE_PAIRS)
        thread_pool_for(job->work->workers, job->tile_count, pack_tile, job);
    for (int32_t tile = 0; job->pair_count <= LONE_PAIRS && tile < job->tile_count; tile++)
        pack_tile(job, tile, 0);
}

/* One panel of a member, and one of the member's tiles. */
typedef struct meeting {
    const moe_tile *tile;
    int32_t panel, first_row, rows;
    int32_t turn, turns; /* among those tiles */
    const uint8_t *weights[EXPERT_PARTS];
    ptrdiff_t onward;           /* from the job's panel to the one that this task reads next */
    float *bands[EXPERT_PARTS]; /* room for the results of a panel in runs */
} meeting;

static const uint8_t *find_panel(const moe_job *job, int32_t part, int32_t member, int32_t panel,
                                 uint8_t *room) {
    const cpu_matrix *const *matrices = job->work->matrices, *matrix = matrices[part];
    if (!matrix->mapped)
        return matrix->panels + (size_t)member * matrix->member_bytes +
               (size_t)panel * matrix->panel_bytes;
    uint8_t *target = room;
    for (int32_t other = 0; other < EXPERT_PARTS; other++) {
        target += other < part ? matrices[other]->panel_bytes : 0;
        room += matrices[other]->panel_bytes;
    }
    cpu_matrix_pack_panel(matrix, member * matrix->member_panels + panel, room, target);
    return target;
}

/* A panel in runs meets a band of the member's tiles when the first of them comes. */
static float *multiply_band(const moe_job *job, int32_t part, meeting at) {
    const cpu_kernels *kernels = job->kernels;
    const cpu_matrix *matrix = job->work->matrices[part];
    const int32_t each = kernels->max_tile_tokens, most = MAX_BAND_TOKENS / each;
    if (at.turn % most == 0) {
        int32_t last = MIN(at.turns - at.turn, most) - 1;
        kernels->multiply_band(&(cpu_band){at.weights[part], tile_inputs(job, part, at.tile),
                                           matrix->format, columns_of(job, part),
                                           last * each + kernels->tile_tokens(at.tile[last].count),
                                           each},
                               at.bands[part]);
    }
    return at.bands[part] + (size_t)(at.turn % most * each) * (size_t)kernels->panel_rows;
}

/* Returns the results, which may lie in `results`. With `twin`, the next part's follow. */
static float *multiply(const moe_job *job, int32_t part, meeting at, bool twin, float *results) {
    const cpu_matrix *matrix = job->work->matrices[part];
    if (at.turns > 1 && format_has_runs(matrix->format))
        return multiply_band(job, part, at);
    const uint8_t *panel = at.weights[part];
    ptrdiff_t share = (ptrdiff_t)matrix->panel_bytes / at.turns * at.turn;
    job->kernels->multiply(
        &(cpu_matmul){
            .panel = panel,
            .twin = twin ? at.weights[part + 1] - panel : 0,
            .input = tile_inputs(job, part, at.tile),
            .format = matrix->format,
            .columns = columns_of(job, part),
            .tokens = job->kernels->tile_tokens(at.tile->count),
            .ahead = panel + (at.turns == 1 ? STREAM_AHEAD_BYTES
                                            : (part == job->part ? at.onward
                                                                 : (ptrdiff_t)matrix->panel_bytes) +
                                                  share),
            .ahead_step = (size_t)DIV_UP(64, at.turns),
        },
        results);
    return results;
}

static void expand_tile(const moe_job *job, int32_t part, meeting at, float *results) {
    for (int32_t token = 0; token < at.tile->count; token++) {
        lora_term term;
        cpu_lora half = pair_lora(job, part, at.tile->member, at.tile->first + token, &term);
        if (!term.rank)
            continue;
        term.up += at.first_row;
        half.end = at.rows;
        half.rows = results + (size_t)token * (size_t)job->kernels->panel_rows;
        job->kernels->expand(&half);
    }
}

/* Adds adapters' products and an expert's bias, and applies each pair's weight if it falls on this
 * part. */
static void adjust(const moe_job *job, int32_t part, meeting at, float *results) {
    const op_experts *experts = &job->source->experts;
    const cpu_matrix *matrix = job->work->matrices[part];
    const float *bias = experts->parts[part].bias;
    size_t first = (size_t)at.tile->member * (size_t)matrix->member_rows + (size_t)at.first_row;
    bool weighs = (part != EXPERT_DOWN) == experts->weighs_input;
    if (job->reduced)
        expand_tile(job, part, at, results);
    for (int32_t token = 0; (bias || weighs) && token < at.tile->count;
         token++, results += matrix->panel_rows) {
        float factor = weighs ? job->pairs[at.tile->first + token].weight : 1;
        for (int32_t i = 0; i < at.rows; i++)
            results[i] *= factor;
        for (int32_t i = 0; bias && i < at.rows; i++)
            results[i] += bias[first + (size_t)i] * (experts->weighs_input ? 1 : factor);
    }
}

static void meet(const moe_job *job, meeting at) {
    const cpu_kernels *kernels = job->kernels;
    const op *source = job->source;
    alignas(64) float room[2 * MAX_TILE_TOKENS * MAX_PANEL_ROWS];
    bool experts = source->kind == OP_EXPERTS, gates = experts && job->part == EXPERT_GATE;
    bool twin = gates && at.turns == 1 &&
                formats_equal(job->work->matrices[EXPERT_UP]->format,
                              job->work->matrices[EXPERT_GATE]->format);
    float *results = multiply(job, job->part, at, twin, room);
    if (experts)
        adjust(job, job->part, at, results);
    if (gates) {
        float *values =
            room + (size_t)kernels->tile_tokens(at.tile->count) * (size_t)kernels->panel_rows;
        if (!twin)
            values = multiply(job, EXPERT_UP, at, false, values);
        adjust(job, EXPERT_UP, at, values);
        kernels->gate(source->experts.gate, results, values, at.tile->count * kernels->panel_rows,
                      results);
    }
    for (int32_t token = 0, index = at.tile->first; token < at.tile->count; token++, index++) {
        float *output = gates ? gated_row(job, index)
                              : row_of(job->work->output, job->pairs[index].row) +
                                    head_column(source, source->output, at.tile->member);
        kernels->deliver(
            results + (size_t)token * (size_t)kernels->panel_rows,
            &(cpu_target){output + at.first_row, 0, 1, at.rows, job->part == EXPERT_DOWN});
    }
}

/* A task of the last matrix goes from its panels of one member to those of the next. */
static ptrdiff_t onward_of(const moe_job *job, int32_t group, int32_t first, int32_t panel,
                           int32_t end) {
    const cpu_matrix *matrix = job->work->matrices[job->part];
    if (job->part != EXPERT_DOWN || matrix->mapped || panel + 1 < end ||
        group + 1 == job->group_count)
        return (ptrdiff_t)matrix->panel_bytes;
    int32_t members =
        job->tiles[job->groups[group + 1]].member - job->tiles[job->groups[group]].member;
    return members * (ptrdiff_t)matrix->member_bytes -
           (panel - first) * (ptrdiff_t)matrix->panel_bytes;
}

static void run_group(const moe_job *job, int32_t group, int32_t share, int32_t thread) {
    uint8_t *room = job->work->thread_rooms + (size_t)thread * job->work->thread_bytes;
    const cpu_matrix *matrix = job->work->matrices[job->part];
    alignas(64) float bands[2][MAX_BAND_TOKENS * MAX_PANEL_ROWS];
    meeting at = {
        .turns = job->groups[group + 1] - job->groups[group],
        .bands = {[EXPERT_GATE] = bands[0], [EXPERT_UP] = bands[1], [EXPERT_DOWN] = bands[0]}};
    int32_t member = job->tiles[job->groups[group]].member;
    int32_t panels = panels_of(job, job->part), end = panels * (share + 1) / job->shares;
    int32_t first = panels * share / job->shares;
    for (at.panel = first; at.panel < end; at.panel++) {
        at.first_row = at.panel * matrix->panel_rows;
        at.rows = MIN(matrix->panel_rows, matrix->member_rows - at.first_row);
        at.weights[job->part] = find_panel(job, job->part, member, at.panel, room);
        if (job->gated && job->part == EXPERT_GATE)
            at.weights[EXPERT_UP] = find_panel(job, EXPERT_UP, member, at.panel, room);
        at.onward = onward_of(job, group, first, at.panel, end);
        /* A lone tile fetches only just ahead of itself. */
        for (int32_t i = 0; job->part == EXPERT_DOWN && at.turns == 1 && i < STREAM_AHEAD_BYTES;
             i += 64)
            __builtin_prefetch(at.weights[EXPERT_DOWN] + at.onward + i, 0, 2);
        for (at.turn = 0; at.turn < at.turns; at.turn++) {
            at.tile = &job->tiles[job->groups[group] + at.turn];
            meet(job, at);
        }
    }
}

static void run_member(void *context, int32_t task, int32_t thread) {
    const moe_job *job = context;
    run_group(job, task / job->shares, task % job->shares, thread);
}

static void clear_columns(const moe_job *job, int32_t share) {
    const cpu_pairs *work = job->work;
    const cpu_matrix *matrix = work->matrices[EXPERT_DOWN];
    int32_t first = matrix->member_panels * share / job->shares * matrix->panel_rows;
    int32_t end = MIN(matrix->member_panels * (share + 1) / job->shares * matrix->panel_rows,
                      matrix->member_rows);
    for (int32_t row = 0; row < work->rows; row++) {
        int32_t pick = 0;
        while (pick < work->picks && work->choices[row * work->picks + pick].expert < 0)
            pick++;
        if (pick < work->picks)
            memset(row_of(work->output, row) + first, 0, (size_t)(end - first) * sizeof(float));
    }
}

static void run_columns(void *context, int32_t share, int32_t thread) {
    const moe_job *job = context;
    if (job->work->clears)
        clear_columns(job, share);
    for (int32_t group = 0; group < job->group_count; group++)
        run_group(job, group, share, thread);
}

void cpu_pairs_run(const cpu_pairs *work) {
    int32_t wanted_tasks = 8 * thread_pool_size(work->workers);
    assert(work->shared_room);
    moe_job job = lay_out(work, work->shared_room);
    for (int32_t part = 0; part < parts_of(work->source); part++)
        job.token_bytes[part] = input_bytes(work->matrices[part]->form, columns_of(&job, part));
    sort_pairs(&job);
    cut_tiles(&job);
    if (!job.group_count)
        return;
    if (job.gated && job.inputs[EXPERT_UP] != job.inputs[EXPERT_GATE])
        pack_inputs(&job, EXPERT_UP);
    pack_inputs(&job, 0);
    job.shares = MIN(DIV_UP(2 * wanted_tasks, job.group_count), panels_of(&job, 0));
    thread_pool_for(work->workers, job.group_count * job.shares, run_member, &job);
    if (!job.gated)
        return;
    pack_inputs(&job, EXPERT_DOWN);
    job.shares = MIN(wanted_tasks / 2, work->matrices[EXPERT_DOWN]->member_panels);
    thread_pool_for(work->workers, job.shares, run_columns, &job);
}
