/* Gated DeltaNet in three kernels, of which only the second must take the tokens in turn. */
#include "backend/cuda/kernels/activations.cuh"

#define DELTA_KERNEL(name) KERNEL(DELTA_THREADS) name(const __grid_constant__ cuda_delta_net job)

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

/* A channel's input in a row, which may be one from before the sequence's first in this step. */
DEVICE float input_at(const cuda_delta_net &job, const cuda_sequence &run, int row, int channel) {
    const delta_layout layout(job);
    if (row >= run.first_row)
        return float_row(job.input, row)[channel];
    const int tap = job.taps - 1 + row - run.first_row;
    return run.state < 0 ? 0
                         : job.states[run.state * job.slot_floats + layout.history +
                                      tap * layout.channels + channel];
}

/* A warp for each row and each query head, key head or run of as many values. */
DELTA_KERNEL(delta_convolve) {
    constexpr int ITEMS = DELTA_KEY_SIZE / 32;
    release_next();
    const delta_layout layout(job);
    const int row = blockIdx.x, part = blockIdx.y * DELTA_WARPS + warp_id(), lane = lane_id();
    const bool real = row < job.step->tokens.count, is_value = part >= 2 * job.key_heads;
    const cuda_sequence run =
        real ? sequence_at(job, token_at(job, row).sequence) : cuda_sequence{};
    const int first = is_value ? 2 * layout.keys + (part - 2 * job.key_heads) * DELTA_KEY_SIZE
                               : part * job.key_size;
    const int count = is_value ? layout.channels - first : job.key_size;
    if (lane * ITEMS < count)
        prefetch(job.filters + (first + lane * ITEMS) * job.taps);
    await_earlier();
    if (!real)
        return;
    float items[ITEMS] = {}, squares = 0;
#pragma unroll 4
    for (int tap = 0; tap < job.taps; tap++) {
        UNROLLED
        for (int i = 0, at = lane; i < ITEMS; i++, at += 32)
            if (at < count)
                items[i] += job.filters[(first + at) * job.taps + tap] *
                            input_at(job, run, row + 1 - job.taps + tap, first + at);
    }
    UNROLLED
    for (int i = 0; i < ITEMS; i++) {
        items[i] *= sigmoid(items[i]);
        squares += items[i] * items[i];
    }
    const bool is_query = part < job.key_heads;
    const float scale =
        is_value
            ? 1
            : rsqrtf((reduce_lanes(squares, sum_of()) + 1e-6f) * (is_query ? job.key_size : 1));
    float *mixed = float_row(job.mixed, row);
    const int place = is_value ? part : part % job.key_heads * 2 + !is_query;
    UNROLLED
    for (int i = 0, at = lane; i < ITEMS; i++, at += 32)
        if (!is_value || at < count)
            mixed[place * DELTA_KEY_SIZE + at] = items[i] * scale;

    const float *gates = float_row(job.input, row) + layout.channels + layout.values;
    for (int head = threadIdx.x; blockIdx.y == 0 && head < job.value_heads; head += DELTA_THREADS) {
        const float time = gates[job.value_heads + head] + job.rate_biases[head];
        mixed[layout.mixed_gates + 2 * head] =
            expf(job.rates[head] * (time > 20 ? time : log1pf(expf(time))));
        mixed[layout.mixed_gates + 2 * head + 1] = sigmoid(gates[head]);
    }
}

/* Saves the convolution's last inputs. A thread reads a channel's old ones before it writes any,
 * since the slot may be the same. */
DEVICE void save_history(const cuda_delta_net &job, const cuda_sequence &run, int row, int slot) {
    const delta_layout layout(job);
    for (int channel = blockIdx.x * DELTA_THREADS + threadIdx.x; channel < layout.channels;
         channel += gridDim.x * DELTA_THREADS) {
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

/* Some tokens' inputs to one block of delta_recur. */
struct delta_stage {
    static constexpr int TOKENS = 16;
    float4 heads[TOKENS][2][DELTA_KEY_SIZE / 4]; /* the query and the key */
    float values[TOKENS][DELTA_BLOCK_VALUES];
    float gates[TOKENS][2];
    int saves[TOKENS];

    static DEVICE void copy_word(void *target, const void *source) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)),
                     "l"(source)
                     : "memory");
    }

    DEVICE void fetch(const cuda_delta_net &job, int first, int end, int head, int first_value) {
        constexpr int TOKEN_THREADS = DELTA_THREADS / TOKENS;
        const delta_layout layout(job);
        const int token = threadIdx.x / TOKEN_THREADS, own = threadIdx.x % TOKEN_THREADS;
        const float *mixed = float_row(job.mixed, first + token);
        const int key_head = head / (job.value_heads / job.key_heads);
        if (first + token < end) {
            for (int at = own; at < DELTA_KEY_SIZE / 2; at += TOKEN_THREADS)
                copy_async(&heads[token][0][0] + at,
                           mixed + key_head * 2 * DELTA_KEY_SIZE + 4 * at);
            for (int at = own; at < DELTA_BLOCK_VALUES; at += TOKEN_THREADS)
                copy_word(&values[token][at], mixed + layout.mixed_values + head * job.value_size +
                                                  min(first_value + at, job.value_size - 1));
            if (own < 2)
                copy_word(&gates[token][own], mixed + layout.mixed_gates + 2 * head + own);
            if (own == 2)
                copy_word(&saves[token], &token_at(job, first + token).save);
        }
        commit_copies();
    }
};

