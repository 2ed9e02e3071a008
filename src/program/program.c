#include "program/program.h"

#include "base/memory.h"

view program_add_buffer(program *code, row_kind rows, int32_t width) {
    if (!MEM_GROW(code->buffers, code->buffer_capacity, code->buffer_count + 1)) {
        code->failed = true;
        return (view){0};
    }
    code->buffers[code->buffer_count] = (program_buffer){rows, width};
    return (view){(int32_t)code->buffer_count++, 0, width};
}

int32_t program_add_kv_cache(program *code, program_kv_cache cache) {
    if (!MEM_GROW(code->caches, code->cache_capacity, code->cache_count + 1)) {
        code->failed = true;
        return 0;
    }
    code->caches[code->cache_count] = cache;
    return (int32_t)code->cache_count++;
}

int32_t program_add_state(program *code, program_state state) {
    if (!MEM_GROW(code->states, code->state_capacity, code->state_count + 1)) {
        code->failed = true;
        return 0;
    }
    code->states[code->state_count] = state;
    return (int32_t)code->state_count++;
}

void program_add(program *code, op step) {
    step.layer = code->layer;
    step.part = code->part;
    if (MEM_GROW(code->ops, code->op_capacity, code->op_count + 1))
        code->ops[code->op_count++] = step;
    else
        code->failed = true;
}

op *program_take_ops(program *code, size_t *count) {
    op *ops = code->ops;
    *count = code->op_count;
    code->ops = NULL;
    code->op_count = code->op_capacity = 0;
    return ops;
}

void program_free(program *code) {
    free(code->ops);
    free(code->buffers);
    free(code->caches);
    free(code->states);
    arena_free(&code->constants);
    *code = (program){0};
}

const char *op_name(op_kind kind) {
    static const char *const names[OP_KIND_COUNT] = {
        [OP_EMBED] = "EMBED",
        [OP_NORM] = "NORM",
        [OP_MATMUL] = "MATMUL",
        [OP_ROPE] = "ROPE",
        [OP_KV_WRITE] = "KV_WRITE",
        [OP_ATTEND] = "ATTEND",
        [OP_GATHER] = "GATHER",
        [OP_EXPORT] = "EXPORT",
        [OP_SAMPLE] = "SAMPLE",
        [OP_GATE] = "GATE",
        [OP_HEADS] = "HEADS",
        [OP_EXPERTS] = "EXPERTS",
        [OP_DELTA_NET] = "DELTA_NET",
        [OP_INPUT] = "INPUT",
        [OP_OUTPUT] = "OUTPUT",
        [OP_PERMUTE] = "PERMUTE",
        [OP_ADD] = "ADD",
        [OP_LORA] = "LORA",
        [OP_SUPPLY] = "SUPPLY",
        [OP_LAYER_NORM] = "LAYER_NORM",
        [OP_ACTIVATE] = "ACTIVATE",
        [OP_MERGE] = "MERGE",
        [OP_NEARBY] = "NEARBY",
    };
    return (size_t)kind < COUNT_OF(names) ? names[kind] : "an unknown op";
}

int32_t op_weights(const op *source, const weight *matrices[MATMUL_MAX_PARTS]) {
    if (source->kind == OP_EMBED || source->kind == OP_HEADS) {
        matrices[0] = source->kind == OP_EMBED ? source->embed.table : source->heads.matrix;
        return 1;
    }
    bool is_matmul = source->kind == OP_MATMUL;
    int32_t count = is_matmul                    ? source->matmul.part_count
                    : source->kind == OP_EXPERTS ? EXPERT_PARTS
                                                 : 0;
    for (int32_t i = 0; i < count; i++)
        matrices[i] = (is_matmul ? source->matmul.parts : source->experts.parts)[i].matrix;
    return count;
}
