/* The sampler's passes over a vocabulary, over an instruction set's primitives. */
#pragma once

#include "backend/cpu/kernels/exp.h"

static float highest(const float *values, int32_t count, bool *finite) {
    vf tops = vf_splat(-INFINITY), zeros = {0};
    for (int32_t i = 0; i < count; i += LANES) {
        vf next = vf_load_some(values + i, count - i, values[0]);
        zeros += next * 0.0f;
        tops = vf_max(tops, next);
    }
    *finite = vf_sum(zeros) == 0;
    return vf_top(tops);
}

static int32_t find(const float *values, int32_t start, int32_t count, float floor) {
    while (start + LANES <= count && !vi_any(vf_load(values + start) >= floor))
        start += LANES;
    while (start < count && !(values[start] >= floor))
        start++;
    return start;
}

static double mass(const float *values, int32_t count, float floor, float top, float temperature) {
    enum { RUN = 1024 }; /* summed in single precision */
    float scale = LOG2_E / MAX(temperature, 1e-30f);
    double total = 0;
    for (int32_t start = 0; start < count; start += RUN) {
        vf sums = {0};
        for (int32_t i = start; i < MIN(start + RUN, count); i += LANES) {
            vf next = vf_load_some(values + i, count - i, -INFINITY);
            sums += vf_select(next >= floor, vf_exp2((next - top) * scale), vf_splat(0));
        }
        total += vf_sum(sums);
    }
    return total;
}
