/* The ops that work on each row alone. Neighbours share one pass, so that a row is still in the
 * core's cache for the next op and the thread pool is called once. */
#include "backend/cpu/cpu.h"

#include "backend/routing.h"
#include "base/memory.h"

#include <math.h>

typedef struct row_pass {
    cpu *device;
    const cpu_op *ops;
    size_t op_count;
    int32_t rows;
    int32_t task_rows;
} row_pass;

static void embed(const cpu *device, const cpu_op *item, int32_t row, void *room) {
    int32_t token = device->batch->tokens[row];
    float *output = cpu_row(device, item->source->output, row);
    if (item->matrices[0])
        cpu_matrix_read_row(item->matrices[0], token, output);
    else
        weight_read_floats(item->source->embed.table, token, room, output);
    float scale = item->source->embed.scale;
    for (int32_t i = 0; scale != 0 && i < item->source->output.width; i++)
        output[i] *= scale;
}

static void open_gates(const cpu *device, const op *source, int32_t row, float *room) {
    const float *gates = cpu_row(device, source->extra, row);
    float *values = cpu_row(device, source->input, row);
    bool shared = source->extra.width < source->input.width;
    for (int32_t i = 0; shared && i < source->input.width; i++)
        room[i] = gates[0];
    device->kernels->gate(source->gate, shared ? room : gates, values, source->input.width, values);
}

static void normalize(const cpu *device, const op *source, int32_t row) {
    const float *input = cpu_row(device, source->input, row);
    float *output = cpu_row(device, source->output, row);
    const op_norm *norm = &source->norm;
    for (int32_t at = 0; at < source->input.width; at += norm->slice)
        device->kernels->normalize(norm, input + at, output + at);
}

static void rotate(const cpu *device, const cpu_op *item, int32_t row) {
    const op_rope *rope = &item->source->rope;
    float *turns = device->turns + (size_t)row * 2 * device->max_pairs;
    if (item->new_turns) {
        const step_sequence *sequence = &device->batch->sequences[device->row_sequences[row]];
        int32_t position = sequence->position + row - sequence->first_row;
        step_row own = step_row_of(device->batch, sequence, row);
        for (int32_t i = 0; i < rope->pairs; i++) {
            float angle =
                (float)(rope->axes ? own.rotary[rope->axes[i]] : position) * rope->frequencies[i];
            turns[i] = cosf(angle) * rope->scale;
            turns[rope->pairs + i] = sinf(angle) * rope->scale;
        }
    }
    float *heads = cpu_row(device, item->source->input, row);
    for (int32_t at = 0; at < item->source->input.width; at += rope->head_size)
        device->kernels->rotate(heads + at, turns, rope->pairs);
}

static void permute(const cpu *device, const op *source, int32_t row) {
    const float *input = cpu_row(device, source->input, row);
    float *output = cpu_row(device, source->output, row);
    for (int32_t i = 0; i < source->output.width; i++)
        output[i] = input[source->order[i]];
}

static void add(const cpu *device, const op *source, int32_t row) {
    const float *input = cpu_row(device, source->input, row);
    float *output = cpu_row(device, source->output, row);
    float share = source->extra.width ? routing_sigmoid(*cpu_row(device, source->extra, row)) : 1;
    for (int32_t i = 0; i < source->output.width; i++)
        output[i] += input[i] * share;
}

static void supply(const cpu *device, const op *source, int32_t row) {
    const float *supplied = device->batch->rows ? device->batch->rows[row].supplied : NULL;
    float *output = cpu_row(device, source->output, row);
    for (int32_t i = 0; supplied && i < source->output.width; i++)
        output[i] = (source->supply.adds ? output[i] : 0) + supplied[source->supply.column + i];
}

static void merge(const cpu *device, const op *source, int32_t row) {
    size_t width = (size_t)source->input.width;
    float *output = cpu_row(device, source->output, row), share = 1 / (float)source->merge.rows;
    for (int32_t at = 0; at < source->merge.rows; at++) {
        const float *input = cpu_row(device, source->input, device->batch->outputs[row].row + at);
        if (!source->merge.averages)
            memcpy(output + (size_t)at * width, input, width * sizeof *input);
        for (size_t i = 0; source->merge.averages && i < width; i++)
            output[i] = (at ? output[i] : 0) + input[i] * share;
    }
}

