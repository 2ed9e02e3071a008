/* Each op is a function of one row, or for MATMUL of one column, which the team shares out. */
#include "backend/reference/reference.h"

#include "base/memory.h"

#include <math.h>

enum { PARTIAL_SUMS = 16 };

typedef struct job {
    const reference *device;
    const op *action;
    step *batch;
} job;

static float *row_of(const job *work, view part, int32_t row) {
    buffer_place place = work->device->places[part.buffer];
    return work->device->activations + place.offset + (size_t)row * place.stride + part.column;
}

static int32_t row_count(const job *work, view part) {
    return step_row_count(work->batch, work->device->code->buffers[part.buffer].rows);
}

/* Where a row's token stands. */
typedef struct spot {
    const int32_t *pages;
    int32_t position;
} spot;

static spot spot_of(const job *work, int32_t row) {
    const step_sequence *sequence = work->batch->sequences;
    while (row >= sequence->first_row + sequence->row_count)
        sequence++;
    return (spot){sequence->pages, sequence->position + (row - sequence->first_row)};
}

static float *slot_of(const job *work, int32_t cache, const int32_t *pages, int32_t position) {
    const reference *device = work->device;
    program_cache shape = device->code->caches[cache];
    size_t slot = (size_t)pages[position / device->page_size] * (size_t)device->page_size +
                  (size_t)(position % device->page_size);
    size_t width = (size_t)shape.heads * (size_t)(shape.key_size + shape.value_size);
    return device->caches[cache].slots + slot * width;
}

static float dot(const float *a, const float *b, int32_t count) {
    float sums[PARTIAL_SUMS] = {0}, total = 0;
    for (; count >= PARTIAL_SUMS; count -= PARTIAL_SUMS, a += PARTIAL_SUMS, b += PARTIAL_SUMS)
#pragma GCC unroll 4
        for (int i = 0; i < PARTIAL_SUMS; i++)
            sums[i] += a[i] * b[i];
    for (int32_t i = 0; i < count; i++)
        total += a[i] * b[i];
    for (int i = 0; i < PARTIAL_SUMS; i++)
        total += sums[i];
    return total;
}

static void embed(const job *work, int32_t row, reference_room *room) {
    weight_read_floats(work->action->table, work->batch->tokens[row], room->scratch,
                       row_of(work, work->action->output, row));
}

static void norm(const job *work, int32_t row) {
    op_norm settings = work->action->norm;
    const float *input = row_of(work, work->action->input, row);
    float *output = row_of(work, work->action->output, row);
    for (int32_t at = 0; at < work->action->input.width; at += settings.slice) {
        float mean_square = dot(input + at, input + at, settings.slice) / (float)settings.slice;
        float scale = 1 / sqrtf(mean_square + settings.epsilon);
        for (int32_t i = 0; i < settings.slice; i++)
            output[at + i] = input[at + i] * scale * settings.gain[i];
    }
}

typedef enum combination { SET, ADD, GATE } combination;

/* Multiplies every input row by one row of a part, and combines that with a column of the output.
 */
static void project(const job *work, const matmul_part *part, int32_t part_row, int32_t column,
                    combination how, reference_room *room) {
    const op *action = work->action;
    weight_read_floats(part->matrix, part_row, room->scratch, room->weights);
    for (int32_t row = 0; row < row_count(work, action->output); row++) {
        float value = dot(row_of(work, action->input, row), room->weights, action->input.width);
        if (part->bias)
            value += part->bias[part_row];
        float *output = row_of(work, action->output, row) + column;
        if (how == GATE)
            value *= *output / (1 + expf(-*output));
        *output = how == ADD ? *output + value : value;
    }
}

static void matmul(const job *work, int32_t column, reference_room *room) {
    const op_matmul *settings = &work->action->matmul;
    const matmul_part *part = settings->parts;
    if (settings->epilogue == MATMUL_SWIGLU) {
        project(work, &part[0], column, column, SET, room);
        project(work, &part[1], column, column, GATE, room);
        return;
    }
    int32_t part_row = column;
    for (; part_row >= part->matrix->rows; part++)
        part_row -= part->matrix->rows;
    project(work, part, part_row, column, settings->epilogue == MATMUL_ADD ? ADD : SET, room);
}

