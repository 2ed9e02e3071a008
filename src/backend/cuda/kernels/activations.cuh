/* Reading and writing rows of activations, as floats or packed. */
#pragma once

#include "backend/cuda/kernels/common.cuh"

constexpr float PACKED_SCALE = 1.0f / PACKED_HEADROOM;

DEVICE float *float_row(const cuda_rows &rows, int row) {
    return (float *)rows.data + (size_t)row * rows.pitch;
}

DEVICE uint8_t *packed_at(const cuda_rows &rows, int row, unsigned column) {
    return (uint8_t *)rows.data + (size_t)(column / TILE_COLUMNS) * rows.pitch * PACKED_ROW_BYTES +
           swizzled(row, column / 8 % 8) + column % 8 * sizeof(half);
}

/* Four floats from a multiple of four on, with zeros past the row's end. */
DEVICE float4 load_four(const float *row, int column, int width) {
    float4 four = column < width ? *(const float4 *)(row + column) : float4{};
    return {four.x, column + 1 < width ? four.y : 0, column + 2 < width ? four.z : 0,
            column + 3 < width ? four.w : 0};
}

/* The whole block normalizes a row, if there is a norm, and packs it. */
template <int KEPT>
DEVICE void pack_row(const cuda_rows &input, const cuda_norm &norm, int row,
                     const cuda_rows &output, int output_row, float factor = 1) {
    const float *values = float_row(input, row);
    const int first = threadIdx.x * 4, step = blockDim.x * 4, width = input.width;
    const int padded = div_up(width, TILE_COLUMNS) * TILE_COLUMNS;
    float squares = 0;
    auto weigh = [&](int column) {
        float4 x = load_four(values, column, width), gain = {1, 1, 1, 1};
        if (norm.gain && column < padded)
            gain = *(const float4 *)(norm.gain + column);
        squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
        return float4{x.x * gain.x, x.y * gain.y, x.z * gain.z, x.w * gain.w};
    };
    float4 kept[KEPT]; /* any further columns are read twice */
    UNROLLED
    for (int i = 0; i < KEPT; i++)
        kept[i] = weigh(first + i * step);
    float scale = PACKED_SCALE * factor;
    if (norm.gain) {
        for (int column = first + KEPT * step; column < width; column += step)
            weigh(column);
        scale *= rsqrtf(reduce_block(squares, sum_of()) / width + norm.epsilon);
    }
    auto store = [&](int column, float4 x) {
        *(uint2 *)packed_at(output, output_row, column) = {round_pair(x.x * scale, x.y * scale),
                                                           round_pair(x.z * scale, x.w * scale)};
    };
    UNROLLED
    for (int i = 0; i < KEPT; i++)
        if (first + i * step < padded)
            store(first + i * step, kept[i]);
    for (int column = first + KEPT * step; column < padded; column += step)
        store(column, weigh(column));
}

DEVICE void prefetch_gain(const cuda_norm &norm, int width) {
    for (int column = threadIdx.x * 32; norm.gain && column < width; column += blockDim.x * 32)
        prefetch(norm.gain + column);
}

DEVICE float open_gate(const gpu_gate &gate, float opening, float value) {
    opening = opening > gate.limit ? gate.limit : opening;
    value = fminf(fmaxf(value, -gate.limit), gate.limit) + gate.offset;
    return sigmoid(opening * (gate.sharpness + gate.cubic * opening * opening)) *
           (gate.plain ? value : opening * value);
}
