/* The ops that are whole blocks: matmuls by head, experts and DeltaNet. */
#include "backend/reference/reference.h"

#include "backend/routing.h"
#include "base/memory.h"

#include <math.h>

/* One row of a matrix, times an input. */
static float dot_product(const weight *matrix, int32_t row, const float *input,
                         reference_room *room) {
    weight_read_floats(matrix, row, room->scratch, room->weights);
    return reference_dot(input, room->weights, matrix->columns);
}

void reference_heads(const reference_job *work, int32_t row, reference_room *room) {
    op_heads settings = work->action->heads;
    const float *input = reference_row(work, work->action->input, row);
    float *output = reference_row(work, work->action->output, row);
    int32_t size = settings.matrix->rows / settings.heads;
    for (int32_t head = 0; head < settings.heads; head++, input += settings.matrix->columns) {
        for (int32_t i = 0; i < settings.kept; i++)
            *output++ = *input++;
        for (int32_t i = 0; i < size; i++)
            *output++ = dot_product(settings.matrix, head * size + i, input, room);
    }
}

/* ---- Experts --------------------------------------------------------------------------------- */

size_t reference_experts_floats(const op *action) {
    return (size_t)action->experts.parts[EXPERT_DOWN].matrix->columns +
           lora_inner_floats(&action->experts.adapters);
}

/* One part of one expert, with its input. */
typedef struct projection {
    matmul_part part;
    int32_t first_row, rows;
    const float *input;
    lora_term term;
    float *reduced; /* [rank]: the input times the term's `down` */
} projection;

static projection begin_projection(const op_experts *settings, expert_part part, int32_t expert,
                                   int32_t adapter, const float *input, reference_room *room) {
    const weight *matrix = settings->parts[part].matrix;
    int32_t rows = matrix->rows / router_experts(&settings->router);
    projection made = {settings->parts[part],
                       expert * rows,
                       rows,
                       input,
                       expert_term(settings, adapter, part, expert),
                       room->values + settings->parts[EXPERT_DOWN].matrix->columns +
                           (size_t)part * (size_t)settings->adapters.max_rank};
    for (size_t k = 0; k < (size_t)made.term.rank; k++)
        made.reduced[k] =
            reference_dot(input, made.term.down + k * (size_t)matrix->columns, matrix->columns);
    return made;
}

static float project(const projection *self, int32_t row, float scale, reference_room *room) {
    int32_t at = self->first_row + row;
    float sum = dot_product(self->part.matrix, at, self->input, room);
    for (size_t k = 0; k < (size_t)self->term.rank; k++)
        sum += self->reduced[k] * self->term.up[k * (size_t)self->rows + (size_t)row];
    return sum * scale + (self->part.bias ? self->part.bias[at] : 0);
}

void reference_experts(const reference_job *work, int32_t row, reference_room *room) {
    const op *action = work->action;
    const op_experts *settings = &action->experts;
    const float *input = reference_row(work, action->input, row);
    float *output = reference_row(work, action->output, row);
    int32_t width = action->output.width;
    int32_t adapter = settings->adapters.piece_count ? reference_adapter(work, row) : 0;
    expert_pick picks[ROUTER_MAX_CHOSEN + 1];
    routing_choose(&settings->router, reference_row(work, action->extra, row), picks);
    if (!settings->adds)
        memset(output, 0, (size_t)width * sizeof *output);
    for (const expert_pick *pick = picks; pick < picks + router_picks(&settings->router); pick++) {
        float before = settings->weighs_input ? pick->weight : 1;
        float after = settings->weighs_input ? 1 : pick->weight;
        projection gate =
            begin_projection(settings, EXPERT_GATE, pick->expert, adapter, input, room);
        projection up = begin_projection(settings, EXPERT_UP, pick->expert, adapter, input, room);
        for (int32_t i = 0; i < gate.rows; i++) {
            float opening = project(&gate, i, before, room);
            room->values[i] =
                reference_gate(settings->gate, opening, project(&up, i, before, room));
        }
        projection down =
            begin_projection(settings, EXPERT_DOWN, pick->expert, adapter, room->values, room);
        for (int32_t i = 0; i < width; i++)
            output[i] += after * project(&down, i, 1, room);
    }
}

/* ---- DeltaNet -------------------------------------------------------------------------------- */

