#include "program/cost.h"

#include "base/memory.h"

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

static double cache_items(const program_cache *cache) {
    return (double)cache->heads * (cache->key_size + cache->value_size);
}

static op_cost attention_cost(const program *code, const op *source, const step *batch,
                              uint64_t cache_bytes_per_token) {
    double all_items = 0, positions = 0, pairs = 0;
    for (size_t i = 0; i < code->cache_count; i++)
        all_items += cache_items(&code->caches[i]);
    int32_t window = source->attend.window ? source->attend.window : INT32_MAX;
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        const step_sequence *sequence = &batch->sequences[i];
        positions += MIN(sequence->position, window - 1) + sequence->row_count;
        for (int32_t row = 0; row < sequence->row_count; row++)
            pairs += MIN(sequence->position + row + 1, window);
    }
    double share = cache_items(&code->caches[source->attend.cache]) / all_items;
    return (op_cost){op_name(OP_ATTEND), positions * share * (double)cache_bytes_per_token,
                     2 * pairs * (source->input.width + source->output.width)};
}

op_cost program_cost(const program *code, const op *source, const step *batch,
                     uint64_t cache_bytes_per_token) {
    if (source->kind == OP_MATMUL)
        return matmul_cost(code, source, batch);
    if (source->kind == OP_ATTEND)
        return attention_cost(code, source, batch, cache_bytes_per_token);
    op_cost cost = {op_name(source->kind)};
    if (source->kind == OP_SAMPLE)
        cost.bytes = (double)batch->logits_count * source->input.width * sizeof(float);
    return cost;
}