DEVICE float dot(float4 a, float4 b) {
    return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

/* Eight lanes hold the state of each value. A block has DELTA_BLOCK_VALUES of one head of one
 * sequence. */
DELTA_KERNEL(delta_recur) {
    constexpr int LANES = DELTA_THREADS / DELTA_BLOCK_VALUES, FOURS = DELTA_KEY_SIZE / 4 / LANES;
    __shared__ delta_stage stages[2];
    release_next();
    if (blockIdx.y >= job.step->sequences.count) {
        await_earlier();
        return;
    }
    const cuda_sequence run = sequence_at(job, blockIdx.y);
    const int each = div_up(job.value_size, DELTA_BLOCK_VALUES), head = blockIdx.x / each;
    const int first_value = blockIdx.x % each * DELTA_BLOCK_VALUES, own = threadIdx.x / LANES;
    const int column = head * job.value_size + first_value + own, lane = threadIdx.x % LANES;
    const int end = run.first_row + run.row_count;
    const bool real = first_value + own < job.value_size;
    auto stored = [&](int slot) {
        return (float4 *)(job.states + slot * job.slot_floats + column * DELTA_KEY_SIZE) + lane;
    };
    float4 state[FOURS];
    UNROLLED
    for (int i = 0; i < FOURS; i++)
        state[i] = real && run.state >= 0 ? __ldcg(stored(run.state) + i * LANES) : float4{};
    await_earlier();

    stages[0].fetch(job, run.first_row, end, head, first_value);
    for (int first = run.first_row, turn = 0; first < end;
         first += delta_stage::TOKENS, turn ^= 1) {
        await_copies<0>();
        __syncthreads();
        stages[turn ^ 1].fetch(job, first + delta_stage::TOKENS, end, head, first_value);
        const delta_stage &stage = stages[turn];
#pragma unroll 2
        for (int token = 0; token < min(delta_stage::TOKENS, end - first); token++) {
            float4 key[FOURS];
            float known = 0, result = 0;
            UNROLLED
            for (int i = 0; i < FOURS; i++)
                known += dot(state[i], key[i] = stage.heads[token][1][i * LANES + lane]);
            const float decay = stage.gates[token][0];
            known = reduce_lanes<LANES>(known, sum_of()) * decay;
            const float change = (stage.values[token][own] - known) * stage.gates[token][1];
            UNROLLED
            for (int i = 0; i < FOURS; i++) {
                state[i] = {
                    state[i].x * decay + key[i].x * change, state[i].y * decay + key[i].y * change,
                    state[i].z * decay + key[i].z * change, state[i].w * decay + key[i].w * change};
                result += dot(state[i], stage.heads[token][0][i * LANES + lane]);
            }
            result = reduce_lanes<LANES>(result, sum_of());
            if (real && lane == 0)
                float_row(job.output, first + token)[column] = result;
            if (const int slot = stage.saves[token]; slot >= 0) {
                UNROLLED
                for (int i = 0; i < FOURS; i++)
                    if (real)
                        stored(slot)[i * LANES] = state[i];
                if (slot != run.state)
                    save_history(job, run, first + token, slot);
            }
        }
    }
    /* The other slots needed the old inputs that this one had. */
    for (int row = run.first_row; run.state >= 0 && row < end; row += 32) {
        const int at = min(row + lane_id(), end - 1);
        if (const unsigned found = __ballot_sync(ALL_LANES, token_at(job, at).save == run.state))
            save_history(job, run, row + __ffs(found) - 1, run.state);
    }
}

/* A warp for each row and value head. */
DELTA_KERNEL(delta_finish) {
    release_next();
    prefetch_gain(job.norm, job.value_size);
    await_earlier();
    const int head = blockIdx.y * DELTA_WARPS + warp_id(), size = job.value_size;
    if (head >= job.value_heads)
        return;
    float *values = float_row(job.output, blockIdx.x) + head * size, squares = 0;
    const float *gates =
        float_row(job.input, blockIdx.x) + delta_layout(job).channels + head * size;
#pragma unroll 4
    for (int i = lane_id(); i < size; i += 32)
        squares += values[i] * values[i];
    const float scale = rsqrtf(reduce_lanes(squares, sum_of()) / size + job.norm.epsilon);
#pragma unroll 4
    for (int i = lane_id(); i < size; i += 32)
        values[i] *= scale * job.norm.gain[i] * gates[i] * sigmoid(gates[i]);
}
