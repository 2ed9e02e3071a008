/* What the kernels of every GPU take or give in one form. */
#pragma once

#include <stdint.h>

/* Lets a value v through a gate g as g * sigmoid(g * (sharpness + cubic * g^2)) * (v + offset),
 * once g and |v| are cut to the limit. */
typedef struct gpu_gate {
    float sharpness, cubic, limit, offset;
    uint32_t plain; /* without the first g */
} gpu_gate;

enum { GPU_BY_SIGMOID, GPU_BY_ERF, GPU_BY_CLAMP, GPU_BY_AFFINE };

/* An ACTIVATE. The first form is x * sigmoid(x * (sharpness + cubic * x^2)). */
typedef struct gpu_activation {
    uint32_t form;
    float sharpness, cubic;
    float low, high; /* finite */
} gpu_activation;

/* The positions that a row sees, both included. Neither falls from row to row of a sequence. */
typedef struct gpu_reach {
    uint32_t first, last;
} gpu_reach;

/* A LORA's factors are one array of 32-bit words: a gpu_lora_piece for each piece, then a
 * gpu_lora_term [adapter][piece], and then the floats. */
typedef struct gpu_lora_piece {
    uint32_t input, inputs, output, outputs;
} gpu_lora_piece;

typedef struct gpu_lora_term {
    uint32_t rank;
    uint32_t down, up, gain, bias; /* where each starts, in words; 0 if it is absent */
} gpu_lora_term;

enum { GPU_MAX_TOP = 20 };

/* Of sampling one row. */
typedef struct gpu_result {
    int32_t token; /* negative: a logit was not finite */
    float logprob;
    struct {
        int32_t token;
        float logprob;
    } top[GPU_MAX_TOP];
} gpu_result;
