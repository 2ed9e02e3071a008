/* Work on one row at a time, over an instruction set's primitives. */
#pragma once

#include "backend/cpu/kernels/exp.h"

static void normalize(const op_norm *norm, const float *input, float *output) {
    const int32_t count = norm->slice;
    const float *gain = norm->gain, epsilon = norm->epsilon,
                sum_scale = norm->scale != 0 ? norm->scale : 1;
    vf squares = {0};
    for (int32_t i = 0; i < count; i += LANES) {
        vf values = vf_load_some(input + i, count - i, 0);
        squares = vf_fma(values, values, squares);
    }
    float scale = 1 / sqrtf(vf_sum(squares) / (float)count + epsilon);
    for (int32_t i = 0; i < count; i += LANES) {
        vf values = vf_load_some(input + i, count - i, 0) * scale;
        values *= vf_load_some(gain + i, count - i, 0);
        if (norm->adds)
            values = (vf_load_some(output + i, count - i, 0) + values) * sum_scale;
        vf_store_some(output + i, values, count - i);
    }
}

static void layer_norm(const op_layer_norm *norm, const float *input, int32_t count,
                       float *output) {
    vf sums = {0}, squares = {0};
    for (int32_t i = 0; i < count; i += LANES)
        sums += vf_load_some(input + i, count - i, 0);
    const float mean = vf_sum(sums) / (float)count;
    for (int32_t i = 0; i < count; i += LANES) {
        vf values = vf_load_some(input + i, count - i, mean) - mean;
        squares = vf_fma(values, values, squares);
    }
    const float scale = 1 / sqrtf(vf_sum(squares) / (float)count + norm->epsilon);
    for (int32_t i = 0; i < count; i += LANES) {
        vf values = (vf_load_some(input + i, count - i, 0) - mean) * scale;
        vf_store_some(output + i,
                      vf_fma(values, vf_load_some(norm->gain + i, count - i, 0),
                             vf_load_some(norm->bias + i, count - i, 0)),
                      count - i);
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

INLINE vf vf_sigmoid(vf x) {
    vf small = vf_exp2(vf_abs(x) * -LOG2_E);
    return vf_select(x < 0.0f, small, vf_splat(1)) / (small + 1.0f);
}

/* As 1 + tanh(x) is 2 sigmoid(2 x), GELU's approximation is x times the sigmoid of this. */
INLINE vf vf_gelu_slope(vf x) {
    return (x + x * x * x * 0.044715f) * 1.59576912f;
}

/* It is max(x, 0) - |x| Q(|x|), where Q is the normal distribution's tail. The polynomial was
 * fitted to Q's logarithm up to 6, and leaves an error of 1e-7. */
INLINE vf vf_gelu(vf x) {
    const vf size = vf_abs(x), below = vf_max(-size, vf_splat(-6));
    vf power = vf_fma(below, vf_splat(2.798102e-5f), vf_splat(0.000722886421f));
    power = vf_fma(power, below, vf_splat(0.00792235868f));
    power = vf_fma(power, below, vf_splat(0.053156138f));
    power = vf_fma(power, below, vf_splat(-0.458971018f));
    power = vf_fma(power, below, vf_splat(1.1511338f));
    power = vf_fma(power, below, vf_splat(-1));
    return vf_fma(below, vf_exp2_near(power), (x + size) * 0.5f);
}

static void activate(const op_activate *how, const float *input, int32_t count, float *output) {
    const activation_kind kind = how->kind;
    const vf low = vf_splat(how->low), high = vf_splat(how->high);
    int32_t i = 0;
    for (; kind == ACTIVATION_GELU_ERF && i + 4 * LANES <= count; i += 4 * LANES) {
        vf several[4]; /* side by side, as each is one long chain */
        UNROLLED
        for (int32_t v = 0; v < 4; v++)
            several[v] = vf_gelu(vf_load(input + i + v * LANES));
        memcpy(output + i, several, sizeof several);
    }
    for (; i < count; i += LANES) {
        vf x = vf_load_some(input + i, count - i, 0);
        if (kind == ACTIVATION_GELU_TANH)
            x *= vf_sigmoid(vf_gelu_slope(x));
        else if (kind == ACTIVATION_GELU_ERF)
            x = vf_gelu(x);
        else if (kind == ACTIVATION_CLAMP)
            x = vf_select(x < low, low, vf_select(x > high, high, x));
        else if (kind == ACTIVATION_AFFINE)
            x = vf_fma(x, vf_load_some(how->gain + i, count - i, 0),
                       vf_load_some(how->bias + i, count - i, 0));
        else
            x *= vf_sigmoid(x * (kind == ACTIVATION_QUICK_GELU ? 1.702f : 1));
        vf_store_some(output + i, x, count - i);
    }
}

static void gate(op_gate how, const float *gates, const float *values, int32_t count,
                 float *output) {
    const vf limit = vf_splat(how.limit);
    for (int32_t i = 0; i < count; i += LANES) {
        vf opening = vf_load_some(gates + i, count - i, 0), slope = opening;
        vf value = vf_load_some(values + i, count - i, 0);
        if (how.kind == GATE_GELU) {
            slope = vf_gelu_slope(opening);
        } else if (how.kind == GATE_CLAMPED) {
            opening = vf_select(opening > limit, limit, opening);
            value =
                vf_select(value > limit, limit, vf_select(value < -limit, -limit, value)) + 1.0f;
            slope = opening * how.sharpness;
        } else if (how.kind == GATE_SIGMOID) {
            opening = vf_splat(1);
        }
        vf_store_some(output + i, opening * vf_sigmoid(slope) * value, count - i);
    }
}

static void soft_cap(float *values, int32_t count, float cap) {
    for (int32_t i = 0; i < count; i += LANES) {
        vf share = vf_sigmoid(vf_load_some(values + i, count - i, 0) * (2 / cap));
        vf_store_some(values + i, (share - 0.5f) * (2 * cap), count - i);
    }
}

static void convolve(const float *const *inputs, const float *filters, int32_t taps, int32_t count,
                     float *output) {
    for (int32_t i = 0; i < count; i += LANES) {
        vf sum = {0};
        for (int32_t tap = 0; tap < taps; tap++)
            sum = vf_fma(vf_load_some(inputs[tap] + i, count - i, 0),
                         vf_load_some(filters + (size_t)tap * count + i, count - i, 0), sum);
        vf_store_some(output + i, sum * vf_sigmoid(sum), count - i);
    }
}

static void recur(const cpu_recurrence *recurrence) {
    enum { VECTORS = STATE_STRIP / LANES };
    cpu_recurrence job = *recurrence;
    for (int32_t first = 0; first < job.value_size; first += STATE_STRIP) {
        vf changes[VECTORS] = {0}, results[VECTORS] = {0};
        for (size_t i = 0; i < (size_t)job.key_size; i++) {
            UNROLLED
            for (size_t v = 0; v < VECTORS; v++)
                changes[v] = vf_fma(vf_load(job.before + i * STATE_STRIP + v * LANES),
                                    vf_splat(job.key[i]), changes[v]);
        }
        UNROLLED
        for (int32_t v = 0; v < VECTORS; v++) {
            int32_t at = MIN(first + v * LANES, job.value_size);
            changes[v] =
                (vf_load_some(job.value + at, job.value_size - at, 0) - changes[v] * job.decay) *
                job.strength;
        }
        for (int32_t i = 0; i < job.key_size;
             i++, job.before += STATE_STRIP, job.after += STATE_STRIP) {
            const vf key = vf_splat(job.key[i]), query = vf_splat(job.query[i]);
            UNROLLED
            for (size_t v = 0; v < VECTORS; v++) {
                vf state = vf_fma(key, changes[v], vf_load(job.before + v * LANES) * job.decay);
                vf_store(job.after + v * LANES, state);
                results[v] = vf_fma(state, query, results[v]);
            }
        }
        UNROLLED
        for (int32_t v = 0; v < VECTORS; v++) {
            int32_t at = MIN(first + v * LANES, job.value_size);
            vf_store_some(job.output + at, results[v], job.value_size - at);
        }
    }
}
