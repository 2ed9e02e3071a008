/* Programs that try gates, matmuls by head, experts and DeltaNet. */
#pragma once

#include "device.h"

/* A GPU keeps a table in f16, so these have few bits. Some are then equal, too. */
static inline view random_inputs(program *code, int32_t tokens, int32_t width, float size,
                                 uint64_t *seed) {
    float *values = random_floats(code, (size_t)tokens * width, 256, seed);
    for (size_t i = 0; i < (size_t)tokens * width; i++)
        values[i] = rintf(values[i]) / 256 * size;
    return add_inputs(code, values, tokens, width);
}

/* As in real weights, each group's values lie around zero. Otherwise all of an expert's gates would
 * follow the sum of its input, and magnify that sum's rounding. */
static inline const weight *centred_matrix(program *code, int32_t rows, int32_t columns,
                                           weight_format format, uint64_t *seed) {
    const weight *matrix = random_matrix(code, rows, columns, format, seed);
    size_t two_rows = matrix->data.biases ? 2 * weight_row_sizes(matrix).values : 0;
    for (size_t i = 0; i < two_rows; i++)
        ((uint8_t *)matrix->data.values)[i] = (uint8_t)random_next(seed);
    for (size_t i = 0; matrix->data.biases && i < (size_t)rows * (size_t)(columns / format.group);
         i++)
        float_store(format.type, (void *)matrix->data.biases, i,
                    float_load(format.type, matrix->data.scales, i) *
                        (0.5f - (float)(1 << (format_bits(format) - 1))));
    return matrix;
}

static const op_gate GATES[] = {
    {GATE_SILU}, {GATE_GELU}, {GATE_SIGMOID}, {GATE_CLAMPED, 1.702f, 0.9f}};

/* A scaled table, a norm that adds, a gated matmul, and gates by column and by row. */
static inline program gates_program(int32_t tokens, int32_t width, op_gate gate,
                                    weight_format table_format, bool mapped) {
    program code = {0};
    uint64_t seed = (uint64_t)width;
    view input = program_add_buffer(&code, ROWS_TOKENS, width);
    op_embed embed = {random_matrix(&code, tokens, width, table_format, &seed), 7.5f, mapped};
    program_add(&code, (op){OP_EMBED, .output = input, .embed = embed});
    view others = random_inputs(&code, tokens, width + 3, 3, &seed);
    view output = program_add_buffer(&code, ROWS_TOKENS, width);
    op_norm norm = {random_floats(&code, (size_t)width, 1, &seed), width, 1e-6f, true, 0.7f};
    op_matmul matmul = {.part_count = 2, .epilogue = MATMUL_SWIGLU, .gate = gate};
    for (int32_t i = 0; i < 2; i++)
        matmul.parts[i].matrix =
            random_matrix(&code, width, width, (weight_format){FLOAT_F16}, &seed);
    program_add(&code, (op){OP_NORM, view_slice(others, 3, width), input, .norm = norm});
    program_add(&code, (op){OP_MATMUL, input, output, .matmul = matmul});
    program_add(&code,
                (op){OP_GATE, output, output, .gate = gate, .extra = view_slice(others, 2, width)});
    program_add(&code, (op){OP_GATE, output, output, .gate = {GATE_SIGMOID},
                            .extra = view_slice(others, 0, 1)});
    add_export(&code, output);
    return code;
}

typedef struct heads_case {
    int32_t heads, kept, rows, columns;
    weight_format format;
} heads_case;

static const heads_case HEADS_CASES[] = {
    {3, 4, 22, 20, {FLOAT_F32}},
    {20, 64, 512, 192, {FLOAT_BF16, FORMAT_AFFINE4, 64}},
    {5, 0, 130, 512, {FLOAT_BF16}},
};

static inline program heads_program(int32_t tokens, heads_case test) {
    program code = {0};
    uint64_t seed = (uint64_t)test.rows;
    view input = random_inputs(&code, tokens, test.heads * (test.kept + test.columns), 1, &seed);
    view output = program_add_buffer(&code, ROWS_TOKENS, test.heads * (test.kept + test.rows));
    const weight *matrix =
        random_matrix(&code, test.heads * test.rows, test.columns, test.format, &seed);
    program_add(&code, (op){OP_HEADS, input, output, .heads = {matrix, test.heads, test.kept}});
    add_export(&code, output);
    return code;
}

