/* Mixture of experts (MoE): EXPERTS and HEADS, in which each token pairs with several members of a
 * matrix. A few such pairs are streamed one by one. More are sorted by member, so that each is read
 * once, and are streamed in runs or, if still more, multiplied in tiles. */
#include "backend/cuda/stream.h"

#include "base/memory.h"

enum {
    PAIR_BYTES = 8 * PACKED_ROW_BYTES, /* a streamed pair's values are in a row like row 0 */
    MOST_STREAMED_PICKS = 6,           /* of an expert, on average: most then need one run */
};

static int32_t picks_of(const op *source) {
    return source->kind == OP_HEADS ? source->heads.heads : router_picks(&source->experts.router);
}

size_t cuda_moe_rows(const cuda *device, const op *source, int32_t tokens) {
    size_t picks = (size_t)picks_of(source);
    if (source->kind == OP_HEADS)
        return picks * ROUND_UP((size_t)tokens, 8);
    size_t sorted = picks * (size_t)tokens + 8 * (size_t)router_experts(&source->experts.router);
    return MAX(ROUND_UP(sorted, 8), 8 * (size_t)device->card.multiprocessors);
}

/* An op as one matmul, or for experts as two, with what both ways of running it need. */
typedef struct moe_work {
    cuda_sorting sorting;
    cuda_matmul matmuls[2];
    int32_t count;
    cuda_gating gating; /* between the two */
} moe_work;

static void describe_heads(const op *source, moe_work *work) {
    cuda_sorting *job = &work->sorting;
    job->kept = source->heads.kept;
    job->input_step = job->input.width / job->picks;
    job->output_step = job->output.width / job->picks;
    job->input = (cuda_rows){(float *)job->input.data + job->kept, job->input.pitch,
                             job->input_step - job->kept};
    job->output.data = (float *)job->output.data + job->kept;
    work->count = 1;
}

cuda_router cuda_router_of(const cuda *device, const op *source, const cuda_shape *shape) {
    const op_router *router = &source->experts.router;
    cuda_constants constants = cuda_constants_of(device, source);
    return (cuda_router){
        .scores = cuda_view(device, source->extra, shape, false),
        .bias = constants.bias,
        .scales = constants.scales,
        .slots = constants.slots,
        .count = router->count,
        .chosen = router->chosen,
        .groups = router->groups,
        .kept_groups = router->kept_groups,
        .sigmoid = router->sigmoid,
        .normalizes = router->normalizes,
        .shared_is_gated = router->shared == SHARED_GATED,
        .weighs_input = source->experts.weighs_input,
    };
}

static void describe_experts(const cuda *device, const op *source, const cuda_shape *shape,
                             moe_work *work) {
    cuda_constants constants = cuda_constants_of(device, source);
    work->sorting.router = cuda_router_of(device, source, shape);
    cuda_matmul *gated = &work->matmuls[0], *last = &work->matmuls[1];
    *last = (cuda_matmul){.matrix = constants.matrices[1], .epilogue = EPILOGUE_ADD};
    int32_t rows = (int32_t)cuda_moe_rows(device, source, work->sorting.tokens);
    int32_t width = last->matrix.depth * TILE_COLUMNS;
    /* The rows that pad it give the zeros that pad the next matmul's input. */
    if (gated->matrix.section_count == 1)
        gated->matrix.sections[0].rows = 2 * width;
    gated->epilogue = EPILOGUE_SWIGLU;
    gated->gate = gpu_gate_of(source->experts.gate);
    gated->output = last->input = (cuda_rows){device->prepared, rows, width, true};
    work->gating =
        cuda_defer_gates(gated, (float *)device->prepared + (size_t)rows * (size_t)width / 2);
    work->count = 2;
}

/* Returns false if there are too many pairs, or their inputs do not fit in shared memory. */
static bool stream_moe(card *gpu, const moe_work *work) {
    const cuda_sorting *all = &work->sorting;
    int32_t pairs = all->tokens * all->picks;
    if (pairs > gpu->multiprocessors ||
        (all->router.count && all->tokens > 2 && pairs > all->members))
        return false;
    const cuda_strides packed = {all->picks * PAIR_BYTES, PAIR_BYTES};
    const cuda_strides input = {all->input.pitch * 4, all->input_step * 4};
    const cuda_strides output = {all->output.pitch * 4, all->output_step * 4};
    const int32_t ungated_bytes = work->gating.gates.pitch * 4;
    const cuda_strides ungated = {all->picks * ungated_bytes, ungated_bytes};
    cuda_stream jobs[2];
    card_grid grids[2];
    for (int32_t i = 0; i < work->count; i++) {
        jobs[i] = (cuda_stream){.matmul = work->matmuls[i],
                                .tokens = all->tokens,
                                .picks = all->picks,
                                .real_tokens = all->tokens <= 2  ? NULL
                                               : all->of_outputs ? &all->step->outputs.count
                                                                 : &all->step->tokens.count,
                                .router = all->router,
                                .input = i == 0 ? input : packed,
                                .output = i + 1 == work->count ? output
                                          : ungated_bytes      ? ungated
                                                               : packed,
                                .kept = all->kept};
        jobs[i].matmul.tokens = 1;
        if (i == 0)
            jobs[i].matmul.input = all->input, jobs[i].matmul.norm = all->norm;
        if (!cuda_stream_grid(gpu, &jobs[i], &grids[i]))
            return false;
    }
    cuda_gating gating = work->gating;
    gating.row_step = PAIR_BYTES / PACKED_ROW_BYTES;
    for (int32_t i = 0; i < work->count; i++) {
        if (i)
            cuda_apply_gates(gpu, gating, pairs);
        cuda_stream_launch(gpu, grids[i], &jobs[i]);
    }
    return true;
}

