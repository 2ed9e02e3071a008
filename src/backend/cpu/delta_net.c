/* Gated DeltaNet: first each row's convolution, and then each head of each sequence, token by
 * token. A layer's part of a slot is its heads' states, and then its last inputs as [tap][channel].
 */
#include "backend/cpu/cpu.h"

#include "base/memory.h"

#include <math.h>

typedef struct delta_job {
    cpu *device;
    const cpu_op *item;
    const program_state *shape;
    size_t channels;
} delta_job;

static size_t head_floats(const program_state *shape) {
    return ROUND_UP((size_t)shape->value_size, STATE_STRIP) * (size_t)shape->key_size;
}

size_t cpu_state_floats(const program_state *shape) {
    size_t inputs = (size_t)(shape->taps - 1) * (size_t)program_state_channels(shape);
    return (size_t)shape->value_heads * head_floats(shape) + ROUND_UP(inputs, STATE_STRIP);
}

cpu_room cpu_delta_net_room(const cpu *device, const op *source) {
    const program_state *shape = &device->code->states[source->delta_net.state];
    return (cpu_room){
        (size_t)device->limits.tokens * (size_t)program_state_channels(shape) * sizeof(float),
        MAX(head_floats(shape) * sizeof(float), (size_t)shape->taps * sizeof(float *))};
}

bool cpu_delta_net_bind(cpu *device, cpu_op *item) {
    const op_delta_net *net = &item->source->delta_net;
    const program_state *states = device->code->states;
    size_t taps = (size_t)states[net->state].taps,
           channels = (size_t)program_state_channels(&states[net->state]);
    for (int32_t i = 0; i < net->state; i++)
        item->state_offset += cpu_state_floats(&states[i]);
    if (!(item->filters = arena_array(&device->constants, (taps + 1) * channels, sizeof(float))))
        return false;
    for (size_t channel = 0; channel < channels; channel++)
        for (size_t tap = 0; tap < taps; tap++)
            item->filters[tap * channels + channel] = net->filters[channel * taps + tap];
    return true;
}

/* The inputs follow the last head. */
static float *state_of(const delta_job *job, int32_t slot, int32_t head) {
    return job->device->states + (size_t)slot * job->device->slot_floats + job->item->state_offset +
           (size_t)head * head_floats(job->shape);
}

/* `row` may lie before the sequence's first in this step. */
static const float *input_of(const delta_job *job, const step_sequence *sequence, int32_t row) {
    const program_state *shape = job->shape;
    if (row >= sequence->first_row)
        return cpu_row(job->device, job->item->source->input, row);
    if (!sequence->position)
        return job->item->filters + (size_t)shape->taps * job->channels;
    return state_of(job, sequence->state, shape->value_heads) +
           (size_t)(shape->taps - 1 + row - sequence->first_row) * job->channels;
}

static float *mixed_of(const delta_job *job, int32_t row) {
    return (float *)job->device->shared_room + (size_t)row * job->channels;
}

static void mix_row(void *context, int32_t row, int32_t thread) {
    const delta_job *job = context;
    const cpu *device = job->device;
    const program_state *shape = job->shape;
    const float **inputs = cpu_thread_room(device, thread);
    for (int32_t tap = 0; tap < shape->taps; tap++)
        inputs[tap] = input_of(job, &device->batch->sequences[device->row_sequences[row]],
                               row + 1 - shape->taps + tap);
    float *mixed = mixed_of(job, row);
    device->kernels->convolve(inputs, job->item->filters, shape->taps, (int32_t)job->channels,
                              mixed);
    for (int32_t head = 0; head < 2 * shape->key_heads; head++, mixed += shape->key_size) {
        float squares = 1e-6f;
        for (int32_t i = 0; i < shape->key_size; i++)
            squares += mixed[i] * mixed[i];
        float scale = 1 / sqrtf(squares * (head < shape->key_heads ? (float)shape->key_size : 1));
        for (int32_t i = 0; i < shape->key_size; i++)
            mixed[i] *= scale;
    }
}

/* The sequence's own slot comes last, as the others need what it held. */
static void save_inputs(const delta_job *job, const step_sequence *sequence) {
    const int32_t *saves = job->device->batch->saves, kept = job->shape->taps - 1;
    for (int own = 0; own < 2; own++)
        for (int32_t row = sequence->first_row; row < sequence->first_row + sequence->row_count;
             row++)
            for (int32_t tap = 0;
                 saves[row] >= 0 && (saves[row] == sequence->state) == own && tap < kept; tap++)
                memcpy(state_of(job, saves[row], job->shape->value_heads) +
                           (size_t)tap * job->channels,
                       input_of(job, sequence, row + 1 - kept + tap),
                       job->channels * sizeof(float));
}

static void run_token(const delta_job *job, int32_t row, int32_t head, const float *before,
                      float *after) {
    const cpu *device = job->device;
    const op *source = job->item->source;
    const op_delta_net *net = &source->delta_net;
    const program_state *shape = job->shape;
    size_t keys = (size_t)shape->key_heads * (size_t)shape->key_size,
           column = (size_t)head * (size_t)shape->value_size;
    int32_t key_head = head / (shape->value_heads / shape->key_heads);
    const float *query = mixed_of(job, row) + (size_t)key_head * (size_t)shape->key_size;
    const float *gates = cpu_row(device, source->input, row) + job->channels;
    const float *strengths = gates + source->output.width;
    float time = strengths[shape->value_heads + head] + net->rate_biases[head];
    float *output = cpu_row(device, source->output, row) + column;
    device->kernels->recur(&(cpu_recurrence){
        .before = before,
        .after = after,
        .query = query,
        .key = query + keys,
        .value = mixed_of(job, row) + 2 * keys + column,
        /* Less would only make subnormal numbers, which are slow on some processors. */
        .decay = expf(fmaxf(net->rates[head] * (time > 20 ? time : log1pf(expf(time))), -40)),
        .strength = 1 / (1 + expf(-strengths[head])),
        .key_size = shape->key_size,
        .value_size = shape->value_size,
        .output = output,
    });
    device->kernels->normalize(&(op_norm){net->gain, shape->value_size, net->epsilon}, output,
                               output);
    device->kernels->gate((op_gate){GATE_SILU}, gates + column, output, shape->value_size, output);
}

static void run_head(void *context, int32_t task, int32_t thread) {
    const delta_job *job = context;
    const step *batch = job->device->batch;
    const step_sequence *sequence = &batch->sequences[task / job->shape->value_heads];
    int32_t head = task % job->shape->value_heads;
    float *room = cpu_thread_room(job->device, thread);
    const float *before = sequence->position
                              ? state_of(job, sequence->state, head)
                              : memset(room, 0, head_floats(job->shape) * sizeof *room);
    for (int32_t row = sequence->first_row; row < sequence->first_row + sequence->row_count;
         row++) {
        float *after = batch->saves[row] < 0 ? room : state_of(job, batch->saves[row], head);
        run_token(job, row, head, before, after);
        before = after;
    }
    if (head == 0)
        save_inputs(job, sequence);
}

void cpu_delta_net_run(cpu *device, const cpu_op *item) {
    const program_state *shape = &device->code->states[item->source->delta_net.state];
    delta_job job = {device, item, shape, (size_t)program_state_channels(shape)};
    thread_pool_for(device->workers, device->batch->token_count, mix_row, &job);
    thread_pool_for(device->workers, device->batch->sequence_count * shape->value_heads, run_head,
                    &job);
}
