#include "program/cost.h"

#include "base/memory.h"

#include <math.h>

static op_cost matmul_cost(const program *code, const op *source, const step *batch) {
    static const char *const kinds[] = {
        [MATMUL_STORE] = "MATMUL", [MATMUL_ADD] = "MATMUL_ADD", [MATMUL_SWIGLU] = "MATMUL_SWIGLU"};
    bool is_head = code->buffers[source->output.buffer].rows == ROWS_LOGITS;
    op_cost cost = {is_head ? "MATMUL_HEAD" : kinds[source->matmul.epilogue]};
    int32_t rows = step_row_count(batch, code->buffers[source->output.buffer].rows);
    for (int32_t part = 0; rows > 0 && part < source->matmul.part_count; part++) {
        const weight *matrix = source->matmul.parts[part].matrix;
        cost.bytes += (double)weight_bytes(matrix);
        cost.operations += 2.0 * rows * matrix->rows * matrix->columns;
    }
    return cost;
}

/* Counts the experts that tokens would meet if they chose at random, which is exact for one. */
static op_cost experts_cost(const op *source, int32_t rows) {
    const op_router *router = &source->experts.router;
    double met = router->count * (1 - pow(1 - (double)router->chosen / router->count, rows));
    met += rows && router->shared;
    op_cost cost = {op_name(OP_EXPERTS)};
    for (int part = 0; part < EXPERT_PARTS; part++) {
        const weight *matrix = source->experts.parts[part].matrix;
        cost.bytes += (double)weight_bytes(matrix) * met / router_experts(router);
        cost.operations += 2.0 * rows * router_picks(router) * matrix->rows * matrix->columns /
                           router_experts(router);
    }
    return cost;
}

/* Each sequence reads its state and writes it. A token decays it and takes three products. */
static op_cost delta_net_cost(const program_state *state, const step *batch) {
    double floats = (double)program_state_floats(state);
    return (op_cost){op_name(OP_DELTA_NET), 2 * floats * sizeof(float) * batch->sequence_count,
                     7 * floats * batch->token_count};
}

static op_cost attention_cost(const program *code, const op *source, const step *batch,
                              uint64_t cache_bytes_per_token) {
    double all_items = 0, positions = 0, pairs = 0;
    for (size_t i = 0; i < code->cache_count; i++)
        all_items += (double)program_kv_cache_width(&code->caches[i]);
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        const step_sequence *sequence = &batch->sequences[i];
        positions += sequence->position + sequence->row_count -
                     step_reach_of(batch, &source->attend, sequence, sequence->first_row).first;
        for (int32_t row = 0; row < sequence->row_count; row++) {
            step_reach seen =
                step_reach_of(batch, &source->attend, sequence, sequence->first_row + row);
            pairs += seen.last + 1 - seen.first;
        }
    }
    double share = (double)program_kv_cache_width(&code->caches[source->attend.cache]) / all_items;
    return (op_cost){op_name(OP_ATTEND), positions * share * (double)cache_bytes_per_token,
                     2 * pairs * (source->input.width + source->output.width)};
}

/* Counts each sequence's factors, and after the last attention, one row of each. */
static op_cost lora_cost(const program *code, const op *source, const step *batch) {
    const op_lora *lora = &source->lora;
    row_kind rows = code->buffers[source->output.buffer].rows;
    op_cost cost = {op_name(OP_LORA)};
    for (int32_t i = 0; step_row_count(batch, rows) && i < batch->sequence_count; i++)
        for (int32_t at = 0; at < lora->piece_count; at++) {
            lora_piece piece = lora->pieces[at];
            double floats = (double)lora_term_of(lora, batch->sequences[i].lora, at)->rank *
                            (piece.outputs + (source->input.width ? piece.inputs : 1));
            cost.bytes += floats * sizeof(float);
            cost.operations +=
                2 * floats * (rows == ROWS_TOKENS ? batch->sequences[i].row_count : 1);
        }
    return cost;
}

op_cost program_cost(const program *code, const op *source, const step *batch,
                     uint64_t cache_bytes_per_token) {
    if (source->kind == OP_MATMUL)
        return matmul_cost(code, source, batch);
    if (source->kind == OP_LORA)
        return lora_cost(code, source, batch);
    if (source->kind == OP_ATTEND)
        return attention_cost(code, source, batch, cache_bytes_per_token);
    if (source->kind == OP_DELTA_NET)
        return delta_net_cost(&code->states[source->delta_net.state], batch);
    int32_t rows = step_row_count(batch, code->buffers[source->output.buffer].rows);
    if (source->kind == OP_EXPERTS)
        return experts_cost(source, rows);
    op_cost cost = {op_name(source->kind)};
    if (source->kind == OP_HEADS && rows) {
        cost.bytes = (double)weight_bytes(source->heads.matrix);
        cost.operations = 2.0 * rows * source->heads.matrix->rows * source->heads.matrix->columns;
    }
    if (source->kind == OP_SAMPLE)
        cost.bytes = (double)batch->logits_count * source->input.width * sizeof(float);
    return cost;
}

uint64_t program_expert_bytes(const program *code) {
    uint64_t bytes = 0;
    for (const op *source = code->ops; source < code->ops + code->op_count; source++)
        for (int part = 0; source->kind == OP_EXPERTS && part < EXPERT_PARTS; part++)
            bytes += weight_bytes(source->experts.parts[part].matrix);
    return bytes;
}
