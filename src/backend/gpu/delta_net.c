/* The states, and the launches of DELTA_NET. */
#include "backend/gpu/host.h"

enum { MAX_TAPS = 16, MAX_KEY_SIZE = 512, CHANNEL_THREADS = 64, RECUR_THREADS = 128 };

bool gpu_delta_net_plan(gpu *device, backend_needs *needs, ingle_error *error) {
    const program *code = device->code;
    for (const program_state *state = code->states; state < code->states + code->state_count;
         state++) {
        uint64_t bytes = program_state_floats(state) * sizeof(float);
        int32_t slots = (int32_t)MIN(device->driver->binding_bytes / bytes, INT32_MAX);
        if (state->taps > MAX_TAPS || state->key_size > MAX_KEY_SIZE || slots < 2)
            return error_set(error, INGLE_ERROR_UNSUPPORTED,
                             "this GPU's kernels lack a DeltaNet so large; use --device cpu");
        needs->state_bytes += bytes;
        needs->most_slots = needs->most_slots ? MIN(needs->most_slots, slots) : slots;
        gpu_need(device, ROOM_INNER,
                 (uint64_t)device->limits.tokens * gpu_stride(program_state_channels(state)) *
                     sizeof(float));
    }
    return true;
}

void gpu_states_take(gpu *device) {
    const program *code = device->code;
    device->states = gpu_array(device, code->state_count, sizeof *device->states);
    for (size_t i = 0; device->states && i < code->state_count; i++)
        device->states[i] =
            gpu_allocate(device, (uint64_t)device->limits.state_slots *
                                     program_state_floats(&code->states[i]) * sizeof(float));
}

void gpu_add_delta_net(gpu *device, const op *source) {
    const op_delta_net *net = &source->delta_net;
    const program_state *shape = &device->code->states[net->state];
    int32_t channels = program_state_channels(shape), width = source->output.width;
    gpu_rows input = gpu_rows_at(device, source->input);
    gpu_rows output = gpu_rows_at(device, source->output);
    gpu_rows mixed = gpu_rows_in(device, ROOM_INNER, channels);
    gpu_range states = device->states[net->state];
    gpu_delta job = {input.view,
                     output.view,
                     mixed.view.stride,
                     (uint32_t)program_state_floats(shape),
                     (uint32_t)channels,
                     (uint32_t)shape->key_heads,
                     (uint32_t)shape->value_heads,
                     (uint32_t)shape->key_size,
                     (uint32_t)shape->value_size};

    gpu_kernel_spec convolve = {
        "convolve", CHANNEL_THREADS, 5, 3 << 3, {{"TAPS", (uint32_t)shape->taps}}};
    gpu_launch launch = {DIV_UP(job.channels, CHANNEL_THREADS), 1, BY_SEQUENCES};
    GPU_ADD_LAUNCH(device, convolve, launch, job,
                   gpu_upload(device, net->filters, (size_t)channels * (size_t)shape->taps),
                   input.range, states, mixed.range);
    float size = (float)shape->key_size;
    gpu_add_norm(device, mixed, mixed, 2 * shape->key_heads * shape->key_size, ROWS_TOKENS,
                 (op_norm){NULL, shape->key_size, 1e-6f / size, .scale = 1 / sqrtf(size)});

    gpu_kernel_spec recur = {"recur", RECUR_THREADS, 7, 3 << 5, {{"KEY_SIZE", job.key_size}}};
    launch = (gpu_launch){DIV_UP(job.value_size, GPU_RECUR_VALUES), job.value_heads, BY_SEQUENCES};
    GPU_ADD_LAUNCH(device, recur, launch, job, gpu_upload(device, net->rates, job.value_heads),
                   gpu_upload(device, net->rate_biases, job.value_heads), input.range, mixed.range,
                   states, output.range);
    gpu_add_norm(device, output, output, width, ROWS_TOKENS,
                 (op_norm){net->gain, shape->value_size, net->epsilon});
    input.view.column += job.channels;
    gpu_add_gate(device, input, output, width, ROWS_TOKENS, (op_gate){GATE_SILU}, false);
}