static void rope(const job *work, int32_t row) {
    op_rope settings = work->action->rope;
    float *values = row_of(work, work->action->input, row);
    float position = (float)spot_of(work, row).position;
    for (int32_t i = 0; i < settings.pairs; i++) {
        float angle = position * settings.frequencies[i];
        float cosine = cosf(angle) * settings.scale, sine = sinf(angle) * settings.scale;
        for (int32_t at = i; at < work->action->input.width; at += settings.head_size) {
            float first = values[at], second = values[at + settings.pairs];
            values[at] = first * cosine - second * sine;
            values[at + settings.pairs] = second * cosine + first * sine;
        }
    }
}

static void copy_row(const job *work, int32_t row, float *destination) {
    view input = work->action->input;
    memcpy(destination, row_of(work, input, row), (size_t)input.width * sizeof *destination);
}

static void kv_write(const job *work, int32_t row) {
    spot token = spot_of(work, row);
    copy_row(work, row, slot_of(work, work->action->cache, token.pages, token.position));
}

static void softmax(float *scores, int32_t count) {
    float highest = -INFINITY;
    for (int32_t i = 0; i < count; i++)
        highest = MAX(highest, scores[i]);
    double total = 0;
    for (int32_t i = 0; i < count; i++) {
        scores[i] = expf(scores[i] - highest);
        total += scores[i];
    }
    for (int32_t i = 0; i < count; i++)
        scores[i] /= (float)total;
}

static void attend(const job *work, int32_t row, reference_room *room) {
    op_attend settings = work->action->attend;
    program_cache shape = work->device->code->caches[settings.cache];
    spot token = spot_of(work, row);
    int32_t count = settings.window ? MIN(settings.window, token.position + 1) : token.position + 1;
    int32_t first = token.position + 1 - count, heads = work->action->input.width / shape.key_size;
    const float *query = row_of(work, work->action->input, row);
    float *output = row_of(work, work->action->output, row);
    for (int32_t head = 0; head < heads; head++) {
        int32_t shared = head / (heads / shape.heads), key_at = shared * shape.key_size;
        int32_t value_at = shape.heads * shape.key_size + shared * shape.value_size;
        for (int32_t i = 0; i < count; i++) {
            const float *key = slot_of(work, settings.cache, token.pages, first + i) + key_at;
            room->scores[i] = dot(query, key, shape.key_size) * settings.scale;
        }
        softmax(room->scores, count);
        memset(output, 0, (size_t)shape.value_size * sizeof *output);
        for (int32_t i = 0; i < count; i++) {
            const float *value = slot_of(work, settings.cache, token.pages, first + i) + value_at;
            for (int32_t at = 0; at < shape.value_size; at++)
                output[at] += room->scores[i] * value[at];
        }
        query += shape.key_size;
        output += shape.value_size;
    }
}

static void run_task(void *context, int32_t task, int32_t thread) {
    const job *work = context;
    const op *action = work->action;
    step_output *outputs = work->batch->outputs;
    reference_room *room = &work->device->rooms[thread];
    switch (action->kind) {
    case OP_EMBED:
        embed(work, task, room);
        break;
    case OP_NORM:
        norm(work, task);
        break;
    case OP_MATMUL:
        matmul(work, task, room);
        break;
    case OP_ROPE:
        rope(work, task);
        break;
    case OP_KV_WRITE:
        kv_write(work, task);
        break;
    case OP_ATTEND:
        attend(work, task, room);
        break;
    case OP_GATHER:
        copy_row(work, outputs[task].row, row_of(work, action->output, task));
        break;
    case OP_EXPORT:
        if (outputs[task].hidden)
            copy_row(work, task, outputs[task].hidden);
        break;
    case OP_SAMPLE:
        reference_sample(&outputs[task], row_of(work, action->input, task), action->input.width,
                         room);
        break;
    case OP_KIND_COUNT:
        break;
    }
}

void reference_run_op(const reference *device, const op *action, step *batch) {
    job work = {device, action, batch};
    int32_t rows = row_count(&work, action->output.width ? action->output : action->input);
    if (rows)
        team_for(device->workers, action->kind == OP_MATMUL ? action->output.width : rows, run_task,
                 &work);
}