static void run_row(const cpu *device, const cpu_op *item, int32_t row, void *room) {
    const op *source = item->source;
    size_t bytes = (size_t)source->input.width * sizeof(float);
    switch (source->kind) {
    case OP_EMBED:
        embed(device, item, row, room);
        break;
    case OP_NORM:
        normalize(device, source, row);
        break;
    case OP_ROPE:
        rotate(device, item, row);
        break;
    case OP_GATE:
        open_gates(device, source, row, room);
        break;
    case OP_PERMUTE:
        permute(device, source, row);
        break;
    case OP_ADD:
        add(device, source, row);
        break;
    case OP_SUPPLY:
        supply(device, source, row);
        break;
    case OP_LAYER_NORM:
        device->kernels->layer_norm(&source->layer_norm, cpu_row(device, source->input, row),
                                    source->input.width, cpu_row(device, source->output, row));
        break;
    case OP_ACTIVATE:
        device->kernels->activate(&source->activate, cpu_row(device, source->input, row),
                                  source->input.width, cpu_row(device, source->output, row));
        break;
    case OP_MERGE:
        merge(device, source, row);
        break;
    case OP_KV_WRITE:
        cpu_attention_store(device, source, row, room);
        break;
    case OP_GATHER:
        memcpy(cpu_row(device, source->output, row),
               cpu_row(device, source->input,
                       source->recalls ? device->batch->recalled[row]
                                       : device->batch->outputs[row].row),
               bytes);
        break;
    case OP_EXPORT:
        if (device->batch->outputs[row].hidden)
            memcpy(device->batch->outputs[row].hidden, cpu_row(device, source->input, row), bytes);
        break;
    case OP_MATMUL:
        if (row < cpu_row_count(device, source->output))
            cpu_matmul_pack(device, source, row);
        break;
    case OP_ATTEND: /* these are in no pass */
    case OP_SAMPLE:
    case OP_HEADS:
    case OP_EXPERTS:
    case OP_DELTA_NET:
    case OP_LORA:
    case OP_INPUT:
    case OP_OUTPUT:
    case OP_NEARBY:
    case OP_KIND_COUNT:
        break;
    }
}

static void run_task(void *context, int32_t task, int32_t thread) {
    const row_pass *pass = context;
    void *room = cpu_thread_room(pass->device, thread);
    int32_t end = MIN((task + 1) * pass->task_rows, pass->rows);
    for (int32_t row = task * pass->task_rows; row < end; row++)
        for (size_t i = 0; i < pass->op_count; i++)
            run_row(pass->device, &pass->ops[i], row, room);
}

/* A view with as many rows as the op goes through. */
static view rows_of(const op *source) {
    bool picks_rows = source->kind == OP_GATHER || source->kind == OP_MERGE;
    return picks_rows || !source->input.width ? source->output : source->input;
}

/* An op that writes another buffer may not: the planner may have laid that buffer over one which
 * other threads are still reading for earlier ops. */
static bool can_follow(const cpu *device, const op *first, const op *next) {
    const program_buffer *buffers = device->code->buffers;
    bool in_place =
        next->kind == OP_ROPE || next->kind == OP_KV_WRITE || next->kind == OP_EXPORT ||
        next->kind == OP_MATMUL || next->kind == OP_GATE || next->kind == OP_SUPPLY ||
        ((next->kind == OP_NORM || next->kind == OP_LAYER_NORM || next->kind == OP_ACTIVATE) &&
         next->input.buffer == next->output.buffer);
    return in_place && buffers[rows_of(next).buffer].rows == buffers[rows_of(first).buffer].rows;
}

size_t cpu_rows_run(cpu *device, const cpu_op *ops, size_t count) {
    row_pass pass = {device, ops, 1, cpu_row_count(device, rows_of(ops[0].source))};
    while (pass.op_count < count && ops[pass.op_count - 1].source->kind != OP_MATMUL &&
           can_follow(device, ops[0].source, ops[pass.op_count].source))
        pass.op_count++;
    /* Neighbouring rows write to the same cache lines, in packed inputs and in the cache's keys. */
    pass.task_rows = MIN(MAX(pass.rows / (4 * device->threads), 4), CHUNK_SLOTS);
    cpu_share_out(device, DIV_UP(pass.rows, pass.task_rows), run_task, &pass);
    return pass.op_count;
}

cpu_room cpu_rows_room(const cpu *device, const op *source) {
    if (source->kind == OP_EMBED)
        return (cpu_room){.thread_bytes = weight_scratch_bytes(source->embed.table)};
    if (source->kind == OP_GATE)
        return (cpu_room){.thread_bytes = (size_t)source->input.width * sizeof(float)};
    if (source->kind != OP_KV_WRITE)
        return (cpu_room){0};
    const cpu_chunk_shape *shape = &device->caches[source->cache].shape;
    return (cpu_room){.thread_bytes =
                          (size_t)(shape->key_size + shape->value_size) * sizeof(float)};
}
