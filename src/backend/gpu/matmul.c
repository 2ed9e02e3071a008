/* The launches of MATMUL, HEADS and EXPERTS. Each has one for every size of step. */
#include "backend/gpu/host.h"

/* A kernel, and the most rows of input for each member that it serves. */
typedef struct variant {
    const char *kernel;
    int32_t tokens, most;
} variant;

static const variant dense_variants[] = {
    {"matmul_few", 1, 1}, {"matmul_few", 4, 24}, {"matmul_tile", 32, 96}, {"matmul_tile", 128}};
static const variant routed_variants[] = {
    {"matmul_few", 1, 4}, {"matmul_tile", 32, 96}, {"matmul_tile", 128}};

/* A matmul, and the sizes of step that its launches are for. */
typedef struct matmul_work {
    gpu_matmul job;
    gpu_rows input, output;
    variant variant;
    gpu_launch launch;
} matmul_work;

static bool is_tiled(variant kind) {
    return kind.tokens > 4;
}

static void add_sheet(gpu *device, matmul_work work, const gpu_sheet *sheet) {
    bool tiled = is_tiled(work.variant);
    int32_t unit = gpu_unit_columns(sheet->format);
    bool wide = tiled ? work.variant.tokens == 128 : sheet->columns >= 64 * unit;
    gpu_kernel_spec spec = {
        work.variant.kernel,
        wide ? 256 : 128,
        7,
        1 << 6,
        {{"TOKENS", (uint32_t)work.variant.tokens}, {"RAGGED", sheet->columns % unit != 0}}};
    gpu_matmul job = work.job;
    uint32_t slices = work.variant.tokens == 32 && device->driver->slices_tiles ? 4 : 1;
    if (tiled && device->driver->slices_tiles)
        spec.constants[2] = (gpu_constant){"SLICES", slices};
    job.group_shift = gpu_weights_constants(sheet->format, &spec);
    job.input = work.input.view;
    job.output = work.output.view;
    job.output.column += (uint32_t)sheet->first_row;
    job.row_kind = (uint32_t)work.launch.which;
    job.rows = (uint32_t)sheet->rows;
    job.columns = (uint32_t)sheet->columns;
    job.has_bias = sheet->bias.buffer != NULL;
    job.first_member = (uint32_t)sheet->first_member;
    job.members = (uint32_t)sheet->members;
    work.launch.x = DIV_UP(job.rows, tiled ? GPU_TILE_ROWS / slices : GPU_FEW_ROWS);
    work.launch.z = job.picks ? 1 : job.members;
    work.launch.each = work.variant.tokens;
    work.launch.flops = 2.0 * job.rows * job.columns * work.launch.z * work.launch.each;
    GPU_ADD_LAUNCH(device, spec, work.launch, job, sheet->codes, sheet->terms,
                   job.has_bias ? sheet->bias : device->rooms[ROOM_ZEROS],
                   device->rooms[ROOM_ROUTING], work.input.range, work.output.range);
}

static void add_matrix(gpu *device, matmul_work work, gpu_matrix matrix) {
    for (int32_t i = 0; i < matrix.count; i++)
        add_sheet(device, work, &matrix.sheets[i]);
}

static matmul_work work_of(const gpu *device, const op *source) {
    return (matmul_work){
        .input = gpu_rows_at(device, source->input),
        .output = gpu_rows_at(device, source->output),
        .launch = {.which = (int32_t)gpu_rows_of(device, source->output), .least = 1}};
}

static void add_dense(gpu *device, const op *source, matmul_work work, gpu_matrix matrix) {
    for (size_t i = 0; i < COUNT_OF(dense_variants); i++) {
        work.variant = dense_variants[i];
        work.launch.most = work.variant.most;
        if (work.launch.least <= gpu_most_rows(device, source->output))
            add_matrix(device, work, matrix);
        work.launch.least = work.launch.most + 1;
    }
}

void gpu_add_matmul(gpu *device, const op *source) {
    const op_matmul *matmul = &source->matmul;
    matmul_work work = work_of(device, source);
    bool gated = matmul->epilogue == MATMUL_SWIGLU;
    work.job.epilogue = matmul->epilogue == MATMUL_ADD ? GPU_ADD : GPU_STORE;
    add_dense(device, source, work,
              gpu_weights_load(device, matmul->parts, gated ? 1 : matmul->part_count, 1));
    if (!gated)
        return;
    work.job = (gpu_matmul){gpu_gate_of(matmul->gate), GPU_GATED};
    add_dense(device, source, work, gpu_weights_load(device, matmul->parts + 1, 1, 1));
}

void gpu_add_heads(gpu *device, const op *source) {
    op_heads heads = source->heads;
    matmul_work work = work_of(device, source);
    gpu_copy copy = {.width = (uint32_t)heads.kept,
                     .input_step = (uint32_t)(source->input.width / heads.heads),
                     .output_step = (uint32_t)(source->output.width / heads.heads)};
    if (heads.kept)
        gpu_add_copy(device, work.input, work.output, copy, heads.heads,
                     gpu_rows_of(device, source->output));
    work.job.input_step = copy.input_step;
    work.job.output_step = copy.output_step;
    work.input.view.column += copy.width;
    work.output.view.column += copy.width;
    add_dense(device, source, work,
              gpu_weights_load(device, &(matmul_part){heads.matrix}, 1, heads.heads));
}

