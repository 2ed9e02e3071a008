/* What DeltaNet's kernels share, whether they take rows one by one or in chunks. */
#pragma once

#include "backend/cuda/kernels/activations.cuh"

constexpr int DELTA_WARPS = DELTA_THREADS / 32;

struct delta_layout {
    int keys, values, channels; /* of all heads together, in the input */
    int mixed_values, mixed_gates;
    int history; /* in a slot */

    DEVICE delta_layout(const cuda_delta_net &job)
        : keys(job.key_heads * job.key_size), values(job.value_heads * job.value_size),
          channels(2 * keys + values), mixed_values(2 * job.key_heads * DELTA_KEY_SIZE),
          mixed_gates(mixed_values + values), history(values * DELTA_KEY_SIZE) {
    }
};

DEVICE const cuda_token &token_at(const cuda_delta_net &job, int row) {
    return step_array<cuda_token>(job.step, job.step->tokens.offset)[row];
}

DEVICE cuda_sequence sequence_at(const cuda_delta_net &job, int index) {
    return step_array<cuda_sequence>(job.step, job.step->sequences.offset)[index];
}

/* The convolution's inputs in a row, which may be one from before the sequence's first in this
 * step. NULL stands for zeros. */
DEVICE const float *input_row(const cuda_delta_net &job, const cuda_sequence &run, int row) {
    const delta_layout layout(job);
    if (row >= run.first_row)
        return float_row(job.input, row);
    const int tap = job.taps - 1 + row - run.first_row;
    return run.state < 0
               ? nullptr
               : job.states + run.state * job.slot_floats + layout.history + tap * layout.channels;
}

DEVICE float input_at(const cuda_delta_net &job, const cuda_sequence &run, int row, int channel) {
    const float *inputs = input_row(job, run, row);
    return inputs ? inputs[channel] : 0;
}

/* Saves the convolution's last inputs. A thread reads a channel's old ones before it writes any,
 * since the slot may be the same. */
template <int THREADS>
DEVICE void save_history(const cuda_delta_net &job, const cuda_sequence &run, int row, int slot) {
    const delta_layout layout(job);
    for (int channel = blockIdx.x * THREADS + threadIdx.x; channel < layout.channels;
         channel += gridDim.x * THREADS) {
        float inputs[DELTA_MAX_TAPS - 1];
        UNROLLED
        for (int tap = 0; tap < DELTA_MAX_TAPS - 1; tap++)
            if (tap < job.taps - 1)
                inputs[tap] = input_at(job, run, row + 2 - job.taps + tap, channel);
        UNROLLED
        for (int tap = 0; tap < DELTA_MAX_TAPS - 1; tap++)
            if (tap < job.taps - 1)
                job.states[slot * job.slot_floats + layout.history + tap * layout.channels +
                           channel] = inputs[tap];
    }
}

DEVICE float dot(float4 a, float4 b) {
    return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

/* What normalizes a query or a key. */
DEVICE float head_scale(float squares, bool is_query, int key_size) {
    return rsqrtf((squares + 1e-6f) * (is_query ? key_size : 1));
}

struct delta_gates {
    float decay, strength;

    DEVICE delta_gates(const cuda_delta_net &job, int row, int head) {
        const delta_layout layout(job);
        const float *gates = float_row(job.input, row) + layout.channels + layout.values;
        const float time = gates[job.value_heads + head] + job.rate_biases[head];
        strength = sigmoid(gates[head]);
        decay = expf(job.rates[head] * (time > 20 ? time : log1pf(expf(time))));
    }
};
