/* PART_FILL is PART_DRAFT less all that its KV_WRITEs do not need, in buffers of its own. */
#include "base/memory.h"
#include "models/heads/head.h"

/* The columns from the first to the last that either has. */
static view widen(view span, view part) {
    if (!span.width || !part.width)
        return span.width ? span : part;
    int32_t column = MIN(span.column, part.column);
    return (view){part.buffer, column,
                  MAX(span.column + span.width, part.column + part.width) - column};
}

static void need(view *needed, view part) {
    if (part.width)
        needed[part.buffer] = widen(needed[part.buffer], part);
}

static void drop_parts(op *matmul, view needed) {
    op whole = *matmul;
    matmul->output.width = matmul->matmul.part_count = 0;
    for (int32_t i = 0, column = 0; i < whole.matmul.part_count; i++) {
        view own = view_slice(whole.output, column, whole.matmul.parts[i].matrix->rows);
        column += own.width;
        if (!views_overlap(own, needed))
            continue;
        matmul->matmul.parts[matmul->matmul.part_count++] = whole.matmul.parts[i];
        matmul->output = widen(matmul->output, own);
    }
}

/* Goes backwards. An op that is not needed gets the kind OP_KIND_COUNT. */
static void prune(const head_builder *self, op *ops, size_t count, view *needed) {
    for (op *each = ops + count; each-- > ops;) {
        view wanted = needed[each->output.buffer];
        if (each->kind != OP_KV_WRITE &&
            !(each->output.width && wanted.width && views_overlap(each->output, wanted))) {
            each->kind = OP_KIND_COUNT;
            continue;
        }
        if (each->kind == OP_ROPE) {
            int32_t start = MAX(each->output.column, wanted.column);
            each->output.width -= start - each->output.column;
            each->output.column = start;
            each->input = each->output;
        }
        if (each->kind == OP_MATMUL && each->matmul.epilogue == MATMUL_STORE)
            drop_parts(each, wanted);
        if (each->kind == OP_MATMUL && self->context.width)
            each->input = self->context;
        need(needed, each->input);
        need(needed, each->extra);
    }
}

/* `copies` has, for each buffer, its copy or a view of no width. */
static void move_to_copy(program *code, view *part, view *copies) {
    if (!part->width)
        return;
    view *copy = &copies[part->buffer];
    if (!copy->width)
        *copy = program_add_buffer(code, ROWS_TOKENS, code->buffers[part->buffer].width);
    part->buffer = copy->buffer;
}

static void add_fill(const head_builder *self, program *code, op *ops, size_t count, view *copies) {
    prune(self, ops, count, copies);
    memset(copies, 0, code->buffer_count * sizeof *copies);
    copies[self->carried.buffer] = self->carried;
    code->part = PART_FILL;
    code->layer = 0;
    if (self->context.width) {
        copies[self->context.buffer] = self->context;
        program_add(code, (op){OP_GATHER, self->carried, self->context, .recalls = true});
    }
    for (op *each = ops; each < ops + count; each++) {
        if (each->kind == OP_KIND_COUNT)
            continue;
        move_to_copy(code, &each->input, copies);
        move_to_copy(code, &each->output, copies);
        move_to_copy(code, &each->extra, copies);
        program_add(code, *each);
    }
}

void head_add_fill(const head_builder *self, program *code) {
    size_t start = program_part_start(code, PART_DRAFT), count = code->op_count - start;
    op *draft = mem_copy(code->ops + start, count, sizeof *draft);
    op *fill = mem_copy(code->ops + start, count, sizeof *fill);
    view *room = mem_array(code->buffer_count, sizeof *room);
    code->failed |= !draft || !fill || !room;
    if (!code->failed) {
        code->op_count = start;
        add_fill(self, code, fill, count, room);
        code->part = PART_DRAFT;
        for (size_t i = 0; i < count; i++)
            program_add(code, draft[i]);
    }
    free(draft);
    free(fill);
    free(room);
}
