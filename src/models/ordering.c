/* Weights whose columns are not in the model's order get their input in theirs. */
#include "models/passes.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

op pass_split_gate(program *code, op *matmul) {
    view values = matmul->output;
    op_matmul fused = matmul->matmul;
    assert(values.column + values.width == code->buffers[values.buffer].width);
    code->buffers[values.buffer].width += values.width;
    matmul->output.width *= 2;
    matmul->matmul = (op_matmul){{fused.parts[1], fused.parts[0]}, 2, MATMUL_STORE};
    return (op){OP_GATE, values, values, .gate = fused.gate,
                .extra = view_slice(values, values.width, values.width)};
}

static bool orders_equal(const int32_t *a, const int32_t *b, int32_t count) {
    return a == b || (a && b && memcmp(a, b, (size_t)count * sizeof *a) == 0);
}

static void refuse(checkpoint *source, const weight *matrix) {
    fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
              "the columns of %s are stored out of order, which ingle cannot run in that place; "
              "use a checkpoint that was quantized without desc_act",
              matrix->name);
}

/* NULL if its columns are in order. */
static const int32_t *order_of(checkpoint *source, const weight *matrix) {
    if (matrix->input_order)
        return matrix->input_order;
    if (matrix->source == WEIGHT_ROUNDED)
        return order_of(source, matrix->from);
    if (matrix->source == WEIGHT_TRANSPOSED && order_of(source, matrix->from))
        refuse(source, matrix);
    if (matrix->source != WEIGHT_VIEW)
        return NULL;
    const int32_t *order = order_of(source, matrix->pieces[0].from);
    for (int32_t i = 1; i < matrix->piece_count; i++)
        if (!orders_equal(order, order_of(source, matrix->pieces[i].from), matrix->columns))
            refuse(source, matrix->pieces[order ? 0 : i].from);
    return order;
}

static view permuted(program *code, view input, const int32_t *order) {
    if (!order)
        return input;
    view output = program_add_buffer(code, code->buffers[input.buffer].rows, input.width);
    program_add(code, (op){OP_PERMUTE, input, output, .order = order});
    return output;
}

/* How many of the parts from `first` on have one order. */
static int32_t count_alike(checkpoint *source, const op *whole, int32_t first) {
    const matmul_part *parts = whole->matmul.parts;
    const int32_t *order = order_of(source, parts[first].matrix);
    int32_t end = first + 1;
    while (end < whole->matmul.part_count &&
           orders_equal(order, order_of(source, parts[end].matrix), whole->input.width))
        end++;
    return end - first;
}

/* Each run of parts with one order becomes a matmul of its own. */
static void add_matmul(program *code, checkpoint *source, op whole) {
    bool splits_gate = whole.matmul.epilogue == MATMUL_SWIGLU && count_alike(source, &whole, 0) < 2;
    op gate = splits_gate ? pass_split_gate(code, &whole) : (op){0};
    for (int32_t first = 0, column = 0; first < whole.matmul.part_count;) {
        op some = whole;
        int32_t count = some.matmul.part_count = count_alike(source, &whole, first), width = 0;
        for (int32_t i = 0; i < count; i++) {
            some.matmul.parts[i] = whole.matmul.parts[first + i];
            width += some.matmul.parts[i].matrix->rows;
        }
        if (count < whole.matmul.part_count)
            some.output = view_slice(whole.output, column, width);
        some.input = permuted(code, whole.input, order_of(source, some.matmul.parts[0].matrix));
        program_add(code, some);
        first += count;
        column += width;
    }
    if (splits_gate)
        program_add(code, gate);
}

/* Experts can have one order for all their gates and values. */
static void add_other(program *code, checkpoint *source, op action) {
    const weight *matrices[MATMUL_MAX_PARTS];
    int32_t count = op_weights(&action, matrices);
    const int32_t *order = action.kind == OP_EXPERTS ? order_of(source, matrices[0]) : NULL;
    for (int32_t i = 0; i < count; i++)
        if (!orders_equal(i == EXPERT_DOWN ? NULL : order, order_of(source, matrices[i]),
                          matrices[i]->columns))
            refuse(source, matrices[i]);
    if (order && action.experts.adapters.piece_count)
        refuse(source, matrices[0]);
    action.input = permuted(code, action.input, order);
    program_add(code, action);
}

void pass_order_inputs(program *code, checkpoint *source) {
    if (!checkpoint_ok(source) || code->failed)
        return;
    size_t count;
    op *ops = program_take_ops(code, &count);
    for (size_t i = 0; i < count; i++) {
        code->layer = ops[i].layer;
        code->part = ops[i].part;
        (ops[i].kind == OP_MATMUL ? add_matmul : add_other)(code, source, ops[i]);
    }
    free(ops);
}
