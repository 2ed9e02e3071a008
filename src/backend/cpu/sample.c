/* Sampling in a few passes over the logits, with no sort of the vocabulary. Each filter becomes a
 * floor: the lowest logit that it keeps. */
#include "backend/cpu/cpu.h"

#include "backend/sampling.h"
#include "base/memory.h"

#include <float.h>

typedef struct logit_row {
    const cpu_kernels *kernels;
    const float *values;
    int32_t count;
    float top;
} logit_row;

typedef struct sample_job {
    cpu *device;
    const op *source;
} sample_job;

static int32_t next_from(const logit_row *row, int32_t start, float floor) {
    if (start < row->count && row->values[start] >= floor)
        return start;
    return row->kernels->find(row->values, start, row->count, floor);
}

static double mass_from(const logit_row *row, float floor, float temperature) {
    return row->kernels->mass(row->values, row->count, floor, row->top, temperature);
}

static float just_above(float value) {
    return nextafterf(value, INFINITY);
}

/* ---- The highest few, in a heap whose root is the least of them ------------------------------ */

static bool ranks_below(ingle_token_value a, ingle_token_value b) {
    return a.value < b.value || (a.value == b.value && a.token > b.token);
}

static void sift_down(ingle_token_value *heap, int32_t size, int32_t at, ingle_token_value item) {
    for (int32_t child; (child = 2 * at + 1) < size; at = child) {
        if (child + 1 < size && ranks_below(heap[child + 1], heap[child]))
            child++;
        if (!ranks_below(heap[child], item))
            break;
        heap[at] = heap[child];
    }
    heap[at] = item;
}

static void gather_highest(const logit_row *row, int32_t size, ingle_token_value *heap) {
    for (int32_t token = size - 1; token >= 0; token--)
        sift_down(heap, size, token, (ingle_token_value){token, row->values[token]});
    for (int32_t token = size;
         (token = next_from(row, token, just_above(heap[0].value))) < row->count; token++)
        sift_down(heap, size, 0, (ingle_token_value){token, row->values[token]});
}

static void list_top(const logit_row *row, double log_total, step_output *output) {
    ingle_token_value *heap = output->top;
    gather_highest(row, output->top_count, heap);
    for (int32_t size = output->top_count - 1; size >= 0; size--) {
        ingle_token_value least = heap[0];
        sift_down(heap, size, 0, heap[size]);
        heap[size] = (ingle_token_value){least.token, (float)(least.value - log_total)};
    }
}

/* ---- Drawing --------------------------------------------------------------------------------- */

/* The token at or above the floor whose logit and noise come highest. */
static int32_t race(const logit_row *row, float floor, float temperature, uint64_t key) {
    int32_t winner = next_from(row, 0, row->top);
    double best = sampling_noise(sampling_uniform(key, winner)), slope = 1.0 / temperature;
    for (int32_t token = 0; (token = next_from(row, token, floor)) < row->count; token++) {
        double ratio = ((double)row->values[token] - row->top) * slope;
        double uniform = sampling_uniform(key, token), rest = 1 - uniform;
        /* The noise is below -log(rest), which the exponent of `rest` bounds without a logarithm.
         */
        int exponent = (int)(float_to_bits((float)rest) >> 23) - 127;
        if (ratio + (1 - exponent) * M_LN2 <= best)
            continue;
        double score = ratio + sampling_noise(uniform);
        if (score > best) {
            best = score;
            winner = token;
        }
    }
    return winner;
}

/* The floor of the tokens that are at least `share` as likely as the likeliest. */
static float floor_of_share(const logit_row *row, double share, float temperature) {
    double exact = MAX(row->top + temperature * log(share), -FLT_MAX);
    float floor = (float)exact;
    return floor < exact ? just_above(floor) : floor;
}