/* The state, and one token's channels. */
size_t reference_delta_net_floats(const program_state *shape) {
    return program_state_floats(shape) + (size_t)program_state_channels(shape);
}

static void convolve(const program_state *shape, const float *filters, const float *input,
                     float *earlier, float *mixed) {
    size_t channels = (size_t)program_state_channels(shape), last = (size_t)shape->taps - 1;
    for (size_t channel = 0; channel < channels; channel++, filters += shape->taps) {
        float *kept = earlier + channel, sum = 0;
        for (size_t tap = 0; tap < last; tap++) {
            sum += filters[tap] * kept[tap * channels];
            kept[tap * channels] = tap + 1 < last ? kept[(tap + 1) * channels] : input[channel];
        }
        mixed[channel] =
            reference_gate((op_gate){GATE_SILU}, sum + filters[last] * input[channel], 1);
    }
}

static void normalize_heads(const program_state *shape, float *mixed) {
    for (int32_t head = 0; head < 2 * shape->key_heads; head++, mixed += shape->key_size) {
        float scale = 1 / sqrtf(reference_dot(mixed, mixed, shape->key_size) + 1e-6f);
        if (head < shape->key_heads)
            scale /= sqrtf((float)shape->key_size);
        for (int32_t i = 0; i < shape->key_size; i++)
            mixed[i] *= scale;
    }
}

/* `matrix` is [value_size][key_size], and `gates` is the input from z on. */
static void recur(const program_state *shape, const op_delta_net *net, int32_t head,
                  const float *mixed, const float *gates, float *matrix, float *output) {
    int32_t keys = shape->key_heads * shape->key_size,
            values = shape->value_heads * shape->value_size;
    int32_t key_at = head / (shape->value_heads / shape->key_heads) * shape->key_size;
    int32_t value_at = head * shape->value_size;
    const float *query = mixed + key_at, *key = query + keys,
                *value = mixed + keys + keys + value_at;
    float strength = 1 / (1 + expf(-gates[values + head]));
    float time = gates[values + shape->value_heads + head] + net->rate_biases[head];
    float decay = expf(net->rates[head] * (time > 20 ? time : log1pf(expf(time))));
    output += value_at;
    for (int32_t i = 0; i < shape->value_size; i++, matrix += shape->key_size) {
        float change = (value[i] - decay * reference_dot(matrix, key, shape->key_size)) * strength;
        for (int32_t j = 0; j < shape->key_size; j++)
            matrix[j] = matrix[j] * decay + key[j] * change;
        output[i] = reference_dot(matrix, query, shape->key_size);
    }
    float mean_square = reference_dot(output, output, shape->value_size) / (float)shape->value_size;
    float scale = 1 / sqrtf(mean_square + net->epsilon);
    for (int32_t i = 0; i < shape->value_size; i++)
        output[i] = reference_gate((op_gate){GATE_SILU}, gates[value_at + i],
                                   output[i] * scale * net->gain[i]);
}

void reference_delta_net(const reference_job *work, const step_sequence *sequence,
                         reference_room *room) {
    const op *action = work->action;
    const op_delta_net *net = &action->delta_net;
    const program_state *shape = &work->device->code->states[net->state];
    size_t floats = program_state_floats(shape),
           each = (size_t)shape->key_size * (size_t)shape->value_size;
    float *slots = work->device->states[net->state].slots, *state = room->values;
    float *earlier = state + (size_t)shape->value_heads * each, *mixed = state + floats;
    if (sequence->position)
        memcpy(state, slots + (size_t)sequence->state * floats, floats * sizeof *state);
    else
        memset(state, 0, floats * sizeof *state);
    for (int32_t row = sequence->first_row; row < sequence->first_row + sequence->row_count;
         row++) {
        const float *input = reference_row(work, action->input, row);
        convolve(shape, net->filters, input, earlier, mixed);
        normalize_heads(shape, mixed);
        for (int32_t head = 0; head < shape->value_heads; head++)
            recur(shape, net, head, mixed, input + program_state_channels(shape),
                  state + (size_t)head * each, reference_row(work, action->output, row));
        if (work->batch->saves[row] >= 0)
            memcpy(slots + (size_t)work->batch->saves[row] * floats, state, floats * sizeof *state);
    }
}