static int32_t most_runs(const cuda_sorting *job, int32_t run_tokens) {
    int32_t pairs = job->tokens * job->picks;
    return job->router.count ? MIN((pairs + (run_tokens - 1) * job->members) / run_tokens, pairs)
                             : job->members * DIV_UP(job->tokens, run_tokens);
}

/* Returns false if members have too many tokens for that, or the inputs do not fit. */
static bool plan_streamed_runs(const card *gpu, const moe_work *work, cuda_stream *jobs,
                               card_grid *grids) {
    const cuda_sorting *all = &work->sorting;
    int32_t most_each = all->router.count ? MOST_STREAMED_PICKS : 2 * STREAM_WIDE_TOKENS;
    bool fits = all->tokens * all->picks <= most_each * all->members;
    for (int32_t i = 0; fits && i < work->count; i++) {
        cuda_rows output = work->matmuls[i].output;
        jobs[i] = (cuda_stream){.matmul = work->matmuls[i],
                                .knows_runs = i > 0,
                                .input = {PACKED_ROW_BYTES},
                                .output = {output.packed ? PACKED_ROW_BYTES : output.pitch * 4}};
        fits = cuda_stream_runs_grid(gpu, &jobs[i], most_runs(all, STREAM_WIDE_TOKENS), &grids[i]);
    }
    return fits;
}

static void sort_pairs(card *gpu, moe_work *work) {
    cuda_sorting *job = &work->sorting;
    work->matmuls[0].input = job->sorted;
    work->matmuls[work->count - 1].targets = job->targets;
    for (int32_t i = 0; i < work->count; i++)
        work->matmuls[i].run_count = job->run_count, work->matmuls[i].runs = job->runs;
    cuda_stream streams[2];
    card_grid grids[2];
    bool is_streamed = plan_streamed_runs(gpu, work, streams, grids);
    job->run_tokens =
        is_streamed
            ? STREAM_WIDE_TOKENS
            : cuda_run_tokens(gpu, &work->matmuls[0].matrix, &work->matmuls[work->count - 1].matrix,
                              DIV_UP(job->tokens * job->picks, MAX(job->members, 1)));
    if (job->router.count)
        card_launch(gpu, card_find(gpu, "route_tokens"),
                    (card_grid){DIV_UP(job->tokens, ROUTE_WARPS), ROUTE_WARPS * 32,
                                ROUTE_WARPS * 8 * job->members},
                    job);
    card_launch(gpu, card_find(gpu, "spread_tokens"),
                (card_grid){job->tokens, SPREAD_THREADS, .rows = job->picks}, job);
    for (int32_t i = 0; i < work->count; i++) {
        if (i)
            cuda_apply_gates(gpu, work->gating, job->sorted.pitch);
        if (is_streamed)
            cuda_stream_launch(gpu, grids[i], &streams[i]);
        else
            cuda_multiply_runs(gpu, work->matmuls[i], job->run_tokens,
                               most_runs(job, job->run_tokens));
    }
}

void cuda_moe_encode(cuda *device, const stage *grouped, const cuda_shape *shape) {
    const op *source = grouped->source;
    moe_work work = {device->sorting, {{.matrix = cuda_constants_of(device, source).matrices[0]}}};
    cuda_sorting *job = &work.sorting;
    if (!(job->tokens = cuda_row_count(device, source->output, shape)))
        return;
    job->step = device->step;
    job->of_outputs = device->code->buffers[source->output.buffer].rows != ROWS_TOKENS;
    job->picks = picks_of(source);
    job->members = work.matmuls[0].matrix.members;
    job->input = cuda_view(device, stage_input(grouped), shape, false);
    job->output = cuda_view(device, source->output, shape, false);
    job->norm = cuda_constants_of(device, grouped->norm).norm;
    if (source->kind == OP_HEADS)
        describe_heads(source, &work);
    else
        describe_experts(device, source, shape, &work);
    job->sorted = (cuda_rows){device->packed, (int32_t)cuda_moe_rows(device, source, job->tokens),
                              job->input.width, true};
    work.matmuls[work.count - 1].output = job->output;
    if (source->kind == OP_EXPERTS && !source->experts.adds)
        cuda_clear(device, source->output, shape);
    if (!stream_moe(&device->card, &work))
        sort_pairs(&device->card, &work);
}
