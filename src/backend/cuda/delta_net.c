/* DeltaNet: the size of its state, and its launches. */
#include "backend/cuda/device.h"

#include "backend/cuda/kernels/delta_arguments.h"
#include "base/memory.h"

bool cuda_delta_net_check(const program *code, ingle_error *error) {
    for (const program_state *state = code->states; state < code->states + code->state_count;
         state++)
        if (state->key_size > DELTA_KEY_SIZE || state->taps > DELTA_MAX_TAPS)
            return error_set(error, INGLE_ERROR_UNSUPPORTED,
                             "the CUDA back end lacks DELTA_NET for keys wider than %d or "
                             "convolutions longer than %d; use --device cpu",
                             DELTA_KEY_SIZE, DELTA_MAX_TAPS);
    return true;
}

size_t cuda_state_floats(const program_state *state) {
    program_state padded = *state;
    padded.key_size = DELTA_KEY_SIZE;
    return ROUND_UP(program_state_floats(&padded), 32);
}

int32_t cuda_mixed_floats(const program_state *state) {
    int32_t head_floats = state->value_size + (int32_t)(sizeof(cuda_delta_terms) / sizeof(float));
    return ROUND_UP(2 * state->key_heads * DELTA_KEY_SIZE + state->value_heads * head_floats, 32);
}

void cuda_delta_net_encode(cuda *device, const op *source, const cuda_shape *shape) {
    enum { WARPS = DELTA_THREADS / 32 };
    card *gpu = &device->card;
    bool packed = device->stages[source - device->code->ops].packs_output;
    const program_state *state = &device->code->states[source->delta_net.state];
    cuda_constants constants = cuda_constants_of(device, source);
    cuda_delta_net job = {
        .step = device->step,
        .input = cuda_view(device, source->input, shape, false),
        .mixed = {device->prepared, cuda_mixed_floats(state)},
        .output = cuda_view(device, source->output, shape, packed),
        .filters = constants.filters,
        .rates = constants.rates,
        .rate_biases = constants.rate_biases,
        .norm = constants.norm,
        .states = device->states[source->delta_net.state],
        .slot_floats = cuda_state_floats(state),
        .key_heads = state->key_heads,
        .value_heads = state->value_heads,
        .key_size = state->key_size,
        .value_size = state->value_size,
        .taps = state->taps,
    };
    int32_t rows = shape->rows[ROWS_TOKENS];
    int32_t blocks = state->value_heads * DIV_UP(state->value_size, DELTA_BLOCK_VALUES);
    if (shape->long_runs && state->value_size % 4 == 0) { /* chunks are copied in fours */
        int32_t parts = state->key_heads + DIV_UP(source->output.width, DELTA_THREADS);
        card_launch(gpu, card_find(gpu, "delta_solve"),
                    (card_grid){parts, DELTA_THREADS, .rows = DIV_UP(rows, DELTA_CHUNK_ROWS)},
                    &job);
        card_launch(
            gpu, card_find(gpu, "delta_scan"),
            (card_grid){blocks, DELTA_SCAN_THREADS, sizeof(cuda_delta_shared), shape->sequences},
            &job);
    } else {
        int32_t parts = 2 * state->key_heads + DIV_UP(source->output.width, DELTA_KEY_SIZE);
        card_launch(gpu, card_find(gpu, "delta_convolve"),
                    (card_grid){rows, DELTA_THREADS, .rows = DIV_UP(parts, WARPS)}, &job);
        card_launch(gpu, card_find(gpu, "delta_recur"),
                    (card_grid){blocks, DELTA_THREADS, .rows = shape->sequences}, &job);
    }
    card_launch(gpu, card_find(gpu, "delta_finish"),
                (card_grid){rows, DELTA_THREADS, .rows = DIV_UP(state->value_heads, WARPS)}, &job);
}