typedef struct experts_case {
    int32_t hidden, inner;
    weight_format format;
    op_router
        router;   /* more than one group, or a sigmoid that normalizes, gets a bias and scales */
    int32_t gate; /* in GATES */
    bool biases, weighs_input, stores;
} experts_case;

static const experts_case EXPERTS_CASES[] = {
    {45, 37, {FLOAT_F32}, {3, 2, .shared = SHARED_GATED}, 1, .stores = true},
    {128, 64, {FLOAT_BF16, FORMAT_AFFINE4, 64}, {128, 8, .normalizes = true}},
    {320, 96, {FLOAT_BF16, FORMAT_MXFP4, 32}, {32, 4, .normalizes = true}, 3, .biases = true},
    {192,
     128,
     {FLOAT_F16, FORMAT_AFFINE8, 32},
     {40, 5, true, true, .groups = 4, .kept_groups = 2, .shared = SHARED_PLAIN}},
    {128,
     128,
     {FLOAT_BF16, FORMAT_AFFINE3, 128},
     {7, 1, true, .shared = SHARED_PLAIN},
     .biases = true,
     .weighs_input = true},
    {64, 16, {FLOAT_BF16, FORMAT_NVFP4, 16}, {515, 11, true, true}},
};

/* The scores are inputs, so that no rounding can change a choice. */
static inline program experts_program(int32_t tokens, experts_case test) {
    program code = {0};
    uint64_t seed = (uint64_t)test.router.count;
    op_experts experts = {test.router, .gate = GATES[test.gate], .weighs_input = test.weighs_input,
                          .adds = !test.stores};
    op_router *router = &experts.router;
    if (router->sigmoid && router->normalizes) {
        router->bias = random_floats(&code, (size_t)router->count, 0.3f, &seed);
        router->scales = random_floats(&code, (size_t)router->count, 2, &seed);
    }
    for (int part = 0; part < EXPERT_PARTS; part++) {
        int32_t rows = router_experts(router) * (part == EXPERT_DOWN ? test.hidden : test.inner);
        int32_t columns = part == EXPERT_DOWN ? test.inner : test.hidden;
        experts.parts[part] =
            (matmul_part){centred_matrix(&code, rows, columns, test.format, &seed),
                          test.biases ? random_floats(&code, (size_t)rows, 0.3f, &seed) : NULL};
    }
    view scores =
        random_inputs(&code, tokens, router->count + (router->shared == SHARED_GATED), 3, &seed);
    view residual = random_inputs(&code, tokens, test.hidden, 0x1p-7f, &seed);
    view normed = program_add_buffer(&code, ROWS_TOKENS, test.hidden);
    op_norm norm = {random_floats(&code, (size_t)test.hidden, 2, &seed), test.hidden, 1e-9f};
    program_add(&code, (op){OP_NORM, residual, normed, .norm = norm});
    program_add(&code, (op){OP_EXPERTS, normed, residual, .experts = experts, .extra = scores});
    add_export(&code, residual);
    return code;
}

static const program_state DELTA_CASES[] = {
    {1, 1, 3, 5, 1}, {2, 6, 20, 45, 4}, {2, 4, 128, 128, 4}, {3, 3, 32, 32, 7}};

static inline program delta_net_program(int32_t tokens, program_state state) {
    program code = {0};
    uint64_t seed = (uint64_t)state.value_size;
    int32_t channels = program_state_channels(&state),
            values = state.value_heads * state.value_size;
    float *rates = random_floats(&code, (size_t)state.value_heads, 0.5f, &seed);
    for (int32_t i = 0; i < state.value_heads; i++)
        rates[i] = -fabsf(rates[i]);
    op_delta_net net = {program_add_state(&code, state),
                        random_floats(&code, (size_t)channels * state.taps, 1, &seed), rates};
    net.rate_biases = random_floats(&code, (size_t)state.value_heads, 2, &seed);
    net.gain = random_floats(&code, (size_t)state.value_size, 2, &seed);
    net.epsilon = 1e-4f;
    view input = random_inputs(&code, tokens, channels + values + 2 * state.value_heads, 2, &seed);
    view output = program_add_buffer(&code, ROWS_TOKENS, values);
    program_add(&code, (op){OP_DELTA_NET, input, output, .delta_net = net});
    add_export(&code, output);
    return code;
}
