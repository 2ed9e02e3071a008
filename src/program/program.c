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

int32_t program_add_cache(program *code, program_cache cache) {
    if (!MEM_GROW(code->caches, code->cache_capacity, code->cache_count + 1)) {
        code->failed = true;
        return 0;
    }
    code->caches[code->cache_count] = cache;
    return (int32_t)code->cache_count++;
}

void program_add(program *code, op step) {
    if (MEM_GROW(code->ops, code->op_capacity, code->op_count + 1))
        code->ops[code->op_count++] = step;
    else
        code->failed = true;
}

void program_free(program *code) {
    free(code->ops);
    free(code->buffers);
    free(code->caches);
    arena_free(&code->constants);
    *code = (program){0};
}

const char *op_name(op_kind kind) {
    static const char *const names[OP_KIND_COUNT] = {
        [OP_EMBED] = "EMBED",   [OP_NORM] = "NORM",         [OP_MATMUL] = "MATMUL",
        [OP_ROPE] = "ROPE",     [OP_KV_WRITE] = "KV_WRITE", [OP_ATTEND] = "ATTEND",
        [OP_GATHER] = "GATHER", [OP_EXPORT] = "EXPORT",     [OP_SAMPLE] = "SAMPLE",
    };
    return (size_t)kind < COUNT_OF(names) ? names[kind] : "unknown";
}