static int32_t draw(const logit_row *row, const step_output *output, ingle_token_value *heap) {
    const ingle_sampling *settings = output->sampling;
    float temperature = settings->temperature, floor = -FLT_MAX;
    if (temperature == 0 || !isfinite(row->top))
        return next_from(row, 0, row->top) % row->count;
    if (settings->top_k > 0 && settings->top_k < row->count) {
        gather_highest(row, settings->top_k, heap);
        floor = MAX(floor, heap[0].value);
    }
    double nucleus = 0, least_share = settings->min_p;
    if (settings->top_p < 1) {
        double total = mass_from(row, floor, temperature);
        nucleus = settings->top_p * total;
        /* Even all the tokens below this share together weigh less than what top_p leaves out. */
        least_share = MAX(least_share, MIN((total - nucleus) / row->count, 1));
    }
    if (least_share > 0)
        floor = MAX(floor, floor_of_share(row, least_share, temperature));
    /* A winner among too many tokens is also the winner in the nucleus, if it lies there. If not,
     * neither does any token below it. */
    for (uint64_t key = sampling_noise_key(output);;) {
        int32_t token = race(row, floor, temperature, key);
        floor = just_above(row->values[token]);
        if (settings->top_p >= 1 || floor > row->top ||
            mass_from(row, floor, temperature) < nucleus)
            return token;
    }
}

static bool adjusts_logits(const ingle_sampling *settings) {
    return settings->logit_bias_count || settings->repetition_penalty != 1 ||
           settings->presence_penalty != 0 || settings->frequency_penalty != 0;
}

/* Most words of a mask allow all their tokens, or none. */
static void apply_mask(const uint32_t *mask, float *logits, int32_t count) {
    for (int32_t first = 0; first < count; first += 32) {
        uint32_t banned = ~mask[first / 32] & (count - first < 32 ? (1u << count % 32) - 1 : ~0u);
        if (banned == ~0u)
            for (int32_t i = 0; i < 32; i++)
                logits[first + i] = -INFINITY;
        else
            for (; banned; banned &= banned - 1)
                logits[first + __builtin_ctz(banned)] = -INFINITY;
    }
}

static void sample(logit_row row, step_output *output, float *adjusted, int32_t *counts) {
    const float *logits = row.values;
    size_t bytes = (size_t)row.count * sizeof *logits;
    if (output->logits)
        memcpy(output->logits, logits, bytes);
    bool finite;
    row.top = row.kernels->highest(logits, row.count, &finite);
    if (!finite) {
        output->token = -1;
        return;
    }
    double log_total = 0;
    if (output->wants_logprob || output->top_count)
        log_total = row.top + log(mass_from(&row, -FLT_MAX, 1));
    if (output->top_count)
        list_top(&row, log_total, output);
    if (output->sampling) {
        if (output->mask || adjusts_logits(output->sampling)) {
            row.values = memcpy(adjusted, logits, bytes);
            sampling_adjust(output, adjusted, counts);
            if (output->mask)
                apply_mask(output->mask, adjusted, row.count);
            row.top = row.kernels->highest(adjusted, row.count, &finite);
        }
        output->token = draw(&row, output, (ingle_token_value *)(adjusted + row.count));
    }
    if (output->wants_logprob)
        output->logprob = (float)(logits[output->token] - log_total);
}

static void sample_row(void *context, int32_t index, int32_t thread) {
    const sample_job *job = context;
    const cpu *device = job->device;
    view input = job->source->input;
    if (job->source->soft_cap != 0)
        device->kernels->soft_cap(cpu_row(device, input, index), input.width,
                                  job->source->soft_cap);
    sample((logit_row){device->kernels, cpu_row(device, input, index), input.width},
           &device->batch->outputs[index], cpu_thread_room(device, thread),
           device->token_counts + thread * device->max_vocab);
}

void sampling_run(step_output *output, const float *logits, int32_t count, void *room) {
    int32_t *counts = room;
    sample((logit_row){cpu_kernels_available(0), logits, count}, output, (float *)(counts + count),
           counts);
}

void cpu_sample_run(cpu *device, const op *source) {
    sample_job job = {device, source};
    thread_pool_for(device->workers, device->batch->logits_count, sample_row, &job);
}

cpu_room cpu_sample_room(const op *source) {
    size_t token_bytes = sizeof(float) + sizeof(ingle_token_value);
    return (cpu_room){.thread_bytes = (size_t)source->input.width * token_bytes};
}
