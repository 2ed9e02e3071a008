/* Gated DeltaNet. A thread keeps its part of the state in registers through all of a sequence's
 * rows, so a slot may be both read and saved to. */

constant constexpr uint MAX_TAPS = 16;
constant constexpr uint MAX_KEY_SIZE = 512;

kernel void convolve(const device gpu_step &step [[buffer(0)]],
                     const device float *filters [[buffer(1)]],
                     const device float *input [[buffer(2)]],
                     device float *states [[buffer(3)]],
                     device float *mixed [[buffer(4)]],
                     constant gpu_delta &job [[buffer(8)]],
                     uint3 at [[thread_position_in_grid]]) {
    if (at.x >= job.channels)
        return;
    const device gpu_sequence *sequence = step_sequence(step, at.y);
    device float *kept = states + job.value_heads * job.value_size * job.key_size + at.x;
    const device float *taps = filters + at.x * TAPS;

    float recent[MAX_TAPS]; /* [i]: the input of i rows before */
    UNROLLED for (uint i = 0; i < MAX_TAPS; i++) {
        recent[i] = 0.0f;
        if (i + 1 < TAPS && sequence->state >= 0)
            recent[i] =
                kept[uint(sequence->state) * job.slot_floats + (TAPS - 2 - i) * job.channels];
    }
    uint end = sequence->first_row + sequence->row_count;
    for (uint row = sequence->first_row; row < end; row++) {
        UNROLLED for (uint i = MAX_TAPS - 1; i > 0; i--)
            if (i < TAPS)
                recent[i] = recent[i - 1];
        recent[0] = input[row_start(job.input, row) + at.x];
        int save = step_token(step, row)->save;
        float sum = 0.0f;
        UNROLLED for (uint i = 0; i < MAX_TAPS; i++) {
            if (i < TAPS)
                sum = fma(taps[TAPS - 1 - i], recent[i], sum);
            if (i + 1 < TAPS && save >= 0)
                kept[uint(save) * job.slot_floats + (TAPS - 2 - i) * job.channels] = recent[i];
        }
        mixed[row * job.mixed_stride + at.x] = sum * sigmoid(sum);
    }
}

/* Whether a lane's element i is part of a key. The first test is settled at compile time. */
inline bool in_key(uint i, uint part) {
    return 8 * i < KEY_SIZE && (KEY_SIZE % 8 == 0 || 8 * i + part < KEY_SIZE);
}

/* Eight lanes hold each value's row of the state. */
kernel void recur(const device gpu_step &step [[buffer(0)]],
                  const device float *rates [[buffer(1)]],
                  const device float *rate_biases [[buffer(2)]],
                  const device float *input [[buffer(3)]],
                  const device float *mixed [[buffer(4)]],
                  device float *states [[buffer(5)]],
                  device float *output [[buffer(6)]],
                  constant gpu_delta &job [[buffer(8)]],
                  uint3 group [[threadgroup_position_in_grid]],
                  uint simdgroup [[simdgroup_index_in_threadgroup]],
                  uint lane [[thread_index_in_simdgroup]]) {
    const device gpu_sequence *sequence = step_sequence(step, group.y);
    uint head = group.z, part = lane % 8;
    uint value = group.x * uint(GPU_RECUR_VALUES) + 4 * simdgroup + lane / 8;
    bool real = value < job.value_size;
    uint column = head * job.value_size + (real ? value : 0u);
    uint keys = job.key_heads * KEY_SIZE, values = job.value_heads * job.value_size;
    uint key_column = head / (job.value_heads / job.key_heads) * KEY_SIZE + part;
    device float *kept = states + column * KEY_SIZE + part;

    float state[MAX_KEY_SIZE / 8];
    UNROLLED for (uint i = 0; i < MAX_KEY_SIZE / 8; i++) {
        state[i] = 0.0f;
        if (in_key(i, part) && real && sequence->state >= 0)
            state[i] = kept[uint(sequence->state) * job.slot_floats + 8 * i];
    }
    uint end = sequence->first_row + sequence->row_count;
    for (uint row = sequence->first_row; row < end; row++) {
        const device float *channels = mixed + row * job.mixed_stride;
        const device float *query = channels + key_column;
        const device float *key = query + keys;
        const device float *gates =
            input + row_start(job.input, row) + job.channels + values + head;
        float time = gates[job.value_heads] + rate_biases[head];
        float span = max(time, 0.0f) + log_of_one_plus(precise::exp(-abs(time)));
        float decay = precise::exp(rates[head] * span);

        float recalled = 0.0f, answer = 0.0f;
        UNROLLED for (uint i = 0; i < MAX_KEY_SIZE / 8; i++)
            if (in_key(i, part))
                recalled = fma(state[i], key[8 * i], recalled);
        float change =
            (channels[2 * keys + column] - decay * sum_of_eight(recalled)) * sigmoid(gates[0]);
        UNROLLED for (uint i = 0; i < MAX_KEY_SIZE / 8; i++) {
            if (!in_key(i, part))
                continue;
            state[i] = fma(state[i], decay, key[8 * i] * change);
            answer = fma(state[i], query[8 * i], answer);
        }
        answer = sum_of_eight(answer) * precise::rsqrt(float(KEY_SIZE));
        if (real && part == 0)
            output[row_start(job.output, row) + column] = answer;

        int save = step_token(step, row)->save;
        if (real && save >= 0)
            UNROLLED for (uint i = 0; i < MAX_KEY_SIZE / 8; i++)
                if (in_key(i, part))
                    kept[uint(save) * job.slot_floats + 8 * i] = state[i];
    }
}
