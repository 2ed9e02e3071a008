/* Each op is a function of one row, or for MATMUL of one column and for DELTA_NET of one
 * sequence, which the thread pool shares out. */
#include "backend/reference/reference.h"

#include "backend/routing.h"
#include "base/memory.h"

#include <math.h>

enum { PARTIAL_SUMS = 16 };

static int32_t row_count(const reference_job *work, view part) {
    return step_row_count(work->batch, work->device->code->buffers[part.buffer].rows);
}

/* Where a row's token stands. */
typedef struct spot {
    const step_sequence *sequence;
    int32_t position;
} spot;

static spot spot_of(const reference_job *work, int32_t row) {
    const step_sequence *sequence = work->batch->sequences;
    while (row >= sequence->first_row + sequence->row_count)
        sequence++;
    return (spot){sequence, sequence->position + (row - sequence->first_row)};
}

static float *slot_of(const reference_job *work, int32_t cache, const step_sequence *sequence,
                      int32_t position) {
    const reference *device = work->device;
    const program_kv_cache *shape = &device->code->caches[cache];
    int32_t page_size = device->limits.page_size;
    size_t page = (size_t)step_pages(&device->limits, shape, sequence)[position / page_size];
    size_t slot = page * (size_t)page_size + (size_t)(position % page_size);
    return device->caches[cache].slots + slot * (size_t)program_kv_cache_width(shape);
}

/* Taken four at a time, the floats cost a sanitizer a quarter of the checks. */
typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

static float add_quad(float total, quad sums) {
    return total + sums[0] + sums[1] + sums[2] + sums[3];
}

/* ThreadSanitizer would spend most of its time here. */
__attribute__((no_sanitize("thread"))) float reference_dot(const float *a, const float *b,
                                                           int32_t count) {
    quad first = {0}, second = {0}, third = {0}, fourth = {0};
    for (; count >= PARTIAL_SUMS; count -= PARTIAL_SUMS, a += PARTIAL_SUMS, b += PARTIAL_SUMS) {
        const quad *left = (const quad *)a, *right = (const quad *)b;
        first += left[0] * right[0];
        second += left[1] * right[1];
        third += left[2] * right[2];
        fourth += left[3] * right[3];
    }
    float total = 0;
    for (int32_t i = 0; i < count; i++)
        total += a[i] * b[i];
    return add_quad(add_quad(add_quad(add_quad(total, first), second), third), fourth);
}

float reference_gate(op_gate gate, float opening, float value) {
    if (gate.kind == GATE_GELU) {
        float inner = sqrtf(2 / (float)M_PI) * (opening + 0.044715f * opening * opening * opening);
        return opening * (1 + tanhf(inner)) / 2 * value;
    }
    if (gate.kind == GATE_CLAMPED) {
        opening = opening > gate.limit ? gate.limit : opening;
        value = fabsf(value) > gate.limit ? copysignf(gate.limit, value) : value;
        return opening / (1 + expf(-gate.sharpness * opening)) * (value + 1);
    }
    return (gate.kind == GATE_SILU ? opening : 1) / (1 + expf(-opening)) * value;
}

static void embed(const reference_job *work, int32_t row, reference_room *room) {
    op_embed settings = work->action->embed;
    float *output = reference_row(work, work->action->output, row);
    weight_read_floats(settings.table, work->batch->tokens[row], room->scratch, output);
    for (int32_t i = 0; settings.scale != 0 && i < settings.table->columns; i++)
        output[i] *= settings.scale;
}

static void gate(const reference_job *work, int32_t row) {
    const op *action = work->action;
    const float *openings = reference_row(work, action->extra, row);
    float *values = reference_row(work, action->input, row);
    for (int32_t i = 0; i < action->input.width; i++)
        values[i] = reference_gate(action->gate, openings[i % action->extra.width], values[i]);
}

static void norm(const reference_job *work, int32_t row) {
    op_norm settings = work->action->norm;
    const float *input = reference_row(work, work->action->input, row);
    float *output = reference_row(work, work->action->output, row);
    for (int32_t at = 0; at < work->action->input.width; at += settings.slice) {
        float mean_square =
            reference_dot(input + at, input + at, settings.slice) / (float)settings.slice;
        float scale = 1 / sqrtf(mean_square + settings.epsilon);
        for (int32_t i = 0; i < settings.slice; i++) {
            float value = input[at + i] * scale * settings.gain[i];
            if (settings.adds)
                value = (output[at + i] + value) * (settings.scale != 0 ? settings.scale : 1);
            output[at + i] = value;
        }
    }
}

typedef enum combination { SET, ADD, GATE } combination;

