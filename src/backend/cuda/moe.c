/* EXPERTS and HEADS, in which each token meets several members of a matrix. A few such slots are
 * streamed one by one. More are sorted by member, so that each is read once. */
#include "backend/cuda/device.h"

#include "base/memory.h"

enum { SLOT_BYTES = 8 * PACKED_ROW_BYTES }; /* a streamed slot's values are in a row like row 0 */

static int32_t picks_of(const op *source) {
    return source->kind == OP_HEADS ? source->heads.heads : router_picks(&source->experts.router);
}

size_t cuda_slot_rows(const cuda *device, const op *source, int32_t tokens) {
    size_t picks = (size_t)picks_of(source);
    if (source->kind == OP_HEADS)
        return picks * ROUND_UP((size_t)tokens, 8);
    size_t sorted = picks * (size_t)tokens + 8 * (size_t)router_experts(&source->experts.router);
    return MAX(ROUND_UP(sorted, 8), 8 * (size_t)device->card.multiprocessors);
}

/* An op as one product, or for experts as two, with what both ways of running it need. */
typedef struct slot_work {
    cuda_sorting sorting;
    cuda_product products[2];
    int32_t count;
} slot_work;

static void describe_heads(const op *source, slot_work *work) {
    cuda_sorting *job = &work->sorting;
    job->kept = source->heads.kept;
    job->input_step = job->input.width / job->picks;
    job->output_step = job->output.width / job->picks;
    job->input = (cuda_rows){(float *)job->input.data + job->kept, job->input.pitch,
                             job->input_step - job->kept};
    job->output.data = (float *)job->output.data + job->kept;
    work->count = 1;
}

static void describe_experts(const cuda *device, const op *source, const cuda_shape *shape,
                             slot_work *work) {
    const op_router *router = &source->experts.router;
    cuda_constants constants = cuda_constants_of(device, source);
    work->sorting.router = (cuda_router){
        .scores = cuda_view(device, source->extra, shape, false),
        .bias = constants.bias,
        .scales = constants.scales,
        .count = router->count,
        .chosen = router->chosen,
        .groups = router->groups,
        .kept_groups = router->kept_groups,
        .sigmoid = router->sigmoid,
        .normalizes = router->normalizes,
        .shared_is_gated = router->shared == SHARED_GATED,
        .weighs_input = source->experts.weighs_input,
    };
    cuda_product *gated = &work->products[0], *last = &work->products[1];
    *last = (cuda_product){constants.matrices[1], .epilogue = EPILOGUE_ADD};
    /* The rows that pad it give the zeros that pad the next product's input. */
    gated->matrix.rows = 2 * last->matrix.depth * TILE_COLUMNS;
    gated->epilogue = EPILOGUE_SWIGLU;
    gated->gate = gpu_gate_of(source->experts.gate);
    int32_t rows = (int32_t)cuda_slot_rows(device, source, work->sorting.tokens);
    gated->output = last->input = (cuda_rows){device->prepared, rows, gated->matrix.rows / 2, true};
    work->count = 2;
}

/* Returns false if there are too many slots, or their inputs do not fit in shared memory. */
static bool stream_slots(card *gpu, const slot_work *work) {
    const cuda_sorting *all = &work->sorting;
    int32_t slots = all->tokens * all->picks;
    if (slots > gpu->multiprocessors ||
        (all->router.count && all->tokens > 2 && 2 * slots > all->members))
        return false;
    const cuda_strides packed = {all->picks * SLOT_BYTES, SLOT_BYTES};
    const cuda_strides input = {all->input.pitch * 4, all->input_step * 4};
    const cuda_strides output = {all->output.pitch * 4, all->output_step * 4};
    cuda_slots jobs[2];
    card_grid grids[2];
    for (int32_t i = 0; i < work->count; i++) {
        jobs[i] = (cuda_slots){work->products[i],
                               all->router,
                               all->tokens,
                               all->picks,
                               i == 0 ? input : packed,
                               i + 1 == work->count ? output : packed,
                               all->kept};
        jobs[i].product.tokens = 1;
        if (!cuda_stream_grid(gpu, &jobs[i].product, slots, &grids[i]))
            return false;
    }
    jobs[0].product.input = all->input;
    jobs[0].product.norm = all->norm;
    for (int32_t i = 0; i < work->count; i++)
        cuda_stream_launch(gpu, card_find(gpu, "stream_slots_%d", jobs[i].product.matrix.format),
                           grids[i], &jobs[i]);
    return true;
}

static void sort_slots(card *gpu, slot_work *work) {
    cuda_sorting *job = &work->sorting;
    int32_t slots = job->tokens * job->picks;
    job->run_tokens =
        cuda_run_tokens(gpu, &work->products[0].matrix, &work->products[work->count - 1].matrix,
                        DIV_UP(slots, MAX(job->members, 1)));
    if (job->router.count)
        card_launch(gpu, card_find(gpu, "route_tokens"),
                    (card_grid){DIV_UP(job->tokens, ROUTE_WARPS), ROUTE_WARPS * 32,
                                ROUTE_WARPS * 8 * job->members},
                    job);
    card_launch(gpu, card_find(gpu, "spread_tokens"),
                (card_grid){job->tokens, SPREAD_THREADS, .rows = job->picks}, job);
    work->products[0].input = job->sorted;
    work->products[work->count - 1].targets = job->targets;
    for (cuda_product *next = work->products; next < work->products + work->count; next++) {
        next->run_count = job->run_count;
        next->runs = job->runs;
        cuda_multiply_runs(gpu, *next, job->run_tokens,
                           slots / job->run_tokens + MIN(slots, job->members));
    }
}

void cuda_slots_encode(cuda *device, const stage *grouped, const cuda_shape *shape) {
    const op *source = grouped->source;
    slot_work work = {device->sorting, {{cuda_constants_of(device, source).matrices[0]}}};
    cuda_sorting *job = &work.sorting;
    if (!(job->tokens = cuda_row_count(device, source->output, shape)))
        return;
    job->step = device->step;
    job->of_outputs = device->code->buffers[source->output.buffer].rows != ROWS_TOKENS;
    job->picks = picks_of(source);
    job->members = work.products[0].matrix.members;
    job->input = cuda_view(device, stage_input(grouped), shape, false);
    job->output = cuda_view(device, source->output, shape, false);
    job->norm = cuda_constants_of(device, grouped->norm).norm;
    if (source->kind == OP_HEADS)
        describe_heads(source, &work);
    else
        describe_experts(device, source, shape, &work);
    job->sorted = (cuda_rows){device->packed, (int32_t)cuda_slot_rows(device, source, job->tokens),
                              job->input.width, true};
    work.products[work.count - 1].output = job->output;
    if (source->kind == OP_EXPERTS && !source->experts.adds)
        cuda_clear(device, source->output, shape);
    if (!stream_slots(&device->card, &work))
        sort_slots(&device->card, &work);
}
