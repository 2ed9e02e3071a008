/* Gated DeltaNet in three kernels, of which only the second must take the tokens in turn. In a step
 * with long runs, delta_solve and delta_scan stand for the first two. */
#include "backend/cuda/kernels/delta_net.cuh"

#define DELTA_KERNEL(name) KERNEL(DELTA_THREADS) name(const __grid_constant__ cuda_delta_net job)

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
        is_value ? 1 : head_scale(reduce_lanes(squares, sum_of()), is_query, job.key_size);
    float *mixed = float_row(job.mixed, row);
    const int place = is_value ? part : part % job.key_heads * 2 + !is_query;
    UNROLLED
    for (int i = 0, at = lane; i < ITEMS; i++, at += 32)
        if (!is_value || at < count)
            mixed[place * DELTA_KEY_SIZE + at] = items[i] * scale;

    for (int head = threadIdx.x; blockIdx.y == 0 && head < job.value_heads; head += DELTA_THREADS) {
        const delta_gates gates(job, row, head);
        mixed[layout.mixed_gates + 2 * head] = gates.decay;
        mixed[layout.mixed_gates + 2 * head + 1] = gates.strength;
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

/* Eight lanes hold the state of each value. A block has DELTA_BLOCK_VALUES of one head of one
 * sequence. Results replace the values. */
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
                float_row(job.mixed, first + token)[delta_layout(job).mixed_values + column] =
                    result;
            if (const int slot = stage.saves[token]; slot >= 0) {
                UNROLLED
                for (int i = 0; i < FOURS; i++)
                    if (real)
                        stored(slot)[i * LANES] = state[i];
                if (slot != run.state)
                    save_history<DELTA_THREADS>(job, run, first + token, slot);
            }
        }
    }
    /* The other slots needed the old inputs that this one had. */
    for (int row = run.first_row; run.state >= 0 && row < end; row += 32) {
        const int at = min(row + lane_id(), end - 1);
        if (const unsigned found = __ballot_sync(ALL_LANES, token_at(job, at).save == run.state))
            save_history<DELTA_THREADS>(job, run, row + __ffs(found) - 1, run.state);
    }
}

/* A warp for each row and value head. */
DELTA_KERNEL(delta_finish) {
    constexpr int KEPT = 4;
    release_next();
    prefetch_gain(job.norm, job.value_size);
    await_earlier();
    const int head = blockIdx.y * DELTA_WARPS + warp_id(), size = job.value_size;
    if (head >= job.value_heads)
        return;
    const delta_layout layout(job);
    const int row = blockIdx.x, first = head * size;
    const float *values = float_row(job.mixed, row) + layout.mixed_values + first;
    const float *gates = float_row(job.input, row) + layout.channels + first;
    float squares = 0;
    auto weigh = [&](int at) {
        const bool inside = at < size;
        const float value = inside ? values[at] : 0, gate = inside ? gates[at] : 0;
        squares += value * value;
        return value * (inside ? job.norm.gain[at] : 0) * gate * sigmoid(gate);
    };
    float kept[KEPT]; /* any further columns are read twice */
    UNROLLED
    for (int i = 0; i < KEPT; i++)
        kept[i] = weigh(32 * i + lane_id());
    for (int at = 32 * KEPT + lane_id(); at < size; at += 32)
        weigh(at);
    const float scale = rsqrtf(reduce_lanes(squares, sum_of()) / size + job.norm.epsilon);
    auto store = [&](int at, float value) {
        if (job.output.packed)
            *(half *)packed_at(job.output, row, first + at) = value * scale * PACKED_SCALE;
        else
            float_row(job.output, row)[first + at] = value * scale;
    };
    UNROLLED
    for (int i = 0; i < KEPT; i++)
        if (32 * i + lane_id() < size)
            store(32 * i + lane_id(), kept[i]);
    for (int at = 32 * KEPT + lane_id(); at < size; at += 32)
        store(at, weigh(at));
}
