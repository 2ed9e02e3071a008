/* Work on one row at a time, over an instruction set's primitives. */
#pragma once

static void normalize(const float *input, const float *gain, int32_t count, float epsilon,
                      float *output) {
    vf squares = {0};
    for (int32_t i = 0; i < count; i += LANES) {
        vf values = vf_load_some(input + i, count - i, 0);
        squares = vf_fma(values, values, squares);
    }
    float scale = 1 / sqrtf(vf_sum(squares) / (float)count + epsilon);
    for (int32_t i = 0; i < count; i += LANES) {
        vf values = vf_load_some(input + i, count - i, 0) * scale;
        vf_store_some(output + i, values * vf_load_some(gain + i, count - i, 0), count - i);
    }
}

static void rotate(float *head, const float *turns, int32_t pairs) {
    for (int32_t i = 0; i < pairs; i += LANES) {
        int32_t left = pairs - i;
        vf x = vf_load_some(head + i, left, 0), y = vf_load_some(head + pairs + i, left, 0);
        vf cosine = vf_load_some(turns + i, left, 0);
        vf sine = vf_load_some(turns + pairs + i, left, 0);
        vf_store_some(head + i, x * cosine - y * sine, left);
        vf_store_some(head + pairs + i, y * cosine + x * sine, left);
    }
}