/* Multiplies every input row by one row of a part, and combines that with a column of the output.
 */
static void project(const reference_job *work, const matmul_part *part, int32_t part_row,
                    int32_t column, combination how, reference_room *room) {
    const op *action = work->action;
    weight_read_floats(part->matrix, part_row, room->scratch, room->weights);
    for (int32_t row = 0; row < row_count(work, action->output); row++) {
        float value = reference_dot(reference_row(work, action->input, row), room->weights,
                                    action->input.width);
        if (part->bias)
            value += part->bias[part_row];
        float *output = reference_row(work, action->output, row) + column;
        if (how == GATE)
            value = reference_gate(action->matmul.gate, *output, value);
        *output = how == ADD ? *output + value : value;
    }
}

static void matmul(const reference_job *work, int32_t column, reference_room *room) {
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

static void rope(const reference_job *work, int32_t row) {
    op_rope settings = work->action->rope;
    float *values = reference_row(work, work->action->input, row);
    spot token = spot_of(work, row);
    step_row own = step_row_of(work->batch, token.sequence, row);
    for (int32_t i = 0; i < settings.pairs; i++) {
        int32_t position = settings.axes ? own.rotary[settings.axes[i]] : token.position;
        float angle = (float)position * settings.frequencies[i];
        float cosine = cosf(angle) * settings.scale, sine = sinf(angle) * settings.scale;
        for (int32_t at = i; at < work->action->input.width; at += settings.head_size) {
            float first = values[at], second = values[at + settings.pairs];
            values[at] = first * cosine - second * sine;
            values[at + settings.pairs] = second * cosine + first * sine;
        }
    }
}

static void copy_row(const reference_job *work, int32_t row, float *destination) {
    view input = work->action->input;
    memcpy(destination, reference_row(work, input, row), (size_t)input.width * sizeof *destination);
}

static void permute(const reference_job *work, int32_t row) {
    const op *action = work->action;
    const float *input = reference_row(work, action->input, row);
    float *output = reference_row(work, action->output, row);
    for (int32_t i = 0; i < action->output.width; i++)
        output[i] = input[action->order[i]];
}

static void add(const reference_job *work, int32_t row) {
    const op *action = work->action;
    const float *input = reference_row(work, action->input, row);
    float *output = reference_row(work, action->output, row);
    float share =
        action->extra.width ? routing_sigmoid(*reference_row(work, action->extra, row)) : 1;
    for (int32_t i = 0; i < action->output.width; i++)
        output[i] += input[i] * share;
}

int32_t reference_adapter(const reference_job *work, int32_t row) {
    bool is_token = work->device->code->buffers[work->action->output.buffer].rows == ROWS_TOKENS;
    return spot_of(work, is_token ? row : work->batch->outputs[row].row).sequence->lora;
}

static void adapt(const reference_job *work, int32_t row) {
    const op *action = work->action;
    int32_t adapter = reference_adapter(work, row);
    for (int32_t at = 0; at < action->lora.piece_count; at++) {
        lora_piece piece = action->lora.pieces[at];
        const lora_term *term = lora_term_of(&action->lora, adapter, at);
        float *output = reference_row(work, action->output, row) + piece.output;
        for (int32_t i = 0; term->rank && i < piece.outputs; i++)
            output[i] =
                output[i] * (term->gain ? term->gain[i] : 1) + (term->bias ? term->bias[i] : 0);
        for (size_t k = 0; k < (size_t)term->rank; k++) {
            const float *down = term->down + k * (size_t)piece.inputs;
            float inner = action->input.width
                              ? reference_dot(reference_row(work, action->input, row) + piece.input,
                                              down, piece.inputs)
                              : down[work->batch->tokens[row]];
            for (int32_t i = 0; i < piece.outputs; i++)
                output[i] += inner * term->up[k * (size_t)piece.outputs + (size_t)i];
        }
    }
}

static void kv_write(const reference_job *work, int32_t row) {
    spot token = spot_of(work, row);
    copy_row(work, row, slot_of(work, work->action->cache, token.sequence, token.position));
}

/* The sink takes its share, but is not among the results. */
static void softmax(float *scores, int32_t count, float sink) {
    float highest = sink;
    for (int32_t i = 0; i < count; i++)
        highest = MAX(highest, scores[i]);
    double total = expf(sink - highest);
    for (int32_t i = 0; i < count; i++) {
        scores[i] = expf(scores[i] - highest);
        total += scores[i];
    }
    for (int32_t i = 0; i < count; i++)
        scores[i] /= (float)total;
}

static void attend(const reference_job *work, int32_t row, reference_room *room) {
    op_attend settings = work->action->attend;
    program_kv_cache shape = work->device->code->caches[settings.cache];
    spot token = spot_of(work, row);
    step_reach seen = step_reach_of(work->batch, &settings, token.sequence, row);
    int32_t first = seen.first, count = seen.last + 1 - first;
    int32_t heads = work->action->input.width / shape.key_size;
    if (settings.growth != 0) {
        int32_t periods = (token.position + settings.lead) / settings.period;
        settings.scale *= 1 + settings.growth * log1pf((float)periods);
    }
    const float *query = reference_row(work, work->action->input, row);
    float *output = reference_row(work, work->action->output, row);
    for (int32_t head = 0; head < heads; head++) {
        int32_t shared = head / (heads / shape.heads), key_at = shared * shape.key_size;
        int32_t value_at = shape.values_in_keys
                               ? key_at + shape.key_size - shape.value_size
                               : shape.heads * shape.key_size + shared * shape.value_size;
        for (int32_t i = 0; i < count; i++) {
            const float *key = slot_of(work, settings.cache, token.sequence, first + i) + key_at;
            room->scores[i] = reference_dot(query, key, shape.key_size) * settings.scale;
            int32_t far = settings.farthest, distance = first + i - token.position;
            if (settings.distance_bias)
                room->scores[i] +=
                    settings
                        .distance_bias[head * (2 * far + 1) + far + MAX(-far, MIN(distance, far))];
        }
        softmax(room->scores, count, settings.sinks ? settings.sinks[head] : -INFINITY);
        memset(output, 0, (size_t)shape.value_size * sizeof *output);
        for (int32_t i = 0; i < count; i++) {
            const float *value =
                slot_of(work, settings.cache, token.sequence, first + i) + value_at;
            for (int32_t at = 0; at < shape.value_size; at++)
                output[at] += room->scores[i] * value[at];
        }
        query += shape.key_size;
        output += shape.value_size;
    }
}

static void sample(const reference_job *work, int32_t row, reference_room *room) {
    const op *action = work->action;
    float *logits = reference_row(work, action->input, row), cap = action->soft_cap;
    for (int32_t i = 0; cap != 0 && i < action->input.width; i++)
        logits[i] = cap * tanhf(logits[i] / cap);
    reference_sample(&work->batch->outputs[row], logits, action->input.width, room);
}

static void copy_port(const reference_job *work) {
    const reference *device = work->device;
    buffer_place place = device->places[op_port_view(work->action).buffer];
    step_copy_port(work->batch, device->code, work->action, device->activations + place.offset,
                   place.stride);
}

static void run_task(void *context, int32_t task, int32_t thread) {
    const reference_job *work = context;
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
        copy_row(work, action->recalls ? work->batch->recalled[task] : outputs[task].row,
                 reference_row(work, action->output, task));
        break;
    case OP_EXPORT:
        if (outputs[task].hidden)
            copy_row(work, task, outputs[task].hidden);
        break;
    case OP_SAMPLE:
        sample(work, task, room);
        break;
    case OP_GATE:
        gate(work, task);
        break;
    case OP_HEADS:
        reference_heads(work, task, room);
        break;
    case OP_EXPERTS:
        reference_experts(work, task, room);
        break;
    case OP_DELTA_NET:
        reference_delta_net(work, &work->batch->sequences[task], room);
        break;
    case OP_NEARBY:
        reference_nearby(work, &work->batch->sequences[task]);
        break;
    case OP_PERMUTE:
        permute(work, task);
        break;
    case OP_ADD:
        add(work, task);
        break;
    case OP_LORA:
        adapt(work, task);
        break;
    case OP_SUPPLY:
        reference_supply(work, task);
        break;
    case OP_LAYER_NORM:
        reference_layer_norm(work, task);
        break;
    case OP_ACTIVATE:
        reference_activate(work, task);
        break;
    case OP_MERGE:
        reference_merge(work, task);
        break;
    case OP_INPUT:
    case OP_OUTPUT:
        copy_port(work);
        break;
    case OP_KIND_COUNT:
        break;
    }
}

void reference_run_op(const reference *device, const op *action, step *batch) {
    reference_job work = {device, action, batch};
    int32_t rows = row_count(&work, action->output.width ? action->output : action->input);
    int32_t tasks = action->kind == OP_MATMUL      ? action->output.width
                    : action->kind == OP_DELTA_NET ? batch->sequence_count
                    : action->kind == OP_NEARBY    ? batch->sequence_count
                    : op_is_port(action)           ? 1
                                                   : rows;
    if (rows)
        thread_pool_for(device->workers, tasks, run_task, &work);
}