/* ---- Experts --------------------------------------------------------------------------------- */

static uint32_t most_pairs(const gpu *device, const op *source) {
    return (uint32_t)(gpu_most_rows(device, source->output) *
                      router_picks(&source->experts.router));
}

static int32_t inner_width(const op *source) {
    return source->experts.parts[EXPERT_DOWN].matrix->columns;
}

void gpu_experts_plan(gpu *device, const op *source) {
    uint64_t pairs = most_pairs(device, source);
    uint64_t tasks = pairs + (uint64_t)router_experts(&source->experts.router);
    gpu_need(device, ROOM_ROUTING, pairs * sizeof(gpu_pair) + (1 + 3 * tasks) * sizeof(uint32_t));
    gpu_need(device, ROOM_INNER, pairs * gpu_stride(inner_width(source)) * sizeof(float));
    gpu_need(device, ROOM_PAIRS, pairs * gpu_stride(source->output.width) * sizeof(float));
}

static void add_route(gpu *device, const op *source) {
    const op_router *router = &source->experts.router;
    gpu_kernel_spec spec = {"route", GPU_ROW_THREADS, 5, 1 << 4};
    gpu_rows scores = gpu_rows_at(device, source->extra);
    gpu_route job = {scores.view,
                     (uint32_t)router->count,
                     (uint32_t)router->chosen,
                     router->sigmoid,
                     router->normalizes,
                     router->bias != NULL,
                     router->scales != NULL,
                     (uint32_t)router->groups,
                     (uint32_t)router->kept_groups,
                     router->shared};
    GPU_ADD_LAUNCH(device, spec, gpu_by_columns(1, gpu_rows_of(device, source->output)), job,
                   gpu_upload(device, router->bias, job.count),
                   gpu_upload(device, router->scales, job.count), scores.range,
                   device->rooms[ROOM_ROUTING]);
}

static void add_sort(gpu *device, const matmul_work *work, int32_t experts) {
    gpu_kernel_spec spec = {"sort", GPU_ROW_THREADS, 2, 1 << 1};
    gpu_sort job = {(uint32_t)work->launch.which, work->job.picks, (uint32_t)experts,
                    (uint32_t)work->variant.tokens, work->job.tasks};
    gpu_launch launch = {1,
                         1,
                         BY_ROWS,
                         work->launch.which,
                         work->launch.least,
                         work->launch.most,
                         .each = GPU_MAX_GRID};
    GPU_ADD_LAUNCH(device, spec, launch, job, device->rooms[ROOM_ROUTING]);
}

static void add_mlps(gpu *device, const op *source, matmul_work work, const gpu_matrix *matrices) {
    work.output = gpu_rows_in(device, ROOM_INNER, inner_width(source));
    work.job.input_picks = work.job.picks;
    work.job.weighs = source->experts.weighs_input;
    add_matrix(device, work, matrices[EXPERT_GATE]);
    work.job.epilogue = GPU_GATED;
    add_matrix(device, work, matrices[EXPERT_UP]);
    work.input = work.output;
    work.output = gpu_rows_in(device, ROOM_PAIRS, source->output.width);
    work.job.epilogue = GPU_STORE;
    work.job.input_picks = 1;
    work.job.weighs = false;
    add_matrix(device, work, matrices[EXPERT_DOWN]);
}

static void add_combine(gpu *device, const op *source) {
    const op_experts *experts = &source->experts;
    int32_t width = source->output.width;
    gpu_kernel_spec spec = {"combine", GPU_ROW_THREADS, 4, 1 << 3};
    gpu_rows pairs = gpu_rows_in(device, ROOM_PAIRS, width);
    gpu_rows output = gpu_rows_at(device, source->output);
    gpu_combine job = {pairs.view,
                       output.view,
                       (uint32_t)width,
                       (uint32_t)router_picks(&experts->router),
                       !experts->weighs_input,
                       experts->adds};
    GPU_ADD_LAUNCH(device, spec, gpu_by_columns(width, gpu_rows_of(device, source->output)), job,
                   device->rooms[ROOM_ROUTING], pairs.range, output.range);
}

void gpu_add_experts(gpu *device, const op *source) {
    const op_experts *experts = &source->experts;
    int32_t count = router_experts(&experts->router), picks = router_picks(&experts->router);
    gpu_matrix matrices[EXPERT_PARTS];
    for (int part = 0; part < EXPERT_PARTS; part++)
        matrices[part] = gpu_weights_load(device, &experts->parts[part], 1, count);
    add_route(device, source);
    matmul_work work = work_of(device, source);
    work.job = (gpu_matmul){gpu_gate_of(experts->gate), .picks = (uint32_t)picks,
                            .tasks = most_pairs(device, source) * (sizeof(gpu_pair) / 4)};
    work.launch.times = picks;
    for (size_t i = 0; i < COUNT_OF(routed_variants); i++) {
        if (work.launch.least > gpu_most_rows(device, source->output))
            break;
        work.variant = routed_variants[i];
        work.launch.most = work.variant.most * count / picks;
        work.launch.members = is_tiled(work.variant) ? count : 0;
        if (is_tiled(work.variant))
            add_sort(device, &work, count);
        add_mlps(device, source, work, matrices);
        work.launch.least = work.launch.most + 1;
    }
    add_combine(device, source);
}
