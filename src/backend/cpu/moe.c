/* Mixture of experts (MoE): EXPERTS and HEADS, in which each row pairs with several members of a
 * matrix. This chooses them, and pairs.c multiplies. */
#include "backend/cpu/cpu.h"

#include "backend/simulated_routing.h"
#include "base/memory.h"

static int32_t picks_of(const op *source) {
    return source->kind == OP_EXPERTS ? router_picks(&source->experts.router) : source->heads.heads;
}

/* They come first in the shared room. */
static size_t choices_bytes(const cpu_pairs *work) {
    return ROUND_UP((size_t)work->rows * (size_t)work->picks * sizeof *work->choices, 64);
}

cpu_room cpu_moe_room(const cpu *device, const op *source) {
    cpu_pairs work = {source, .rows = device->limits.tokens, .picks = picks_of(source)};
    const weight *matrices[MATMUL_MAX_PARTS];
    cpu_matrix planned[MATMUL_MAX_PARTS];
    for (int32_t part = op_weights(source, matrices); part-- > 0;) {
        planned[part] = cpu_plan_matrix(device, source, matrices[part]);
        work.matrices[part] = &planned[part];
    }
    cpu_room room = cpu_pairs_room(&work);
    room.shared_bytes += choices_bytes(&work);
    return room;
}

typedef struct choosing {
    const cpu *device;
    const op *source;
} choosing;

static void simulate_scores(const cpu *device, const op *source, int32_t row, float *scores) {
    const op_router *router = &source->experts.router;
    if (device->code->buffers[source->output.buffer].rows != ROWS_TOKENS)
        row = device->batch->outputs[row].row;
    int32_t sequence = device->row_sequences[row];
    simulated_token token = {source->layer, sequence,
                             device->clock + row - device->batch->sequences[sequence].first_row};
    for (int32_t i = 0; i < router->count; i++)
        scores[i] = -SIMULATED_SCORE;
    for (int32_t pick = 0; pick < router->chosen; pick++)
        scores[simulated_pick(token, router->simulated == ROUTING_STICKY, router->count,
                              router->chosen, pick)] = SIMULATED_SCORE;
}

static void choose(void *context, int32_t row, __attribute__((unused)) int32_t thread) {
    const choosing *job = context;
    const op *source = job->source;
    int32_t count = picks_of(source);
    expert_pick *picks = (expert_pick *)job->device->shared_room + (size_t)row * (size_t)count;
    if (source->kind == OP_EXPERTS) {
        float *scores = cpu_row(job->device, source->extra, row);
        if (source->experts.router.simulated)
            simulate_scores(job->device, source, row, scores);
        routing_choose(&source->experts.router, scores, picks);
        return;
    }
    const float *input = cpu_row(job->device, source->input, row);
    float *output = cpu_row(job->device, source->output, row);
    for (int32_t head = 0; head < count; head++) {
        picks[head] = (expert_pick){head, 1};
        memcpy(output, input, (size_t)source->heads.kept * sizeof(float));
        input += source->input.width / count;
        output += source->output.width / count;
    }
}

static cpu_floats floats_of(const cpu *device, view part) {
    return (cpu_floats){cpu_row(device, part, 0), device->places[part.buffer].stride};
}

void cpu_moe_run(cpu *device, const cpu_op *item) {
    const op *source = item->source;
    row_kind kind = device->code->buffers[source->output.buffer].rows;
    cpu_pairs work = {source,
                      {item->matrices[0], item->matrices[1], item->matrices[2]},
                      cpu_row_count(device, source->output),
                      picks_of(source),
                      (const expert_pick *)device->shared_room,
                      device->row_loras + step_loras_start(device->batch, kind),
                      floats_of(device, source->input),
                      floats_of(device, source->output),
                      device->workers,
                      .thread_rooms = device->thread_rooms,
                      .thread_bytes = device->room.thread_bytes,
                      .clears = source->kind == OP_EXPERTS && !source->experts.adds};
    work.shared_room = device->shared_room + choices_bytes(&work);
    thread_pool_for(device->workers, work.rows, choose, &(choosing){device, source});
    cpu_pairs_run(&work);
}
